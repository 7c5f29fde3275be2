import json
import random
from itertools import pairwise

import pytest

from asgi_recorder._record import search
from asgi_recorder._record.pieces import Piece, SharedBody
from asgi_recorder._record.search import CachingPhrase, Phrase

WORDS = [
    "Straße",
    "naïve",
    "😀",
    "日本語",
    '"quoted"',
    "back\\slash",
    "\n",
    "  ",
    "a,b",
    "x" * 700,
    *map(str, range(30)),
]


def in_pieces(data, cuts):
    edges = sorted({0, len(data), *cuts})
    return SharedBody([Piece(data[start:stop]) for start, stop in pairwise(edges)], len(data))


@pytest.mark.parametrize("seed", range(12))
def test_a_body_in_pieces_is_searched_as_the_whole_is(seed):
    rng = random.Random(seed)
    words = rng.choices(WORDS, k=400)
    text = " ".join(words)
    value = json.dumps({"arguments": text}, ensure_ascii=seed % 2) if seed % 3 == 0 else text
    data = json.dumps({"content": value}, ensure_ascii=seed % 2).encode()
    bodies = [in_pieces(data, rng.sample(range(len(data)), count)) for count in (0, 1, 3, 10, 40, 1000)]
    for _ in range(15):
        start = rng.randrange(len(words) - 8)
        present = " ".join(words[start : start + rng.randint(1, 8)]).upper()
        for wanted in (present, " ".join(rng.choices(WORDS, k=4))):
            phrase, expected = CachingPhrase(wanted), Phrase(wanted).is_in(data)
            assert expected or wanted is not present
            assert [phrase.is_in_shared(body) for body in bodies] == [expected] * len(bodies)


def test_a_phrase_is_found_wherever_a_piece_ends_in_it():
    before, sought = b"word " * 300, json.dumps("Grüße\n😀 aus Köln").encode()
    data, phrase = before + sought + before, CachingPhrase("GRÜSSE 😀 aus")
    for cut in range(len(before) - 300, len(before) + 300):
        assert phrase.is_in_shared(in_pieces(data, [cut]))


def test_a_search_holds_a_bounded_amount_of_its_own():
    phrase, shared = CachingPhrase("absent"), Piece(b"x" * 500_000)
    for number in range(40):
        assert not phrase.is_in_shared(SharedBody([shared, Piece(b"%d" % number)], 500_000))
        assert sum(map(len, phrase._seams)) < search._MAX_CACHED_SEAM_BYTES + 600_000
