"""A multipart form and a binary body are kept as JSON, with their files cut."""

import base64
import email.parser
import email.policy
import json
import random
import tracemalloc
import zlib

import pytest

from asgi_recorder._wire.binary import as_json
from asgi_recorder._wire.binary_again import form_of
from asgi_recorder._wire.keeper import NO_KEEPER
from tests.dialects.provider import MP3
from tests.support.asgi import call, host, recorded

PATH, TYPE = "/v1/audio/transcriptions", "multipart/form-data; boundary=Edge"
END = b"--Edge--\r\n"


def head(name, filename=None, kind=None):
    lines = [f'Content-Disposition: form-data; name="{name}"' + (f'; filename="{filename}"' if filename else "")]
    return "\r\n".join(["--Edge", *lines, *[f"Content-Type: {kind}"] * bool(kind), "", ""]).encode()


def part(name, value, *more):
    return head(name, *more) + (value.encode() if isinstance(value, str) else value) + b"\r\n"


def read(chunks):
    reader = as_json(TYPE.encode(), b"--", "file", NO_KEEPER)
    return json.loads(b"".join(map(reader.feed, chunks)) + reader.close() + reader.ending())


async def record_of_form(body, **options):
    recorder, app = recorded(host(b'{"text":"Hi"}'), **options)
    await call(app, target=PATH, body=body, headers={"content-type": TYPE})
    (record,) = await recorder.records()
    return record


@pytest.mark.parametrize("seed", range(40))
def test_a_form_has_the_parts_that_the_standard_library_finds_however_it_is_cut(seed):
    rng = random.Random(seed)
    texts = ["é你", "\r\n", "--Edg", "\r\n--", '"', "\\", "a" * 300, "--Edge"[1:]]
    parts = [
        part(f"f{number}", rng.randbytes(rng.randrange(400)) + b"\r\n--Edg", "ü;.wav", "audio/wav")
        if rng.random() < 0.4
        else part(f"f{number}", "." + ".".join(rng.choices(texts, k=rng.randrange(6))))
        for number in range(rng.randint(1, 6))
    ]
    body, size = b"".join(parts) + END, rng.choice([1, 2, 7, 100])
    found = read([body[at : at + size] for at in range(0, len(body), size)])
    assert found == read([body])
    message = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(
        f"Content-Type: {TYPE}\r\n\r\n".encode() + body
    )
    for value, one in zip(found.values(), message.iter_parts(), strict=True):
        content = one.get_payload(decode=True)
        if one.get_filename():
            assert (value["filename"], value["bytes"], int(value["crc32"], 16)) == (
                "ü;.wav",
                len(content),
                zlib.crc32(content),
            )
            assert value["data"].startswith(f"data:audio/wav;base64,{base64.b64encode(content).decode()[:100]}")
        else:
            assert value == content.decode()


def test_names_that_repeat_are_all_kept_and_written_again():
    names = ["a[]", "a[]", "b", "b", "a[]", "c"]
    body = (
        b"".join(part(name, str(number)) for number, name in enumerate(names))
        + part("f", b"\0\1", "f", "audio/wav")
        + END
    )
    found = read([body])
    assert list(found.items())[:-1] == [("a", ["0", "1"]), ("b", "2"), ("b#2", "3"), ("a#2", ["4"]), ("c", "5")]
    assert form_of(found, b"Edge") == body


def test_a_form_that_ends_anywhere_is_json():
    body = part("a[]", "é" * 200) + part("file", MP3[:200], "a.mp3") + part("model", "m") + END
    assert all(isinstance(read([body[:end]]), dict) for end in range(len(body)))


async def test_a_model_is_found_after_an_upload_that_is_far_over_the_limit_in_bounded_memory():
    def chunks():
        yield head("file", "long.mp3", "audio/mpeg")
        yield from (MP3 * 10 for _ in range(500))
        yield b"\r\n" + part("model", "whisper-1") + END

    await record_of_form(part("file", MP3, "a.mp3") + part("model", "m") + END)
    tracemalloc.start()
    try:
        record = await record_of_form(chunks(), max_body_bytes=4096)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    file = json.loads(record.request)["file"]
    assert (record.model, record.truncated, file["bytes"]) == ("whisper-1", False, len(MP3) * 5000)
    assert file["data"].endswith(f"...[truncated {len(MP3) * 5000 // 3 * 4 - 100} chars]")
    assert peak < 2 * 2**20


async def test_when_memory_is_short_the_end_of_an_upload_is_read_and_is_not_kept_as_text():
    body = part("file", MP3 * 10_000, "long.mp3") + part("model", "whisper-1") + END
    record = await record_of_form(body, max_bytes=2**18)
    assert (record.model, record.truncated) == ("whisper-1", True)
    assert json.loads(record.request)["file"].keys() == {"filename", "data"} and record.request.isascii()


async def test_a_long_field_is_shortened_and_the_fields_after_it_are_kept():
    body = part("prompt", "word " * 200_000) + part("file", MP3, "a.mp3") + part("model", "whisper-1") + END
    record = await record_of_form(body, max_body_bytes=4096)
    assert (record.model, record.truncated) == ("whisper-1", True) and len(record.request) <= 4096


async def test_a_file_with_no_name_is_not_text_and_a_credential_is_removed():
    body = part("model", "m") + part("api_key", "a-secret-of-the-users") + part("file", MP3) + END
    found = json.loads((await record_of_form(body)).request)
    assert found["file"]["data"].startswith("data:application/octet-stream;base64,SUQz")
    assert found["api_key"] == "[credential removed]"


@pytest.mark.parametrize(
    "rest",
    [part("a", "") * 100_000 + END, b"--Edge\r\n" + b"x: y\r\n" * 100_000, b"--Edge\r\nContent-Dis"],
    ids=["many parts", "a long head", "no end"],
)
async def test_a_form_is_read_up_to_a_limit_and_is_then_truncated(rest):
    record = await record_of_form(part("model", "m") + part("file", MP3, "a.mp3") + rest)
    assert (record.model, record.truncated) == ("m", True) and len(json.loads(record.request)) <= 128


@pytest.mark.parametrize("content_type", ["audio/pcm", "application/octet-stream", ""])
async def test_audio_in_a_reply_is_cut_as_inline_media_is(content_type):
    recorder, app = recorded(host(b"\0" * 3000, content_type=content_type), keep_media=True)
    await call(app, target="/v1/audio/speech", body=b'{"model":"tts-1","input":"Hi"}')
    (record,) = await recorder.records()
    kind = content_type or "application/octet-stream"
    assert json.loads(record.response) == {"audio": f"data:{kind};base64,{'A' * 100}...[truncated 3900 chars]"}
