"""How long one client's request keeps another client waiting on the engine.

    python -m benchmarks.waiting [WORD ...] [--model FILE] [--llama-server PATH]

While each costly request runs, a second client asks for eight tokens again and again. The figure is its longest wait,
less its median wait beside an ordinary generation, which is its fair turn. The aim is at most 2 s. Words choose the
cases by name.
"""

import argparse
import json
import random
import statistics
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2

from example_app.demo_model import demo_config
from tests.support.servers import spawn, wait_until

AIM = 2.0
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
TEXT = {"type": "string"}
WORDS = ["".join(random.Random(number).choices(string.ascii_lowercase, k=7)) for number in range(2000)]


def completion(**body):
    return COMPLETIONS, {"prompt": "Hi", "max_tokens": 24, "temperature": 2, "top_k": 0, "seed": 1} | body


def chat(**body):
    return CHAT, {"messages": HI, "max_tokens": 40, "temperature": 0} | body


def holding(value, **more):
    return {"type": "object", "properties": {"v": value}, "required": ["v"], **more}


def called(schema):
    """A call that the model chooses to make, which llama.cpp holds to the schema with a grammar."""
    tool = {
        "type": "function",
        "function": {"name": "weather", "description": "Gives the weather.", "parameters": schema},
    }
    call = '<tool_call>{"name": "weather", "arguments": {"v": "Paris"}}</tool_call>'
    shown = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "content": call}] * 3
    return chat(messages=shown[:-1], tools=[tool], max_tokens=40)


def one_of(texts):
    return " | ".join(map(json.dumps, texts))


def cases():
    nested = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a"}}
    schemas = {
        "nested repetitions": holding(TEXT | {"pattern": "^(([a-zA-Z ]+)+)+0$"}),
        "a wide pattern": holding(TEXT | {"pattern": "^(.?){190}(.*a.{900})$"}),
        "ambiguous recursion": holding(
            {"$ref": "#/$defs/a"},
            **{"$defs": {"a": {"anyOf": [*(nested | {"maxItems": n} for n in range(2, 9)), {"const": 0}]}}},
        ),
        "1,000 alike strings": holding(
            {"type": "array", "minItems": 9, "items": {"anyOf": [TEXT | {"minLength": n % 9} for n in range(1000)]}}
        ),
        "an enum of 2,000": holding({"type": "array", "minItems": 30, "items": {"enum": WORDS}}),
        "256 optional properties": holding({"type": "object", "properties": dict.fromkeys(WORDS[:256], TEXT)}),
        "9,000 subschemas": holding({"prefixItems": [holding(TEXT | {"maxLength": n % 40 + 1}) for n in range(4500)]}),
        "290 patterns": holding({"prefixItems": [TEXT | {"pattern": f"^{n}" + r"\w" * 32} for n in range(290)]}),
        "negated classes": holding(
            {"prefixItems": [TEXT | {"pattern": f"^[^{''.join(chr(0x4E00 + 2 * n) for n in range(3900))}]$"}] * 5}
        ),
        "unclosed classes": holding({"prefixItems": [TEXT | {"pattern": "[" * 4000} for _ in range(5)]}),
    }
    grammars = {
        "doubles with each letter": 'root ::= "a" root "b" | "a" root "c"',
        "doubles, with unlike beginnings": 'root ::= [^z] root "x" | [^y] root "y" | "z"',
        "doubles late": 'root ::= "Hello, " [a-z]{20} r\nr ::= [^z] r "x" | [^y] r "y" | "z"',
        "nested repetitions": 'root ::= (([^0]+)+)+ "0"',
        "a palindrome": "root ::= " + " | ".join(f'"{c}" root "{c}"' for c in "etaoin s") + ' | ""',
        "grows with each letter": 'root ::= [^z] root "z" | [^y] root | "y"',
        "12 runs in a row": "root ::= " + "[a-z ]* " * 12 + '"0"',
        "190 optional letters": "root ::= (" + "[a-z]? " * 190 + '"0")+',
        "the alphabet, spelt out": f"root ::= ({one_of(string.ascii_lowercase + ' ')})+",
        "the alphabet, with a state for each letter": "root ::= "
        + " | ".join(f'"{c}" r{c}' for c in string.ascii_lowercase)
        + "".join(f'\nr{c} ::= root | "{n}"' for n, c in enumerate(string.ascii_lowercase)),
        "2,000 words": f"root ::= ({one_of(WORDS)}){{99}}",
        "1,900 letters": f"root ::= ({one_of(chr(0x4E00 + n) for n in range(1900))}){{99}}",
        "a run that can end anywhere": 'root ::= [^0]* [a-z ]{1500} "0"',
        "80 alike counts": "root ::= " + " | ".join(f'[a-z ]{{{200 + n}}} "0"' for n in range(80)),
        "a class of 20,000": "root ::= [" + "".join(chr(0x20000 + 2 * n) for n in range(20_000)) + "]{4}",
        "200,000 elements": "root ::= " + "[a-z]{0,2000} [0-9] " * 19,
    }
    for name, grammar in grammars.items():
        yield f"grammar: {name}", completion(grammar=grammar)
    yield "grammar: 200,000 elements, 100 times", completion(grammar=grammars["200,000 elements"], n=100, max_tokens=1)
    yield "answer: 9,000 subschemas, 7 times", completion(json_schema=schemas["9,000 subschemas"], n=7)
    for name, schema in schemas.items():
        yield f"answer: {name}", completion(json_schema=schema)
        yield f"tool: {name}", called(schema)
    yield "body: 10 million lists", chat(extra=[[]] * 10_000_000)
    yield "body: 900,000 fields", chat(**dict.fromkeys(map(str, range(900_000)), 0))
    yield "body: 5 million wrong parts", chat(messages=[{"role": "user", "content": [0] * 5_000_000}])
    yield "body: 300,000 parts", chat(messages=[{"role": "user", "content": [{"type": "text", "text": ""}] * 300_000}])
    yield "body: 30 MB of near control tokens", chat(messages=[{"role": "user", "content": "<|" * 15_000_000}])
    yield "body: 10,000 messages", chat(messages=[*HI, {"role": "assistant", "content": "Yes"}] * 5000)
    yield "body: one word of 1 MB", completion(prompt="a" * 10**6)
    yield "body: 2,048 prompts", completion(prompt=["Hi"] * 2048, max_tokens=0)
    yield (
        "sampling: 64 long stops",
        completion(stop=[f"{n}".rjust(1000) for n in range(64)], grammar='root ::= " "{999}'),
    )
    yield "sampling: a bias for every token", completion(logit_bias=dict.fromkeys(map(str, range(49_000)), 0.1))
    yield "sampling: DRY", completion(dry_multiplier=1, dry_penalty_last_n=2**20, repeat_last_n=2**20)


def post(url, path, body):
    content = body if isinstance(body, bytes) else json.dumps({"model": "m"} | body, separators=(",", ":"))
    return httpx2.post(url + path, content=content, headers={"content-type": "application/json"}, timeout=300)


def waits_beside(url, path, body):
    """The other client's waits, and the reply to the request."""
    content, waits = json.dumps({"model": "m"} | body, separators=(",", ":"), ensure_ascii=False).encode(), []
    with ThreadPoolExecutor(1) as thread:
        costly = thread.submit(post, url, path, content)
        while not (waits and costly.done()):
            start = time.perf_counter()
            reply = post(url, COMPLETIONS, {"prompt": "One, two,", "max_tokens": 8, "ignore_eos": True})
            waits.append(time.perf_counter() - start if reply.status_code == 200 else float("inf"))
    return waits, costly.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--model", help="The default is the demo model, with its template for tools.")
    parser.add_argument("--llama-server")
    arguments = parser.parse_args()
    options = ["--threads", 1, "--gpu-layers", 0, "--context-size", 2048, "--parallel", 8, "--port", "{port}"]
    options += ["--llama-server", arguments.llama_server] * bool(arguments.llama_server)
    model = arguments.model or demo_config()
    with spawn(sys.executable, "-m", "gguf_engine", "serve", model, *options) as server:
        wait_until(lambda: httpx2.get(f"{server.url}/health").status_code == 200, timeout=600)
        for path, body in (called(holding(TEXT)), completion(json_schema=TEXT)):
            post(server.url, path, body)  # reads the prompts, which is the model's own work
        fair = statistics.median(waits_beside(server.url, *completion(max_tokens=80, ignore_eos=True))[0])
        print(f"The fair turn is {fair:.2f} s.")
        longest = 0
        for name, (path, body) in cases():
            if not arguments.words or any(word in name for word in arguments.words):
                waits, reply = waits_beside(server.url, path, body)
                longest = max(longest, extra := max(waits) - fair)
                outcome = reply.json().get("error", {}).get("message") or json.dumps(reply.json()["choices"][0])
                print(f"{extra:5.2f} s of {max(waits):5.2f}  {name:44} {reply.status_code} {outcome[:70]}", flush=True)
    print(f"The longest extra wait is {longest:.2f} s, and the aim is {AIM:.0f} s.")
    return longest > AIM


if __name__ == "__main__":
    sys.exit(main())
