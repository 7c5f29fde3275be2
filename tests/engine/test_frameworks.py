"""Agent frameworks, unchanged, through a tool call and its result to a typed answer."""

import re
import subprocess
import sys

import agents
import pydantic_ai
import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.engine.harness import engine
from tests.engine.scripted import write_agent
from tests.support.parts import ROOT


class Report(BaseModel):
    sunny: bool


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = write_agent(tmp_path_factory.mktemp("model") / "m.gguf", "weather", {"city": "Rome"})
    with engine(path, context_size=4096, parallel=2) as served:
        yield served


@pytest.fixture
async def client(served):
    async with AsyncOpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def weather(city: str) -> str:
    """Today's weather."""
    return f"No clouds over {city}"


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
async def test_pydantic_ai(served, client, api):
    model, settings = api("m", provider=OpenAIProvider(openai_client=client)), {"temperature": 0}
    agent = pydantic_ai.Agent(
        model, tools=[weather], output_type=pydantic_ai.NativeOutput(Report), model_settings=settings
    )
    assert isinstance((await agent.run("How is Rome?")).output, Report)
    assert "No clouds over Rome" in served.last_prompt()
    # By default the result is a tool that must be called.
    assert isinstance(
        (await pydantic_ai.Agent(model, output_type=Report, model_settings=settings).run("Hi")).output, Report
    )


@pytest.mark.parametrize("api", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_openai_agents_sdk(served, client, api, stream):
    agent = agents.Agent(
        "forecaster",
        instructions="Use your tool.",
        model=api("m", client),
        tools=[agents.function_tool(weather)],
        output_type=Report,
        model_settings=agents.ModelSettings(temperature=0),
    )
    options = {"run_config": agents.RunConfig(tracing_disabled=True)}
    options["auto_previous_response_id"] = stream and api is agents.OpenAIResponsesModel
    if stream:
        run = agents.Runner.run_streamed(agent, "How is Rome?", **options)
        assert [event async for event in run.stream_events()]
    else:
        run = await agents.Runner.run(agent, "How is Rome?", **options)
    assert isinstance(run.final_output, Report)
    assert all(part in served.last_prompt() for part in ("Use your tool.", "How is Rome?", "No clouds over Rome"))


@pytest.mark.parametrize("number", range(2))
def test_the_manuals_recipes(served, number):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "agents.md").read_text("utf-8"), re.DOTALL)[number]
    command = [sys.executable, "-c", code.replace("http://127.0.0.1:8000", served.url)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"^sunny=(True|False)$", ran.stdout, re.MULTILINE), ran.stderr
    assert "No clouds over Rome" in served.last_prompt()
