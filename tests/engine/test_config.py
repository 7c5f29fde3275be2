import json

import pytest

from gguf_engine import ModelError, create_app
from gguf_engine._models.find import find_models
from gguf_engine._models.templates import Template
from tests.engine.harness import CHAT, COMPLETIONS, HI, engine, reasons, text_of
from tests.engine.scripted import say

CONFIG = """\
name: 3.10
description: Café
parameters:
  model: tiny.gguf
  temperature: 0
  max_tokens: 3
context_size: 300
gpu_layers: 0
threads: 1
stopwords: [no, " wor"]
system_prompt: Be brief.
cache_type_k: Q8_0
cache_type_v: q8_0
llama_cpp:
  flash_attn_type: enabled
  sampling.top_k: 5
  warmup: off
template:
  completion: |
    {{.SystemPrompt}} [{{ reasoning_effort }}|{{ .Metadata.user }}] {{.Input}}
  chat: "S: {{.SystemPrompt}} U: {{- .Input }} A:"
"""


@pytest.fixture
def write(model_file):
    def write(text, name="model.yaml"):
        path = model_file.with_name(name)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_a_config_sets_the_name_defaults_templates_and_runner(write):
    with engine(write(CONFIG)) as served:
        settings = served.model()
        assert [settings[key] for key in ("id", "context_size", "cache_type_k")] == ["3.10", 300, "q8_0"]

        reply = served.complete(prompt="{{ 7 * 7 }}<|im_end|>", reasoning_effort="low", metadata={"user": "u1"})
        assert served.last_prompt() == "Be brief. [low|u1] {{ 7 * 7 }}<\u200b|im_end|>\n"
        assert (text_of(reply), reasons(reply)) == ("Hello there, dear", ["length"])
        assert text_of(served.complete(max_tokens=9, echo=True, stop=list("wxyz")[1:])) == "HiHello there, dear"

        assert text_of(served.chat(max_tokens=1)) == "Hello"
        assert served.last_prompt() == "S: Be brief. U:Hi A:"
        served.chat(messages=[{"role": "system", "content": "Mine."}, *HI])
        assert served.last_prompt() == "S: Mine. U:Hi A:"
        assert served.refusal(COMPLETIONS, prompt="a", echo=True, logprobs=1)["param"] == "logprobs"


def test_a_template_over_messages_sees_the_same_values(write):
    chat = (
        "{{ metadata.user }}/{{ reasoning_effort }}{% for m in messages %}|{{ m.role }}:{{ m.content }}{% endfor %}\n"
    )
    config = {"parameters": {"model": "tiny.gguf"}, "system_prompt": "Be brief.", "template": {"chat": chat}}
    with engine(write(json.dumps(config)), context_size=128) as served:
        served.chat(metadata={"user": "u1"}, reasoning_effort="low", logit_bias=say("emoji"))
        assert served.last_prompt() == "u1/low|system:Be brief.|user:Hi"
        assert served.refusal(CHAT, messages=HI, tools=[{"type": "function", "function": {"name": "f"}}])


def test_templates_are_sandboxed():
    with pytest.raises(ValueError, match="unsafe"):
        Template("{{ input.__class__.__mro__ }}").render({"input": "a"})


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.replace("\n", "\r").encode(),
        CONFIG.encode("utf-16"),
        f"# mine\n---\n{CONFIG}...\n---\n".encode(),
        ("- " + CONFIG.replace("\n", "\n  ").rstrip(" ")).encode(),
        CONFIG.replace("300", '"300"').replace("threads: 1", "threads: 1\nmmproj:\nbackend: llama-cpp").encode(),
    ],
    ids=["windows", "cr", "utf-16", "documents", "list", "quoted-and-empty"],
)
def test_a_config_reads_the_same_however_it_was_saved(write, data):
    [spec] = find_models(write(data), {}, None)
    config = spec.config
    assert (spec.name, config.description, config.stopwords, config.context_size) == (
        "3.10",
        "Café",
        ["no", " wor"],
        300,
    )
    assert config.template.completion.source.endswith("{{ input }}\n")


def test_a_list_can_share_settings_and_keywords_win(write):
    write("{{.Input}}!", "shout.tmpl")
    text = """
- &first {name: a, parameters: {model: tiny.gguf}, context_size: 64, gpu_layers: -1, template: {completion: shout}}
- {<<: *first, name: b, context_size: -1, tensor_split: "3,1"}
"""
    a, b = (spec.config for spec in find_models(write(text), {"threads": 3}, None))
    assert (a.context_size, a.gpu_layers, a.threads, a.template.completion.source) == (64, "all", 3, "{{ input }}!")
    assert (b.name, b.context_size, b.tensor_split, b.threads) == ("b", "full", (3, 1), 3)


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("f16: true", "line 3: `f16` is not a supported key"),
        ("contextsize: 5", "did you mean `context_size`"),
        ("temperature: 1", "did you mean `parameters.temperature`"),
        ("  tfz: 1", "`parameters.tfz` is not a supported key"),
        ("  top_p: 0,9", "`parameters.top_p` must be a valid number, not '0,9'"),
        ("context_size: 4,096", "`context_size` must be 'auto', 'full' or a whole number from 8 up, not '4,096'"),
        ("cache_type_k: q3", "`cache_type_k` must be 'f32'"),
        ("threads: 1\nthreads: 2", "line 4: not valid YAML: `threads` is given twice"),
        ("threads:\xa01\nname: a", "line 3: replace the no-break space"),
        ("```", "line 3: remove the Markdown fence"),
        ("stopwords: [“User”]", "line 3: not valid YAML: curly quotes"),
        ("template:\n\tchat: a", "spaces, not tabs"),
        ("template:\n  chat: {{.Input}}", "needs quotes"),
        ("template:\n  chat: absent", "absent.tmpl"),
        ("template:\n  edit: '{{.Input}}'", "`template.edit` is not a supported key"),
        ("template:\n  chat: '{{if .SystemPrompt}}a{{end}}'", "Go template syntax `{{if .SystemPrompt}}`"),
        ("template:\n  chat: '{{ .Input | trim }}'", "Go template syntax `{{ .Input | trim }}`"),
        ("template:\n  chat: '{{.RoleName}}'", "Go template syntax `{{.RoleName}}`"),
        ("template:\n  chat: '{{ inptu }}'", "uses `inptu`"),
        ("template:\n  chat: '{% if input %}'", "not valid Jinja"),
        ("mmproj: tiny.gguf", "tiny.gguf is not a projector"),
        ("llama_cpp: {hostnames: [0.0.0.0]}", "the engine sets `hostnames` itself"),
        ("llama_server_args: [--mlock]", "needs a llama_server binary"),
        ("backend: ctransformers\nn_cpu_moe: 2", "does not support `n_cpu_moe`"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("# " + "x" * 2**20, "over 1 MiB"),
        ("---\nname: tiny\nparameters: {model: tiny.gguf}", "2 models named tiny"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_a_config_is_named(write, addition, message):
    with pytest.raises(ModelError) as raised:
        create_app(write(f"parameters:\n  model: tiny.gguf\n{addition}\n"))
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "names no model"),
        (b"just words", "must be a mapping"),
        (b"name: absent", "Name the weights in `parameters.model`"),
        ("name: Café".encode("cp1252"), "line 1: the text is not UTF-8"),
    ],
)
def test_a_file_that_is_no_config_says_so(write, data, message):
    with pytest.raises(ModelError, match=message):
        create_app(write(data))


@pytest.mark.parametrize(
    "keyword",
    [
        {"gpu_layers": "many"},
        {"context_size": 0},
        {"parallel": True},
        {"threads": 0},
        {"backend": "vllm"},
        {"tensor_split": "a,b"},
        {"max_loaded": 0},
        {"idle_timeout": -1},
        {"api_key": ""},
        {"llama_server": "no-such-program"},
        {"llama_server": "http://localhost:port"},
    ],
    ids=str,
)
def test_a_bad_keyword_is_named(model_file, keyword):
    with pytest.raises(ModelError, match=f"`{next(iter(keyword))}`"):
        create_app(model_file, **keyword)
