import itertools
import json
import random

import pytest

from asgi_recorder._record import search
from asgi_recorder._record.pieces import LEAST_PIECE, SharedBody, cut
from asgi_recorder._record.search import Phrase, Search

WORDS = ["Straße", "naïve", "😀", "日本語", "Привет", '"quoted":', "back\\slash", "\n", "  ", "a,b", "x" * 700]
WORDS += map(str, range(30))


@pytest.mark.parametrize("unit", ["x", "😀", "语", "a b ", "\\n", '":', '{"k":"' + "é" * 5000 + '"},'], ids=len)
def test_any_text_is_cut_into_pieces_that_are_text(unit):
    body = ("a" + unit * (60_000 // len(unit))).encode()
    pieces = cut(body)
    assert "".join(piece.decode() for piece in pieces).encode() == body
    assert max(map(len, pieces)) <= 8192 and len(pieces) < len(body) / 1000


@pytest.mark.parametrize("seed", range(5))
def test_any_bytes_are_cut_with_no_two_short_pieces_in_a_row_and_any_slice_reads_back(seed):
    rng = random.Random(seed)
    body = b"".join(rng.choice([b'":', b"\x80" * 9000, b"x" * rng.randrange(5000), b" "]) for _ in range(200))
    pieces = cut(body)
    assert all(max(map(len, pair)) >= LEAST_PIECE for pair in itertools.pairwise(pieces[:-1]))
    shared = SharedBody(pieces, len(body))
    for start, stop in [(0, len(body) + 9), (len(body), len(body) + 9), (len(pieces[0]),) * 2]:
        assert shared.slice(start, stop) == body[start:stop]
    for _ in range(50):
        start, stop = sorted(rng.sample(range(len(body)), 2))
        assert shared.slice(start, stop) == body[start:stop]


@pytest.mark.parametrize("seed", range(12))
def test_a_body_in_pieces_is_searched_as_the_whole_is(seed):
    rng = random.Random(seed)
    words = rng.choices(WORDS, k=1000)
    text = " ".join(words)
    value = json.dumps({"arguments": text}, ensure_ascii=seed % 2) if seed % 3 == 0 else text
    data = json.dumps({"content": value}, ensure_ascii=seed % 2).encode()
    for _ in range(15):
        start = rng.randrange(len(words) - 400)
        present = " ".join(words[start : start + rng.choice([1, 2, 8, 400])]).upper()
        for wanted in (present, " ".join(rng.choices(WORDS, k=4))):
            expected = Phrase(wanted).is_in(data)
            assert expected or wanted is not present
            assert Search(wanted).is_in_pieces(cut(data)) == expected


@pytest.mark.parametrize("text", ["Grüße\n😀 aus Köln", "Привет,\nмир", "東京\nタワー"])
def test_a_phrase_is_found_wherever_a_piece_ends_in_it(text):
    before, sought = b"word " * 600, json.dumps(text).encode()
    data, phrase = before + sought + before, Search(text.upper().replace("\n", " "))
    for at in range(len(before) - 9, len(before) + len(sought) + 9):
        assert phrase.is_in_pieces([data[:at], data[at:]])
        assert phrase.is_in_pieces([data[:at], data[at : at + 3], data[at + 3 :]])


def test_a_search_reads_shared_text_once_and_remembers_a_bounded_amount(monkeypatch):
    texts, read = [b"%d " % number * 1000 for number in range(100)], []

    def read_pieces(keys):
        read.extend(keys)
        return {key: texts[key] for key in keys}

    phrase = Search("absent")
    assert not any(phrase.is_in_pieces(range(count), read_pieces) for count in range(1, 100))
    assert len(read) <= 3 * len(texts)
    monkeypatch.setattr(search, "_MAX_WINDOWS", 50)
    read.clear()
    assert not phrase.is_in_pieces(range(10), read_pieces) and len(read) == 10


def is_found_by_reading(phrase, body):
    return phrase._shows(phrase._normal_form, body, 3)


def test_the_quick_test_never_rules_out_a_match():
    rng, matches = random.Random(0), 0
    words = ["abc", "The", "n", "tot", "u00e9", "0", "Straße", "pass", "naïve", "nai\u0308ve", "世界", '"q"', "C:\\new"]
    gaps = [" ", " ", "\n", "\r\n\t", "\xa0", "\u3000", " " * 40, "\n" * 17, "", ", ", '": ']
    for _ in range(2000):
        parts = [part for _ in range(8) for part in (rng.choice(words), rng.choice(gaps))]
        body = "".join(parts)
        start = rng.randrange(len(body))
        phrase = Phrase(body[start : start + rng.randrange(1, 70)].upper())
        for _ in range(rng.randrange(4)):
            body = json.dumps({"text": body}, ensure_ascii=rng.random() < 0.5)
            body = body.replace("\\\\", "\\u005C") if rng.random() < 0.2 else body
        assert phrase.may_be_in(body.encode()) or not is_found_by_reading(phrase, body.encode()), (phrase.text, body)
        matches += phrase.is_in(body.encode())
    assert matches > 1000
    assert not Phrase("a b c").may_be_in(rb"a b\nd b c")
