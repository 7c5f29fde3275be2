from tests.cli.conftest import cli
from tests.store.conftest import on_each_store, valkey

__all__ = ["cli", "on_each_store", "valkey"]
