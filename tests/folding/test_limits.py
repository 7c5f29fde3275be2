import gc
import json
import tracemalloc

import pytest

from asgi_recorder._apis import dialect_named, facts
from tests.dialects.streams import DONE, LIMIT, call, chunk, feed, fold, frame, sse, sse_folder, text
from tests.dialects.test_messages import START, delta, start
from tests.dialects.test_responses import CREATED, event, message, said

USAGE = {"input_tokens": 3, "output_tokens": 2}
ENDINGS = {
    "chat": sse(chunk(finish="stop"), {"choices": [], "usage": USAGE}, DONE),
    "messages": sse(
        {"type": "message_delta", "delta": {"stop_reason": "stop"}, "usage": USAGE}, {"type": "message_stop"}
    ),
    "responses": sse(event("incomplete", response={"incomplete_details": {"reason": "stop"}, "usage": USAGE})),
}
BEGINNINGS = {"chat": text("a"), "messages": START, "responses": CREATED}
ENDLESS = {
    "text": ("chat", lambda n: text("😀" * 30)),
    "choices": ("chat", lambda n: chunk({"content": "a"}, index=n)),
    "tool calls": ("chat", lambda n: call(n, f"id{n}", "f", "{}")),
    "tool indexes": ("chat", lambda n: call(n + 1000, "id", None, "a" * 20)),
    "keys": ("chat", lambda n: {**chunk(), f"key{n}": n + 1000}),
    "nested keys": ("chat", lambda n: {**chunk(), "x": {f"key{n}": {"a": f"value{n}"}}}),
    "delta keys": ("chat", lambda n: chunk({f"key{n}": "é"})),
    "parts": ("chat", lambda n: text([{"type": f"kind{n}", "text": "a", "index": n}])),
    "annotations": ("chat", lambda n: chunk({"annotations": [{"url": "u" * 60 + str(n)}]})),
    "logprobs": ("chat", lambda n: text("a", logprobs={"content": [{"token": "a" * 60}]})),
    "unknown events": ("chat", lambda n: {"step": "a" * 60}),
    "blocks": ("messages", lambda n: start(n, type="text", text="a")),
    "citations": ("messages", lambda n: delta(0, "citations", citation={"text": "a" * 60})),
    "items": ("responses", lambda n: said("a", item_id=f"i{n}", output_index=n)),
    "item parts": ("responses", lambda n: said("a", content_index=n)),
}


def content(folder):
    return folder.reply()["choices"][0]["message"]["content"]


def traced_memory():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


@pytest.mark.parametrize(("api", "make"), ENDLESS.values(), ids=ENDLESS)
def test_an_endless_stream_stops_growing_and_its_ending_still_counts(api, make):
    limit = 100_000
    batches = [sse(*map(make, range(n, n + 250))) for n in range(0, 2500, 250)]
    tracemalloc.start()
    try:
        folder = sse_folder(api, limit)
        folder.feed(frame(BEGINNINGS[api]))
        sizes = []
        for batch in batches:
            folder.feed(batch)
            sizes.append(folder.size)
        folder.feed(ENDINGS[api])
        assert (folder.truncated, folder.signals.closed) == (True, True)
        assert facts(dialect_named(api), folder.reply())[1::2] == (USAGE, "stop")
        size, with_folder = folder.size, traced_memory()
        del folder
        held = with_folder - traced_memory()
    finally:
        tracemalloc.stop()
    assert sizes[-1] <= limit + 20_000
    assert sizes[-1] - sizes[-2] <= 250 * 20
    assert held <= 1.2 * size + 2000


@pytest.mark.parametrize("indent", [None, 0], ids=["one line", "many lines"])
def test_a_large_event_that_came_in_small_pieces_is_not_held(indent):
    data = b"data: %b\n\n" % json.dumps({**text("a"), "extra": ["b" * 50] * 4000}, indent=indent).encode()
    folder = sse_folder("chat", LIMIT)
    tracemalloc.start()
    try:
        for at in range(0, len(data), 500):
            folder.feed(data[at : at + 500])
        assert content(folder) == "a"
        assert traced_memory() < 1.2 * folder.size
    finally:
        tracemalloc.stop()


def test_endless_usage_keys_leave_the_counts():
    folder = feed("chat", [sse(*({**chunk(), "usage": {**USAGE, f"key{n}": n}} for n in range(3000)))])
    assert folder.size < 20_000
    assert facts(dialect_named("chat"), folder.reply()).usage == USAGE


def test_a_hundred_thousand_tokens_fold_whole_and_compactly():
    folder = feed("chat", [frame(text(" tök😀")) * 1000] * 100)
    assert content(folder) == " tök😀" * 100_000
    assert not folder.truncated
    assert folder.size < 1.02 * len(content(folder).encode())


def test_logprobs_go_before_text():
    token = text("word ", logprobs={"content": [{"token": "word ", "logprob": -0.1}]})
    folder = fold("chat", frame(token) * 300, limit=3000)
    assert content(folder) == "word " * 300
    assert folder.truncated
    assert folder.reply()["choices"][0]["logprobs"] == {"content": []}


def test_extras_leave_room_for_text():
    events = [{**chunk(), f"key{n}": "x" * 50} for n in range(50)]
    assert content(fold("chat", sse(text("a"), *events, text("b" * 400)), limit=2000)) == "a" + "b" * 400


@pytest.mark.parametrize("limit", range(500, 504))
def test_text_is_cut_between_characters_and_has_no_gap(limit):
    kept = content(fold("chat", sse(*[text("😀😀")] * 100, text("a")), limit))
    assert len(kept) > 50
    assert kept == "😀" * len(kept)


def test_a_lowered_limit_stops_growth_and_keeps_what_was_folded():
    folder = sse_folder("responses", LIMIT)
    folder.feed(sse(CREATED, said("a" * 5000)))
    folder.set_limit(0)
    whole = message("a" * 5000 + "b")
    done = event("output_item.done", output_index=0, item=whole)
    folder.feed(sse(said("b"), done, event("completed", response={"output": [whole], "usage": USAGE})))
    assert folder.reply()["output"] == [message("a" * 5000)]
    assert (folder.truncated, folder.reply()["usage"]) == (True, USAGE)


def test_a_whole_reply_over_the_limit_keeps_its_beginning():
    folder = fold("responses", frame(event("completed", response={"output": [message("a" * 5000)]})), limit=1000)
    assert 500 < len(folder.reply()["output"][0]["content"][0]["text"]) < 1000
    assert folder.truncated


def test_an_event_too_large_to_hold_still_gives_usage_and_closes():
    last = frame(event("completed", response={"output": [message("a " * 200_000)], "usage": USAGE}), named=True)
    folder = sse_folder("responses", LIMIT)
    folder.feed(sse(CREATED, said("a")))
    folder.set_limit(10_000)
    for position in range(0, len(last), 4096):
        folder.feed(last[position : position + 4096])
        assert folder.size < 80_000
    assert (folder.signals.closed, folder.truncated) == (True, True)
    assert (folder.reply()["usage"], folder.reply()["output"]) == (USAGE, [message("a")])


@pytest.mark.parametrize("piece", [b"x" * 2**20, b"data: [" + b"x " * 2**19 + b",\n"], ids=["line", "frame"])
def test_an_endless_event_is_dropped_and_the_stream_goes_on(piece):
    folder = sse_folder("chat", LIMIT)
    for _ in range(20):
        folder.feed(piece)
        assert folder.size < 17 * 2**20
    folder.feed(b"\n\n" + frame(text("a")))
    assert (content(folder), folder.truncated) == ("a", True)
    assert folder.size < 10_000


def test_a_huge_error_is_shortened():
    folder = feed("chat", [frame({"error": {"message": "no " * 100_000, "code": "x"}})])
    assert len(folder.signals.error) < 2000
    assert json.loads(folder.signals.error)["error"]["code"] == "x"


BASE64 = "QUJD" * 750_000
CUT = BASE64[:100] + "...[truncated 2999900 chars]"


def test_streamed_audio_does_not_use_up_the_limit():
    pieces = [BASE64[:40], BASE64[40:600], BASE64[600:]]
    folder = feed("chat", [frame(chunk({"audio": {"data": piece, "transcript": "a"}})) for piece in pieces], 5000)
    assert folder.reply()["choices"][0]["message"]["audio"] == {"data": CUT, "transcript": "aaa"}
    assert not folder.truncated


def test_images_do_not_use_up_the_limit():
    uri = "data:image/png;base64,"
    data = frame(chunk({"content": f"![]({uri}{BASE64})", "images": [{"image_url": {"url": uri + BASE64}}]}))
    folder = feed("chat", [data[start : start + 65536] for start in range(0, len(data), 65536)], 5000)
    assert folder.reply()["choices"][0]["message"]["images"] == [{"image_url": {"url": uri + CUT}}]
    assert (content(folder), folder.truncated) == (f"![]({uri}{CUT})", False)


def test_generated_images_do_not_use_up_the_limit():
    folder = sse_folder("responses", 5000)
    folder.feed(frame(event("image_generation_call.partial_image", output_index=0, partial_image_b64=BASE64)))
    assert folder.reply()["output"] == [{"type": "image_generation_call", "partial_image_b64": CUT}]
    folder.feed(
        frame(event("output_item.done", output_index=0, item={"type": "image_generation_call", "result": BASE64}))
    )
    assert folder.reply()["output"] == [{"type": "image_generation_call", "result": CUT}]
    assert not folder.truncated


def test_signatures_and_encrypted_reasoning_are_not_media():
    secret = BASE64[:4000]
    events = [START, start(0, type="redacted_thinking", data=secret), delta(1, "signature", signature=secret)]
    assert fold("messages", sse(*events)).reply()["content"] == [
        {"type": "redacted_thinking", "data": secret},
        {"type": "thinking", "signature": secret},
    ]


def test_a_gap_drops_the_unfinished_event_without_copying_it():
    folder = sse_folder("chat", LIMIT)
    folder.feed(frame(text("a")) + b"x" * LIMIT)
    tracemalloc.start()
    try:
        folder.feed_after_gap(b"xx\n\n" + DONE)
        assert tracemalloc.get_traced_memory()[1] < LIMIT // 10
    finally:
        tracemalloc.stop()
    assert (content(folder), folder.signals.closed) == ("a", True)
