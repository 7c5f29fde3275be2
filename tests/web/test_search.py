"""`q` finds what a browser's own search would find in the text that is shown."""

import json
import random

import pytest

from asgi_recorder._record import search
from asgi_recorder._record.search import Phrase
from tests.support.asgi import call, question, recorded


def arguments(value, **style):
    call = {"id": "0", "function": {"name": "f", "arguments": json.dumps(value, **style)}}
    return json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}]}, **style).encode()


def like_go(body):
    return body.replace(b"<", b"\\u003c").replace(b">", b"\\u003e").replace(b"/", b"\\/")


FOUND = [
    ("first line second", question("the first line\nsecond line")),
    ("a b", question("a \r\n\t \u00a0b")),
    ("a \n  b", question("A B")),
    ('KeyError: "user_id"', question('raise KeyError: "user_id"')),
    (r"c:\users\x", question(r"in C:\Users\x")),
    (r"C:\new\table", arguments({"path": r"C:\new\table"})),
    ('print("hi") return', arguments({"code": 'print("hi")\n    return'})),
    ("CAFÉ 😀", arguments({"text": "café\n😀"})),
    ("CAFÉ 😀", arguments({"text": "café\n😀"}, ensure_ascii=False)),
    ("ΟΔΟΣ", question("οδος")),
    ("café が", question("cafe\u0301 か\u3099")),
    ("strasse", question("Straße")),
    ("<b>x</b>", like_go(question("<b>x</b>"))),
    ('"city": "Oslo", "days": [ 1,', arguments({"city": "Oslo", "days": [1, 2]}, separators=(",", ":"))),
    ('say "so" now', arguments({"inner": json.dumps({"text": 'say "so"\nnow'})})),
    ("cut é here", arguments({"text": "cut é\nhere and more"})[:-15]),
    (r"one\ntwo", question("one\ntwo")),  # as the Request tab shows it
    ("not json", b"\xff NOT\n JSON \\u12"),
]
NOT_FOUND = [
    ("ab", question("a\nb")),
    ("a b", question("ab")),
    ("a b", question(r"a\nb")),
    ("second first", question("first second")),
    ("café", question("cafe")),
    ("a.c", question("abc")),
    ('"x"', question("x y")),
]


@pytest.mark.parametrize(("phrase", "body"), FOUND + NOT_FOUND, ids=[phrase for phrase, _ in FOUND + NOT_FOUND])
async def test_what_a_phrase_finds(phrase, body):
    recorder, app = recorded()
    await call(app, body=body)
    assert len(await recorder.records(q=phrase)) == ((phrase, body) in FOUND)


@pytest.mark.parametrize("seed", range(4))
def test_any_part_of_the_shown_text_is_found_wherever_the_body_is_cut_into_pieces(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(500):
        monkeypatch.setattr(search, "_PIECE_BYTES", rng.randint(1, 40))
        text = "".join(rng.choices(["n", "u00e9", "S", "ß", "É", "😀", "你", *'\\\\"/{,: \n\t'], k=30))
        start = rng.randrange(len(text))
        phrase = text[start : start + rng.randint(1, 12)].upper().replace("\n", " ")
        style = {"ensure_ascii": rng.random() < 0.5}
        for body in (json.dumps({"text": text}, **style).encode(), arguments({"text": text}, **style)):
            assert Phrase(phrase).is_in(body), (phrase, body)
