"""Random replies of each API, each with a stream that splits it into deltas; and ways to spoil a stream."""

import json

from tests.dialects.streams import DONE, chunk, sse

PIECES = ["a", " the", "é", "你", "😀", "\n", '"', "\\", "\u2028", "{", "}", '","', "data: ", "content", "\r\n\r\n"]


def words(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(1, 30)))


def split(rng, text):
    while text:
        size = rng.randint(1, 6)
        yield text[:size]
        text = text[size:]


def arguments(rng):
    return {"a": {"a": words(rng)}, "b": [{}, {"n": rng.randint(0, 99)}]}


def interleave(rng, lists):
    """Merges lists in bursts, keeping the order of each."""
    lists = [list(items) for items in lists if items]
    while lists:
        items = rng.choice(lists)
        size = rng.randint(1, 8)
        yield from items[:size]
        del items[:size]
        lists = [items for items in lists if items]


def padded(rng, events):
    if rng.random() < 0.5:
        return events
    return [{**event, "obfuscation": "x" * rng.randint(0, 5)} for event in events]


def chat(rng):
    choices, streams = [], []
    for index in range(rng.randint(1, 3)):
        message, deltas = {"role": "assistant", "content": None}, [{"role": "assistant"}]
        for key in rng.sample(["reasoning_content", "content", "refusal"], rng.randint(1, 2)):
            message[key] = words(rng)
            deltas += [{key: piece} for piece in split(rng, message[key])]
        fragments = []
        for number in range(rng.randint(0, 3)):
            text = json.dumps(arguments(rng), ensure_ascii=False)
            head = {"id": f"call{index}{number}", "type": "function"}
            message.setdefault("tool_calls", []).append({**head, "function": {"name": "f", "arguments": text}})
            deltas.append({"tool_calls": [{"index": number, **head, "function": {"name": "f", "arguments": ""}}]})
            fragments.append([{"index": number, "function": {"arguments": piece}} for piece in split(rng, text)])
        deltas += [{"tool_calls": [fragment]} for fragment in interleave(rng, fragments)]
        streams.append([*(chunk(delta, index) for delta in deltas), chunk({}, index, "stop")])
        choices.append({"index": index, "message": message, "logprobs": None, "finish_reason": "stop"})
    usage = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
    last = {**chunk(), "choices": [], "usage": usage}
    events = [*(stream.pop(0) for stream in streams), *interleave(rng, streams), last]
    return {**last, "object": "chat.completion", "choices": choices}, padded(rng, events)


def completions(rng):
    head = {"id": "c1", "object": "text_completion", "created": 1, "model": "m"}
    choices = [
        {"index": index, "text": words(rng), "logprobs": None, "finish_reason": "length"}
        for index in range(rng.randint(1, 3))
    ]
    streams = [
        [*({**whole, "text": text, "finish_reason": None} for text in split(rng, whole["text"])), {**whole, "text": ""}]
        for whole in choices
    ]
    return {**head, "choices": choices}, padded(rng, [{**head, "choices": [one]} for one in interleave(rng, streams)])


def messages(rng):
    head = {"id": "m1", "type": "message", "role": "assistant", "model": "m", "stop_sequence": None}
    usage = {"input_tokens": 5, "output_tokens": 1}
    content = []
    events = [{"type": "message_start", "message": {**head, "content": [], "stop_reason": None, "usage": usage}}]
    for index in range(rng.randint(1, 4)):
        kind, text = rng.choice(["text", "thinking", "tool_use"]), words(rng)
        if kind == "tool_use":
            block = {"type": kind, "id": f"t{index}", "name": "f", "input": arguments(rng)}
            start, pieces = {**block, "input": {}}, split(rng, json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        else:
            block, start = {"type": kind, kind: text}, {"type": kind, kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in split(rng, text)]
        if kind == "thinking":
            block["signature"], start["signature"] = "signed", ""
            deltas.append({"type": "signature_delta", "signature": "signed"})
        content.append(block)
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 9}})
    events.append({"type": "message_stop"})
    return {**head, "content": content, "stop_reason": "end_turn", "usage": {**usage, "output_tokens": 9}}, events


def responses(rng):
    """The stream either ends in the whole reply, or is cut off after its last delta."""
    head = {"id": "r1", "object": "response", "model": "m", "status": "in_progress"}
    output, events = [], [("created", {"response": {**head, "output": []}})]
    for index in range(rng.randint(1, 4)):
        kind, text = rng.choice(["message", "reasoning", "function_call"]), words(rng)
        item, place = {"id": f"i{index}", "type": kind}, {"item_id": f"i{index}", "output_index": index}
        if kind == "function_call":
            key, whole, name = "arguments", text, "function_call_arguments"
        elif kind == "message":
            key, whole, name = "content", [{"type": "output_text", "text": text}], "output_text"
        else:
            key, whole, name = "summary", [{"type": "summary_text", "text": text}], "reasoning_summary_text"
        events.append(("output_item.added", {"output_index": index, "item": {**item, key: whole[:0]}}))
        events += [(f"{name}.delta", {**place, "delta": piece}) for piece in split(rng, text)]
        output.append({**item, key: whole})
        if rng.random() < 0.5:
            events.append(("output_item.done", {"output_index": index, "item": output[-1]}))
    reply = {**head, "output": output}
    if rng.random() < 0.5:
        reply |= {"status": "completed", "usage": {"input_tokens": 1, "output_tokens": 2}}
        events.append(("completed", {"response": reply}))
    numbered = [{"type": f"response.{name}", "sequence_number": n, **rest} for n, (name, rest) in enumerate(events)]
    return reply, padded(rng, numbered)


MAKERS = {"chat": chat, "completions": completions, "messages": messages, "responses": responses}


def framed(rng, api, events):
    named = api in ("messages", "responses")
    data = sse(*events, named=named and rng.random() < 0.8, ascii=rng.random() < 0.5) + (b"" if named else DONE)
    return data.replace(b"\n", rng.choice([b"\n", b"\n", b"\r\n", b"\r"]))


WRONG = [None, True, 0, -1, 1.5, 10**30, "", "x", "0", "\ud83d", "{", [], [None], [1], ["x"], [[]], [{}], {}, {"a": {}}]


def with_wrong_value(rng, value):
    """A copy with one value, at any depth, replaced or removed."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(WRONG)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = with_wrong_value(rng, copy[key])
    return copy


def with_wrong_bytes(rng, data):
    junk = [b"\n", b"\r", b"\n\n", b'"', b"\\", b"{", b"]", b"\xff", b"\0", b"data: ", b"event: error\n", b'","', b""]
    for _ in range(rng.randint(1, 6)):
        start = rng.randint(0, len(data))
        data = data[:start] + rng.choice(junk) + data[start + rng.choice([0, 0, 1, 2, 40]) :]
    return data
