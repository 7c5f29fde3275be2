"""Schemas, patterns and grammars: what is refused before the runner sees it, and what a reply is held to."""

import base64
import json
import random
import re
import struct
import zlib

import pytest

from gguf_engine._constraints import patterns
from tests.engine.harness import CHAT, CITY, COMPLETIONS, FRANCE, HI, WEATHER, engine, runners, text_of
from tests.engine.scripted import TOKENS, say, write_projector
from tests.support.parts import program

TEXT = {"type": "string"}


def holding(value, **more):
    return {"type": "object", "properties": {"v": value}, "required": ["v"], "additionalProperties": False, **more}


def strict(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}


def doubling(levels):
    steps = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{levels}": TEXT}}


BAD_SCHEMAS = [
    (TEXT | {"minLength": 9, "maxLength": 2}, "`minLength` 9 and `maxLength` 2"),
    ({"type": "array", "minItems": 9, "maxItems": 2}, "`minItems` 9 and `maxItems` 2"),
    ({"$ref": "#/default", "default": TEXT | {"minLength": 9, "maxLength": 2}}, "`minLength` 9"),
    ({"type": "array", "minItems": 2**32 + 1}, "at most 2,000"),
    (TEXT | {"maxLength": -1}, "whole number"),
    (TEXT | {"pattern": "^a{9,2}$"}, "`{9,2}` in a pattern"),
    (TEXT | {"pattern": "^a{ 9,2}$"}, "no count"),
    (TEXT | {"pattern": "(" * 21 + ")" * 21}, "20 deep"),
    ({"type": "integer", "minimum": 9, "maximum": 2}, "no number satisfies"),
    ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "no number satisfies"),
    ({"type": "integer", "minimum": 2**53}, "14 digits"),
    ({"type": "integer", "exclusiveMaximum": -1e300}, "14 digits"),
    ({"properties": {f"p{n}": TEXT for n in range(300)}}, "300 optional properties, and the limit is 256"),
    ({"properties": {f"p{n}": TEXT for n in range(3000)}}, "the limit is 1,000"),
    ({"properties": {"-" * 300: TEXT}}, "over 256 characters"),
    ({"enum": [[-(2**63)]]}, "18 digits"),
    ({"enum": list(range(3000))}, "alternatives"),
    ({"type": ["object", "object"]}, "twice"),
    ({"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"$ref": "#/$defs/a"}}}, "leads back to itself"),
    ({"$ref": "#/anyOf/0x", "anyOf": [TEXT]}, "leads nowhere"),
    (
        {"$ref": "#/$defs/0", "$defs": {str(n): holding({"$ref": f"#/$defs/{(n + 1) % 300}"}) for n in range(300)}},
        "400 levels",
    ),
    (doubling(20), "alternatives"),
    ({"prefixItems": [TEXT | {"maxLength": 2000}] * 200}, "repeated elements"),
]


@pytest.mark.parametrize(("schema", "cause"), BAD_SCHEMAS, ids=range(len(BAD_SCHEMAS)))
def test_a_schema_beyond_a_bound_is_refused_wherever_it_is_sent(scripted, schema, cause):
    flat, claude = {"type": "function", "name": "f", "parameters": schema}, {"name": "f", "input_schema": schema}
    for path, body, param in [
        (COMPLETIONS, {"prompt": "Hi", "json_schema": schema}, "json_schema"),
        (CHAT, {"messages": HI, "response_format": strict(schema)}, "response_format"),
        (CHAT, {"messages": HI, "tools": [{"type": "function", "function": flat}]}, "tools"),
        ("/v1/responses", {"input": [{"type": "additional_tools", "tools": [flat]}, *HI]}, "tools"),
        ("/v1/messages/count_tokens", {"messages": HI, "tools": [claude]}, "tools"),
    ]:
        error = scripted.refusal(path, **body)
        assert (error["param"], cause in error["message"]) == (param, True), error


BAD_GRAMMARS = [
    ('root ::= "a"{9,2}', "`{9,2}`"),
    ('root ::= ("a"{ 9, # }\n 2 })', "`{9,2}`"),
    ('root ::= "a"{99999999999999999999}', "which is not"),
    ("root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000, "100 deep"),
    ('root ::= "' + "a" * 1000 + '"{2000}', "elements"),
    ('root ::= "a"' + " " * 2**17, "characters"),
    ("".join(f"r{n} ::= r{n + 1}\n" for n in range(6000)), "5,000 rules"),
    ("root ::= r0\n" + "".join(f'r{n} ::= r{n + 1} "x" | r{n + 1} "y"\n' for n in range(40)), "alternatives"),
    (
        'root ::= "a" r0\n' + "".join(f'r{n} ::= e r{n + 1} | r{n + 1} "y"\n' for n in range(40)) + "e ::=",
        "alternatives",
    ),
    ("root ::= " + "[a-z]? " * 1000, "optional elements in a row"),
    ('root ::= "a" ("b")?{0,2000}', "optional elements in a row"),
    ('root ::= "a" e{500}\ne ::= | "b"', "optional elements in a row"),
    ('root ::= "x"? root "a"', "`root`, which can begin with itself"),
]


@pytest.mark.parametrize(("grammar", "cause"), BAD_GRAMMARS, ids=range(len(BAD_GRAMMARS)))
def test_a_grammar_beyond_a_bound_is_refused(scripted, grammar, cause):
    error = scripted.refusal(COMPLETIONS, prompt="Hi", grammar=grammar)
    assert (error["param"], cause in error["message"]) == ("grammar", True), error


def test_what_only_looks_like_a_fault_is_taken(scripted):
    grammar = '# {9,2} (((\nroot ::= "{9,2}" [(]{2} list\nlist ::= "." | "," list'
    assert text_of(scripted.complete(grammar=grammar, logit_bias={str(TOKENS.index("<0x2E>")): 5})) == "{9,2}((."
    tree = holding({"type": "array", "items": {"$ref": "#"}, "maxItems": 0}, description="minItems {9,2}")
    assert json.loads(text_of(scripted.chat(response_format=strict(tree)))) == {"v": []}


def test_a_number_too_large_for_llama_cpp_costs_no_memory(model_file):
    wide = holding(TEXT | {"minLength": 9, "maxLength": 2**32 + 2}) | {"maximum": 2**64 - 1}
    with engine(model_file, context_size=512, parallel=1) as served:
        before = runners(model_file)[0].memory_info().rss
        served.complete(repeat_last_n=2**31 - 1, repeat_penalty=1.1, max_tokens=2)
        served.chat(tools=[{"type": "function", "function": {"name": "f", "parameters": wide}}], max_tokens=2)
        assert runners(model_file)[0].memory_info().rss - before < 2**26


def test_a_step_too_large_to_search_is_left_out_unless_it_is_strict(scripted):
    schema = holding({"type": "integer", "multipleOf": 2**31, "maximum": 2**31})
    assert "`multipleOf`" in scripted.refusal(CHAT, messages=HI, response_format=strict(schema))["message"]
    assert text_of(scripted.complete(json_schema=schema, max_tokens=5)) == '{"v":'
    even = holding({"type": "integer", "multipleOf": 25, "minimum": 30, "maximum": 60})
    assert json.loads(text_of(scripted.chat(response_format=strict(even)))) == {"v": 50}


def test_a_schema_that_llama_cpp_cannot_read_is_the_callers_fault(scripted):
    assert scripted.refusal(CHAT, messages=HI, json_schema=holding({"type": []}))["param"] == "json_schema"


def test_an_image_that_claims_too_many_pixels_is_refused(model_file):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    write_projector(model_file.with_name("eyes.gguf"))
    with engine(model_file.parent, context_size=256, parallel=1) as served:
        for side in (8000, 10_000, 30_000):
            header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
            url = (
                "data:image/png;base64,"
                + base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")).decode()
            )
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            assert "more than 50,000,000 pixels" in served.refusal(CHAT, messages=messages)["message"]


PATTERNS = [
    r"^\d{3}$",
    r"^good day\!$",
    r"^[^\s\d]{2}\.\w{1,2}?$",
    r"^(?<a>x|y)-[\w-]{2}$|^é\/$",
    r"^.{3}$",
    r"^\W\S\D$",
]


@pytest.mark.parametrize("binary", [False, True], ids=["built-in", "llama-server"])
def test_a_strict_pattern_holds_in_an_answer_and_in_a_call(model_file, binary):
    quote = {str(TOKENS.index("<0x22>")): 3, str(TOKENS.index("<0x5C>")): 2}
    with engine(model_file, context_size=2048, llama_server=program("llama-server") if binary else None) as served:
        for pattern in PATTERNS:
            schema, options = holding(TEXT | {"pattern": pattern}), {"max_tokens": 200, "logit_bias": quote}
            tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}]
            answer = text_of(served.chat(response_format=strict(schema), **options))
            call = served.chat(tools=tools, tool_choice={"name": "f"}, **options)["choices"][0]["message"]["tool_calls"]
            for text in (answer, call[0]["function"]["arguments"]):
                assert re.search(pattern.replace("?<", "?P<"), json.loads(text)["v"]), (pattern, text)


def test_a_rewritten_pattern_matches_nothing_that_the_original_does_not():
    rng, matched = random.Random(0), 0
    atoms = [
        *"ab1.- é",
        r"\d",
        r"\w",
        r"\s",
        r"\D",
        r"\W",
        r"\S",
        r"\.",
        "[^a]",
        r"[^\d]",
        r"[^\W]",
        r"[a\-1]",
        "(a|1)",
    ]
    for _ in range(400):
        branches = [
            rng.choice(["^", "^", ""])
            + "".join(rng.choice(atoms) + rng.choice(["", "", "*", "+?", "{1,2}"]) for _ in range(rng.randint(1, 2)))
            + rng.choice(["$", "$", ""])
            for _ in range(rng.randint(1, 2))
        ]
        pattern = "|".join(branches)
        rewritten = re.compile(patterns.rewrite(pattern))
        for text in ("".join(rng.choices('ab1.- é_"\u0663\xa0', k=rng.randint(0, 3))) for _ in range(30)):
            if rewritten.search(text):
                matched += 1
                assert '"' not in text and re.search(pattern, text) and re.search(pattern, text, re.ASCII), (
                    pattern,
                    text,
                )
    assert matched > 1000


def test_a_response_repeats_its_schemas_as_they_were_sent(scripted):
    schema = holding(TEXT | {"pattern": r"^\d$"})
    tools = [{"type": "function", "name": "f", "parameters": schema, "strict": True}]
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema, "strict": True}}
    response = scripted.answer("/v1/responses", input=HI, tools=tools, text=text, max_output_tokens=3)
    assert response["tools"][0]["parameters"] == response["text"]["format"]["schema"] == schema


@pytest.mark.parametrize("part", ["(?=", r"\1", r"\b", r"\p{L}", r"\n"])
def test_a_pattern_that_cannot_hold_is_refused_only_where_it_is_strict(scripted, part):
    schema = holding(TEXT | {"pattern": f"^(a){part}{'a)a' * ('(' in part)}$"})
    flat = {"type": "function", "name": "f", "parameters": schema}
    form = {"type": "json_schema", "name": "a", "schema": schema}
    for path, body, param in [
        (CHAT, {"messages": HI, "response_format": strict(schema)}, "response_format"),
        ("/v1/responses", {"input": HI, "text": {"format": form | {"strict": True}}}, "text.format"),
        ("/v1/responses", {"input": HI, "tools": [flat | {"strict": True}]}, "tools"),
        (
            "/v1/messages/count_tokens",
            {"messages": HI, "tools": [{"name": "f", "input_schema": schema, "strict": True}]},
            "tools",
        ),
    ]:
        error = scripted.refusal(path, **body)
        assert (error["param"], f"`{part}` in the `pattern`" in error["message"]) == (param, True), error
    scripted.answer("/v1/responses", input=HI, tools=[flat], text={"format": form}, max_output_tokens=3)


def test_no_tokens_go_on_whitespace(smol, scripted):
    fields = {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}}
    form = {"type": "json_object", "schema": {"type": "object", "properties": fields, "required": [*fields]}}
    spaces = {str(TOKENS.index(piece)): 20 for piece in ("<0x0A>", "<0x20>", "▁")}
    for reply in (
        smol.chat(messages=FRANCE, response_format=form, max_tokens=200),
        scripted.chat(response_format=form, logit_bias=dict.fromkeys(spaces, 5), max_tokens=200),
    ):
        text = text_of(reply)
        assert text == json.dumps(json.loads(text))
        assert reply["usage"]["completion_tokens"] <= len(text) + 1


@pytest.mark.parametrize("stream", [False, True])
def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits(scripted, stream):
    def reply(script, **more):
        body = {
            "model": "m",
            "messages": HI,
            "temperature": 0,
            "logit_bias": say(script),
            "response_format": strict(CITY),
        }
        body |= {"tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}], **more}
        if not stream:
            return scripted.openai.chat.completions.create(**body)
        with scripted.openai.chat.completions.stream(**body, stream_options={"include_usage": True}) as events:
            return events.until_done().current_completion_snapshot

    called = reply("calls").choices[0]
    assert (len(called.message.tool_calls), called.finish_reason, called.message.content or None) == (
        2,
        "tool_calls",
        None,
    )
    for script in ("hello", "forever"):
        answered = reply(script).choices[0]
        assert (json.loads(answered.message.content).keys(), answered.finish_reason) == ({"city"}, "stop")
    thought, plain = reply("thought"), reply("hello")
    assert thought.choices[0].message.reasoning_content.strip() == "Let me ponder."
    assert thought.choices[0].message.content == plain.choices[0].message.content
    assert thought.usage.completion_tokens - plain.usage.completion_tokens in (3, 4)
    assert thought.usage.prompt_tokens == plain.usage.prompt_tokens > plain.usage.prompt_tokens_details.cached_tokens
    cut = scripted.chat(response_format=strict(CITY), logit_bias=say("thought"), max_tokens=3)
    assert (cut["choices"][0]["finish_reason"], cut["usage"]["completion_tokens"]) == ("length", 3)


def test_every_stop_string_of_an_editor_is_honoured(scripted):
    stops = [*(f"<stop {number}>" for number in range(13)), "dear"]
    assert text_of(scripted.complete(stop=stops)) == text_of(scripted.chat(stop=stops)) == "Hello there, "
