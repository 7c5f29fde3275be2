"""Grammars and schemas that would hold up other clients. `benchmarks.waiting` measures the waits."""

import asyncio
import itertools
import json
import random
import re
import string

import pytest

from gguf_engine._constraints.grammars import check_grammar, parse
from gguf_engine._constraints.limits import Refused
from gguf_engine._constraints.machine import Budget, Machine
from gguf_engine._constraints.rewriting import rewrite
from gguf_engine._runners.runner import Client
from tests.engine.harness import CHAT, COMPLETIONS, HI, engine, text_of
from tests.engine.scripted import TOKENS, say
from tests.support.parts import program

TEXT = {"type": "string"}
NESTED = {"type": "array", "items": {"$ref": "#/$defs/a"}}
RECURSIVE = {"$defs": {"a": {"anyOf": [NESTED | {"maxItems": 2}, NESTED | {"maxItems": 3}, {"const": 0}]}}}


def holding(value, **more):
    return {"type": "object", "properties": {"city": value}, "required": ["city"], **more}


def tool(schema, **more):
    return [{"type": "function", "function": {"name": "weather", "parameters": schema, **more}}]


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "a" root "b" | "a" root "c"',
        'root ::= [^z] root "x" | [^z] root "y"',
        'root ::= "Hi" [0-9]{99} x\nx ::= "a" x "b" | "a" y "c" | "."\ny ::= "a" y "d" | "a" x "e" | "."',
        'root ::= ([a-z]{1,20} " "?){1,50}',
        'root ::= "0" word word "."\nword ::= [a-z] word word | [a-z]',
        "root ::= (" + "[a-z]? " * 190 + '"0")+',
    ],
    ids=range(6),
)
def test_a_grammar_whose_readings_multiply_is_refused(scripted, grammar):
    for path, body in ((COMPLETIONS, {"prompt": "Hi", "grammar": grammar}), (CHAT, {"messages": HI, "ebnf": grammar})):
        assert "too ambiguous" in scripted.refusal(path, **body)["message"]
    assert scripted.model()["restarts"] == 0


@pytest.mark.parametrize(
    ("grammar", "liked", "text"),
    [
        ('root ::= "a" root "b" | "a" root "c" | "d"', "a", "a" * 60),
        ('root ::= e\ne ::= t "+" e | t "-" e | t\nt ::= f "*" t | f\nf ::= [0-9] | "(" e ")"', "(", "(" * 60),
        ('root ::= (([a-z]+)+ " "?)+ "."', "q", "q" * 60),
    ],
    ids=["nesting", "arithmetic", "words"],
)
def test_an_ambiguous_grammar_that_can_be_rewritten_is_followed(scripted, grammar, liked, text):
    bias = {str(TOKENS.index(f"<0x{ord(liked):02X}>")): 60}
    assert text_of(scripted.complete(grammar=grammar, logit_bias=bias, max_tokens=60)) == text


def test_letters_that_are_spelt_out_are_merged_or_refused_with_a_real_vocabulary(smol):
    spelt = " | ".join(f'"{letter}"' for letter in string.ascii_lowercase)
    assert text_of(smol.complete(grammar=f"root ::= ({spelt})+", max_tokens=2)).isalpha()
    apart = " | ".join(f'"{letter}" (root | "{number}")' for number, letter in enumerate(string.ascii_lowercase))
    assert "too many alternatives" in smol.refusal(COMPLETIONS, prompt="Hi", grammar=f"root ::= {apart}")["message"]


def test_a_rewritten_grammar_allows_the_same_texts():
    rng, compared = random.Random(0), 0
    texts = ["".join(letters) for length in range(6) for letters in itertools.product("abc", repeat=length)]

    def allowed(rules):
        machine = Machine(rules, Budget(), 99)
        stacks = {"": {one for start in machine.starts[machine.numbers["root"]] for one in machine.open((start,))}}
        for text in texts[1:]:
            fit = [s for s in stacks[text[:-1]] if s and any(a <= ord(text[-1]) <= b for a, b in machine.code[s[-1]])]
            stacks[text] = {one for stack in fit for one in machine.open(machine.after(stack))}
        return {text for text in texts if () in stacks[text]}

    def choice(depth):
        atoms = ['"a"', '"ab"', "[b-c]", "[^a]", ".", "x", "root", *([f"({choice(1)})"] if not depth else [])]
        repeats = ["", "", "", "?", "*", "+", "{1,2}", "{0,9}"]
        sequences = (rng.choices(atoms, k=rng.randint(1, 3)) for _ in range(rng.randint(1, 3)))
        return " | ".join(" ".join(atom + rng.choice(repeats) for atom in sequence) for sequence in sequences)

    while compared < 40:
        grammar = f"root ::= {choice(0)}\nx ::= {choice(1)}"
        try:
            check_grammar(grammar)
        except Refused:
            continue
        assert allowed(parse(rewrite(parse(grammar)))) == allowed(parse(grammar)), grammar
        compared += 1


COSTLY = [
    holding({"$ref": "#/$defs/a"}, **RECURSIVE),
    holding(TEXT | {"pattern": "^(([a-zA-Z ]+)+)+0$"}),
    holding({"type": "array", "items": {"anyOf": [TEXT | {"minLength": n} for n in range(40)]}}),
]


@pytest.mark.parametrize("schema", COSTLY, ids=["recursion", "pattern", "alike"])
def test_a_costly_tool_is_refused_if_strict_and_else_shown_whole_and_held_to_its_types(scripted, schema):
    assert "too ambiguous" in scripted.refusal(CHAT, messages=HI, tools=tool(schema, strict=True))["message"]
    reply = scripted.chat(tools=tool(schema), logit_bias=say("calls"), max_tokens=20)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "weather"
    assert json.dumps(schema) in scripted.last_prompt()


def test_a_recursive_union_whose_first_property_decides_is_taken_as_strict(scripted):
    def node(kind):
        return {"type": "object", "properties": {"op": {"const": kind}, "of": NESTED}, "required": ["op", "of"]}

    schema = holding({"$ref": "#/$defs/a"}, **{"$defs": {"a": {"anyOf": [*map(node, range(50)), TEXT]}}})
    scripted.chat(tools=tool(schema, strict=True), max_tokens=1)


def test_an_ambiguous_answer_needs_llguidance(scripted, model_file):
    assert re.match(r'\{"city": ?[\[0]', text_of(scripted.complete(json_schema=COSTLY[0], max_tokens=12)))
    continued = {"messages": [*HI, {"role": "assistant", "content": "{"}], "continue_final_message": True}
    assert "too ambiguous" in scripted.refusal(CHAT, json_schema=COSTLY[0], **continued)["message"]
    with engine(model_file, llama_server=program("llama-server"), context_size=256) as served:
        assert "too ambiguous" in served.refusal(COMPLETIONS, prompt="Hi", json_schema=COSTLY[0])["message"]


def test_a_suspect_generation_is_stopped_while_sampling_stalls_and_the_others_go_on(model_file, monkeypatch):
    call = Client.call

    async def stalling(self, path, *arguments, **options):
        await asyncio.sleep(0.45 * (path == "/slots"))
        return await call(self, path, *arguments, **options)

    monkeypatch.setattr(Client, "call", stalling)
    with engine(model_file, context_size=2**16, parallel=2) as served, served.endless() as other:
        error = served.refusal(COMPLETIONS, prompt="Hi", grammar="root ::= [a-z]* [a-z]{99} root")
        assert (error["param"], "was stopped" in error["message"]) == ("grammar", True)
        assert '"error"' not in "".join(itertools.islice(other, 20))
        assert served.model()["restarts"] == 0


def test_a_body_of_too_many_lists_is_refused_and_brackets_in_text_are_not_counted(scripted):
    assert "over 1,000,000 lists" in scripted.refusal(CHAT, messages=HI, extra=[[]] * 10**6)["message"]
    scripted.chat(user='"[' * 1_100_000, max_tokens=1)
