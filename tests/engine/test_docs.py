"""The engine's pages name everything that a user can set or meet, and their config works."""

import inspect
import re

import gguf_engine
from gguf_engine._cli import serve_command
from gguf_engine._models.spec import Config, Parameters
from gguf_engine._routes import _ROUTES
from tests.engine.harness import engine, text_of
from tests.engine.scripted import write_scripted
from tests.support.parts import ROOT

ENGINE, MODELS = ((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in ("engine", "models"))


def test_every_keyword_is_a_flag_and_is_documented():
    keywords = set(inspect.signature(gguf_engine.create_app).parameters)
    assert {option.name for option in serve_command.params} == keywords | {"host", "port", "no_record", "database"}
    assert [name for name in keywords if f"`{name}`" not in ENGINE] == []


def test_every_route_error_code_and_config_key_is_documented():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "engine").rglob("*.py"))
    codes = set(re.findall(r'RequestError\(\s*\d+, (?:code or )?"(\w+)"', source))
    assert len(codes) > 15
    assert [name for name in (*codes, *_ROUTES) if name.replace(":path", "") + "`" not in ENGINE] == []
    assert [
        key for key in (*Config.model_fields, *Parameters.model_fields) if not re.search(rf"[`.]{key}[`.]", MODELS)
    ] == []


def test_the_documented_config_works(tmp_path):
    write_scripted(tmp_path / "model.gguf")
    (tmp_path / "models.yaml").write_text(re.search(r"```yaml\n(.*?)```", MODELS, re.DOTALL)[1])
    with engine(tmp_path / "models.yaml", parallel=1) as served:
        assert text_of(served.chat(model="assistant")) == "Hello there, dear world"
        assert "Answer briefly." in served.last_prompt()
        served.complete(model="summarise", metadata={"language": "French"})
        assert served.last_prompt() == "Summarise in French:\nHi\nSummary:\n"
