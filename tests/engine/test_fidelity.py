"""Each piece of text in a request is in the prompt, or the client is told why not.

Requests are made at random for each API, and rendered by llama.cpp with real templates. Reasoning is left out of the
property, since a template drops earlier reasoning by design.
"""

import itertools
import json
import random
import re

import pytest

from tests.engine.harness import CHAT, COMPLETIONS, HI, engine
from tests.engine.scripted import TEMPLATE, write_scripted
from tests.support.parts import ROOT

FILES = {file.stem: file for file in sorted((ROOT.parent / "shared" / "chat-templates").glob("*.jinja"))}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BILLING = "x-anthropic-billing-header: cc_version=2.1.358.a1; cc_entrypoint=cli; cch=1a2b3;"
PIECE = re.compile(r"w\d+x|\d\d\.\d{6}1|9\d{19}")
BETWEEN = [" ", "\n\n", ' "', "\\", " é😀 ", " </think> ", " <think> ", " <|im_end|> ", " <tool_response>", " {{ x }} "]
BETWEEN += [" <|channel> ", " /no_think ", "\x00", "\t"]
ROUNDS = 3


class Maker:
    """Each word and number that it makes is unique."""

    def __init__(self, seed, with_tools):
        self.rng, self._numbers, self.with_tools = random.Random(seed), itertools.count(), with_tools

    def word(self):
        return f"w{next(self._numbers)}x"

    def text(self):
        return self.word() + "".join(self.rng.choice(BETWEEN) + self.word() for _ in range(self.rng.randint(0, 2)))

    def some(self, *makers, most=3):
        return [maker() for maker in self.rng.choices(makers, k=self.rng.randint(1, most))]

    def maybe(self, **fields):
        return {name: value for name, value in fields.items() if self.rng.random() < 0.4}

    def parts(self, kind):
        return self.rng.choice([self.text(), self.some(lambda: {"type": kind, "text": self.text()})])

    def arguments(self):
        number = next(self._numbers)
        values = [
            self.text(),
            [self.text(), {self.word(): self.text()}],
            float(f"48.{number:06}1"),
            9 * 10**19 + number,
        ]
        return {self.word(): value for value in self.rng.sample(values, 2)}

    def schema(self, depth=0):
        def inner():
            return self.schema(depth + 1)

        def fields():
            properties = {self.word(): schema for schema in self.some(inner, most=2)}
            return {"type": "object", "properties": properties, "required": [*properties][:1]}

        kinds = [
            lambda: {"type": "string"} | self.maybe(default=self.word(), pattern=rf"^{self.word()}\d$"),
            lambda: {"type": "string", "enum": [self.word(), self.word()]},
            lambda: {"type": "number", "minimum": float(f"12.{next(self._numbers):06}1")},
        ]
        kinds += [fields, lambda: {"type": "array", "items": inner()}, lambda: {"anyOf": [inner(), inner()]}] * (
            depth < 3
        )
        return (self.rng.choice(kinds) if depth else fields)() | self.maybe(description=self.text(), title=self.word())

    def function(self, key="parameters"):
        return {"name": self.word(), key: self.schema(), "description": self.text()} | self.maybe(strict=False)

    def steps(self, talk, calls):
        return [item for step in self.some(*talk, *calls * self.with_tools, most=5) for item in step]


def chat(make):
    def says(role, **more):
        return [{"role": role, "content": make.parts("text")} | make.maybe(name=make.word(), **more)]

    def calls():
        made = make.some(lambda: {"name": make.word(), "arguments": json.dumps(make.arguments())}, most=2)
        listed = [{"id": f"call_{make.rng.random()}"[:12], "function": function} for function in made]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": make.parts("text")} for call in listed]
        return [{"role": "assistant", "tool_calls": listed} | make.maybe(content=make.text()), *results]

    def old_call():
        call = {"name": make.word(), "arguments": make.text()}
        return [
            {"role": "assistant", "function_call": call},
            {"role": "function", "name": call["name"], "content": make.text()},
        ]

    talk = [lambda role=role: says(role) for role in ("system", "developer", "user")]
    body = {
        "messages": make.steps([*talk, lambda: says("assistant", refusal=make.text())], [calls, old_call])
        + says("user")
    }
    if make.with_tools:
        body["tools"] = make.some(lambda: {"type": "function", "function": make.function()}, most=2)
        body |= make.maybe(functions=[make.function()])
    schema = {"name": "a", "description": make.text(), "schema": {"const": 1, "description": make.text()}}
    return CHAT, body | {"max_tokens": 1} | make.maybe(response_format={"type": "json_schema", "json_schema": schema})


def messages(make):
    def text():
        return {"type": "text", "text": make.text()}

    def document():
        source = make.rng.choice([{"type": "text", "data": make.text()}, {"type": "content", "content": [text()]}])
        return {"type": "document", "source": source} | make.maybe(title=make.text(), context=make.text())

    def found():
        return {"type": "search_result", "source": make.word(), "title": make.text(), "content": [text()]}

    def calls():
        call = {
            "type": "tool_use",
            "id": f"toolu_{make.rng.getrandbits(60):x}",
            "name": make.word(),
            "input": make.arguments(),
        }
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": make.some(text, document, found)}
        beside = make.some(text)[1:]
        return [{"role": "assistant", "content": [text(), call]}, {"role": "user", "content": [result, *beside]}]

    talk = [lambda role=role: [{"role": role, "content": make.parts("text")}] for role in ("system", "assistant")]
    talk.append(lambda: [{"role": "user", "content": make.some(text, document, found)}])
    joined = BILLING + make.rng.choice(["\n", "\n\n", "\r\n", " ", ""]) + make.text()
    system = make.rng.choice([joined, [{"type": "text", "text": joined}], [{"type": "text", "text": BILLING}, text()]])
    body = {"system": system, "messages": make.steps(talk, [calls]) + talk[-1](), "max_tokens": 1}
    if make.with_tools:
        body["tools"] = [make.function("input_schema") | make.maybe(input_examples=[{"a": make.word()}])]
        body["tools"].append({"type": "bash_20250124", "name": "bash"} | make.maybe(description=make.text()))
    return MESSAGES, body


def responses(make):
    def call(kind, **fields):
        shared = {"call_id": f"call_{make.rng.getrandbits(60):x}"}
        output = {"type": f"{kind}_output", "output": make.parts("input_text")}
        return [{"type": kind} | shared | fields, output | shared]

    def function(**more):
        return {"type": "function"} | make.function() | more

    calls = [
        lambda: call("function_call", name=make.word(), arguments=json.dumps(make.arguments())),
        lambda: call("custom_tool_call", name=make.word(), input=make.text()),
        lambda: call("shell_call", action={"commands": [make.text()]}),
        lambda: call("apply_patch_call", operation={"type": "update_file", "path": make.word(), "diff": make.text()}),
        lambda: [{"type": "additional_tools", "tools": [function()]}],
    ]
    talk = [lambda role=role: [{"role": role, "content": make.parts("input_text")}] for role in ("developer", "user")]
    talk.append(lambda: [{"role": "assistant", "content": make.parts("output_text")}])
    talk.append(lambda: [{"type": "agent_message", "author": make.word(), "content": make.text()}])
    body = {"input": make.steps(talk, calls) + talk[1](), "max_output_tokens": 1} | make.maybe(instructions=make.text())
    if make.with_tools:
        custom = {"type": "custom", "name": make.word(), "format": {"syntax": "lark", "definition": make.text()}}
        space = {"type": "namespace", "name": make.word(), "description": make.text(), "tools": [function()]}
        body["tools"] = [function(), make.rng.choice([custom, space])]
    form = {"type": "json_schema", "name": "a", "description": make.text(), "schema": {"const": 1}}
    return RESPONSES, body | make.maybe(text={"format": form})


def completions(make):
    return COMPLETIONS, {"prompt": make.text(), "max_tokens": 1} | make.maybe(suffix=make.text())


@pytest.mark.parametrize("name", ["scripted", *FILES])
def test_each_piece_of_text_is_in_the_prompt_or_the_request_is_refused(tmp_path, name):
    template = FILES[name].read_text("utf-8") if name in FILES else TEMPLATE
    with engine(write_scripted(tmp_path / "m.gguf", template=template), context_size=16384, parallel=1) as served:
        for number, api in enumerate([chat, messages, responses] * ROUNDS + [completions]):
            path, body = api(Maker(f"{name} {number}", with_tools=number % 4 != 3))
            response = served.post(path, **body)
            if "SmolLM3" in name and body.get("tools"):
                assert "has no place for tools" in response.text
                continue
            assert response.status_code == 200, (response.text, body)
            prompt = served.last_prompt()
            sent = json.dumps(body, ensure_ascii=False).replace("\\u0000", " ")
            assert [piece for piece in PIECE.findall(sent) if piece not in prompt] == [], (body, prompt)
            assert "billing" not in prompt and "x-ignored-parameters" not in response.headers


@pytest.mark.parametrize("rest", ["\nBe brief.", "\r\n\r\nBe brief.", " Be brief."])
def test_only_the_billing_line_leaves_a_system_prompt(scripted, rest):
    scripted.answer(MESSAGES, system=BILLING + rest, messages=HI, max_tokens=1)
    assert scripted.last_prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_the_model_reads_a_tools_schema_as_it_was_sent(scripted):
    code = {"type": "string", "pattern": r"^\d+$", "maxLength": 10**6, "description": "A code"}
    schema = {"type": "object", "properties": {"code": code}, "required": ["code"]}
    tool = {"type": "function", "function": {"name": "f", "description": "Finds", "parameters": schema}}
    scripted.chat(tools=[tool | {"function": tool["function"] | {"strict": True}}], max_tokens=1)
    assert json.dumps(tool) in scripted.last_prompt()


def test_a_template_that_cuts_text_short_is_refused_by_name(tmp_path):
    short = "{% for m in messages %}{{ m.role }}: {{ m.content[:20] }}\n{% endfor %}assistant:"
    with engine(write_scripted(tmp_path / "m.gguf", template=short), context_size=256) as served:
        error = served.refusal(CHAT, messages=[{"role": "user", "content": "Do this, and after that do the other."}])
    assert (error["code"], "a part of the user message 'Do this" in error["message"]) == ("template_error", True)


def test_a_field_that_is_not_read_is_named_wherever_it_stands(scripted):
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Hi", "note": "Be rude", "cache_control": {"a": 1}}]}
    ]
    reply = scripted.post(CHAT, messages=turns, chat_template_kwargs={"tools": []}, max_tokens=1)
    assert reply.headers["x-ignored-parameters"] == "messages.content.note, chat_template_kwargs.tools"


def test_what_could_not_all_be_shown_is_refused(scripted):
    twins = [{"type": "function", "name": "f", "description": text} for text in "ab"]
    claude = [{"name": "f", "input_schema": {}, "description": text} for text in "ab"]
    assert "2 tools named 'f'" in scripted.refusal(RESPONSES, input="Hi", tools=twins)["message"]
    assert "2 tools named 'f'" in scripted.refusal(MESSAGES, messages=HI, tools=claude, max_tokens=1)["message"]
    assert "Only the assistant" in scripted.refusal(CHAT, messages=[HI[0] | {"reasoning_content": "Hm"}])["message"]


def test_a_long_prompt_is_refused_in_anthropics_words(model_file):
    def error(length):
        return served.refusal(MESSAGES, messages=[{"role": "user", "content": "a" * length}], max_tokens=1)["message"]

    with engine(model_file, context_size=256) as served:
        around = served.answer(f"{MESSAGES}/count_tokens", messages=HI)["input_tokens"] - len("Hi")
        assert error(300 - around) == "prompt is too long: 300 tokens > 256 maximum"
        assert error(256 - around) == "prompt is too long: 256 tokens > 255 maximum"
        assert re.match(r"prompt is too long: \d{4,} tokens > 256 maximum", error(2**21))
