import json
import random

import pytest

from asgi_recorder._common.sse import Decoder, Event, encode, escape, looks_like_stream


def decode(pieces, **options):
    decoder = Decoder(**options)
    return [event for piece in pieces for event in decoder.feed(piece)], decoder


def every_cut(data):
    yield [data[i : i + 1] for i in range(len(data))]
    for i in range(len(data) + 1):
        yield [data[:i], b"", data[i:]]


def plain(data):
    return Event("", data, None)


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"data: a\n\n", [plain(b"a")]),
        (b"data:a\r\n\r\ndata: b\r\rdata: c\n\r", [plain(b"a"), plain(b"b"), plain(b"c")]),
        (b"data: a\r\ndata\r\ndata:  b \r\n\r\n", [plain(b"a\n\n b ")]),
        (b"data\n\n", [plain(b"")]),
        (b": ping\n\n\n:\ndata: a\n: in between\n\n", [plain(b"a")]),
        (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", [plain(b"a")]),
        (b"event: e\ndata: a\n\ndata: b\n\n", [Event("e", b"a", None), plain(b"b")]),
        (b"event: e\n\ndata: a\n\n", [plain(b"a")]),
        (b"id: 1\n\n\ndata: a\n\nid: 2\0\ndata: b\n\n", [Event("", b"a", "1"), Event("", b"b", "1")]),
        (b"id: 1\n\nid\ndata: a\n\n", [plain(b"a")]),
        (b"Data: a\ndata : b\nother: c\n\n", []),
        ("data: 你😀\u2028\u2029\x85\x0b\x0c\x1c\n\n".encode(), [plain("你😀\u2028\u2029\x85\x0b\x0c\x1c".encode())]),
        (b"data: unfinished\n", []),
    ],
)
def test_events_follow_the_standard_however_the_bytes_are_cut(stream, events):
    for pieces in every_cut(stream):
        assert decode(pieces)[0] == events


def test_the_id_of_a_cut_off_event_is_not_resumed_from():
    assert decode([b"id: 1\ndata: a\n\nid: 2\ndata: b"])[1].last_id == "1"


@pytest.mark.parametrize("large", [b"data: " + b"x" * 50 + b"\ndata: y\n", b"data: 12345678\n" * 9])
def test_an_event_over_the_cap_is_skipped_whole(large):
    for pieces in every_cut(b"data: a\n\n" + large + b"\ndata: b\n\n"):
        assert decode(pieces, max_event_bytes=20)[0] == [plain(b"a"), None, plain(b"b")]


def test_an_endless_line_is_not_held():
    decoder = Decoder(max_event_bytes=1000)
    for _ in range(100):
        assert not any(decoder.feed(b"x" * 300))
        assert decoder.size <= 1000


def test_random_bytes_decode_alike_however_they_are_cut():
    rng = random.Random(0)
    parts = [b"data", b"event", b"id", b":", b" ", b"\n", b"\n", b"\r", b"x", b"\xef\xbb\xbf", b"\xff", b"\ndata:"]
    for _ in range(500):
        stream = b"".join(rng.choices(parts, k=40))
        assert decode(stream[i : i + 1] for i in range(len(stream)))[0] == decode([stream])[0]


def test_an_encoded_event_has_no_line_end_that_any_client_would_split_at():
    value = "é\x85\u2028\u2029"
    data = json.dumps(value, ensure_ascii=False).encode()
    encoded = encode("new_request", data, "7")
    assert encoded.decode().splitlines() == ["event: new_request", "id: 7", 'data: "é\\u0085\\u2028\\u2029"', ""]
    assert decode([encoded])[0] == [Event("new_request", escape(data), "7")]
    assert json.loads(escape(data)) == value
    assert encode("connected", b"{}") == b"event: connected\ndata: {}\n\n"


@pytest.mark.parametrize(
    ("heads", "verdict"),
    [
        ([b"data: {", b"\xef\xbb\xbf\r\nevent:", b": ping", b"id: 1", b"retry: 5"], True),
        ([b'{"text": "data: "}', b"database", b"Hello", b"\xef\xbb\xbf["], False),
        ([b"", b"\xef", b"\xef\xbb\xbf", b"\n", b"dat", b"\r\nevent"], None),
    ],
)
def test_a_stream_is_told_by_its_beginning(heads, verdict):
    assert [looks_like_stream(head) for head in heads] == [verdict] * len(heads)
