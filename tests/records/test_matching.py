import random
from itertools import pairwise
from typing import NamedTuple

import pytest
from asgi_recorder._record.matching import Parts, find_shared, samples_of


class Earlier(NamedTuple):
    number: int
    data: bytes


def matched(data, *bases, cuts=()):
    """The number of matches and of their bytes, after checking that they are true and do not overlap."""
    index = {}
    for number, base in enumerate(bases):
        index |= {checksum: (Earlier(number, base), offset) for checksum, offset in samples_of(base).items()}

    def parts_of(base):
        edges = sorted({0, len(base.data), *(cut for cut in cuts if cut < len(base.data))})
        return Parts([base.data[start:stop] for start, stop in pairwise(edges)])

    ranges = []
    for parts, matches in find_shared(data, samples_of(data), index.get, parts_of):
        for start, stop, shift in matches:
            assert parts.slice(start, stop) == data[start + shift : stop + shift]
            ranges.append((start + shift, stop + shift))
    assert all(one[1] <= other[0] for one, other in pairwise(sorted(ranges)))
    return len(ranges), sum(stop - start for start, stop in ranges)


def objects(rng, count):
    return [b'{"text":"%s"},' % rng.randbytes(rng.randint(100, 1500)).hex().encode() for _ in range(count)]


@pytest.mark.parametrize("seed", range(40))
def test_all_is_matched_but_a_few_small_edits_and_one_new_turn(seed):
    rng = random.Random(seed)
    base = b"".join(objects(rng, rng.randint(60, 300)))
    data, added = bytearray(base), 0
    for size in [3000] + [rng.randint(0, 40) for _ in range(rng.randint(0, 5))]:
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 40)] = rng.randbytes(size)
        added += size
    _, size = matched(bytes(data), base, cuts=rng.sample(range(len(base)), rng.randint(0, 50)))
    assert size >= len(data) - added - 1024


def test_a_body_takes_from_several_earlier_ones():
    rng = random.Random(0)
    first, second, third = (b"".join(objects(rng, 40)) for _ in range(3))
    assert matched(first + second, first + third, third[: len(first)].ljust(len(first)) + second)[1] == len(
        first + second
    )


@pytest.mark.parametrize("dropped", [1, 2, 5])
def test_a_history_whose_start_was_dropped_is_found(dropped):
    turns = objects(random.Random(dropped), 200)
    assert matched(b"".join(turns[dropped:]), b"".join(turns[:-1]))[1] == len(b"".join(turns[dropped:-1]))


def test_histories_of_the_same_filler_are_told_apart():
    def history(run, turns):
        return b"".join(b'{"text":"%s run %d turn %d"},' % (b"filler " * 300, run, turn) for turn in range(turns))

    assert matched(history(1, 101), history(1, 100), history(2, 100))[1] >= len(history(1, 100))


def test_a_body_that_differs_everywhere_gets_a_bounded_number_of_matches():
    base = b"".join(objects(random.Random(0), 600))
    data = bytearray(base)
    data[700::700] = bytes(len(data[700::700]))
    assert matched(bytes(data), base)[0] == 5
    assert matched(base[:500_000] + data[500_000:], base)[0] == 14


@pytest.mark.parametrize("data", [b"", b"{", b"{" * 100_000, b"a" * 100_000, b"ab" * 300])
def test_any_bytes_will_do(data):
    assert matched(data, data)[1] == (len(data) if len(data) > 512 else 0)
    assert matched(data, b"b" * 100_000) == (0, 0)
