import openai
import pytest

from tests.store.conftest import on_each_store, valkey  # noqa: F401
from tests.support.servers import serve
from tests.support.tools import PATH, PROTOCOLS, model, tool_app


@pytest.fixture(params=list(PROTOCOLS))
def protocol(request):
    return request.param


@pytest.fixture(scope="package")
def shop():
    with serve(tool_app()) as url:
        yield url + PATH


@pytest.fixture(scope="package")
def model_url():
    with serve(model, lifespan="off") as url:
        yield f"{url}/v1"


@pytest.fixture
async def llm(model_url):
    async with openai.AsyncOpenAI(base_url=model_url, api_key="made-up", max_retries=0) as client:
        yield client
