from tests.store.conftest import on_each_store, valkey  # noqa: F401
