from tests.cli.conftest import cli
from tests.store.conftest import closing, valkey, worker

__all__ = ["cli", "closing", "valkey", "worker"]
