import openai
import pytest

from tests.runs.support import Provider
from tests.store.conftest import on_each_store, valkey  # noqa: F401
from tests.support.servers import serve


@pytest.fixture(scope="session")
def provider_url():
    with serve(Provider(), lifespan="off") as url:
        yield url


@pytest.fixture
async def model(provider_url):
    async with openai.AsyncOpenAI(base_url=f"{provider_url}/v1", api_key="made-up", max_retries=1) as client:
        yield client
