"""A reply of Cohere's as the events of its version."""

from collections.abc import Iterator

from asgi_recorder._apis.folding.deltas import as_object, objects
from asgi_recorder._apis.folding.unfold import Events, Folded, Json, only, pieces, without


def unfold_v2(folded: Folded) -> Events:
    reply, message = folded.reply, folded.reply["message"]
    blank = {"role": "assistant", "content": [], "tool_plan": "", "tool_calls": [], "citations": []}
    events = [only(reply, "id") | {"type": "message-start", "delta": {"message": blank}}, *_parts(message)]
    # A fold forgets which text each had, so they go with the first deltas.
    deltas = [event for event in events if event["type"] == "content-delta"]
    logprobs = objects(reply.get("logprobs"))
    for event, one in zip(deltas, logprobs, strict=False):
        event["logprobs"] = one
    more = [_event("content-delta", 0, content={}) | {"logprobs": one} for one in logprobs[len(deltas) :]]
    if not (folded.is_whole or reply.get("finish_reason")):
        return Events(events + more)
    end = {"type": "message-end", "delta": without(reply, "id", "message", "logprobs")}
    return Events(events + more, [end], has_done_marker=True)


def unfold_v1(folded: Folded) -> Events:
    reply = folded.reply
    events = [{"event_type": "stream-start"} | only(reply, "generation_id")]
    events += ({"event_type": "text-generation", "text": piece} for piece in pieces(reply.get("text")))
    for key, kind in (("citations", "citation-generation"), ("tool_calls", "tool-calls-generation")):
        events += [{"event_type": kind, key: reply[key]}] if reply.get(key) else []
    end = {"is_finished": True, "event_type": "stream-end", "response": reply} | only(reply, "finish_reason")
    return Events([{"is_finished": False} | event for event in events], [end] if reply.get("finish_reason") else [])


def _parts(message: Json) -> Iterator[Json]:
    for index, block in enumerate(objects(message.get("content"))):
        texts = only(block, "text", "thinking")
        yield _event("content-start", index, content=block | dict.fromkeys(texts, ""))
        for key, text in texts.items():
            yield from (_event("content-delta", index, content={key: piece}) for piece in pieces(text))
        yield {"type": "content-end", "index": index}
    for piece in pieces(message.get("tool_plan")):
        yield {"type": "tool-plan-delta", "delta": {"message": {"tool_plan": piece}}}
    for index, call in enumerate(objects(message.get("tool_calls"))):
        function = as_object(call.get("function"))
        yield _event("tool-call-start", index, tool_calls=call | {"function": function | {"arguments": ""}})
        for piece in pieces(function.get("arguments")):
            yield _event("tool-call-delta", index, tool_calls={"function": {"arguments": piece}})
        yield {"type": "tool-call-end", "index": index}
    for index, citation in enumerate(objects(message.get("citations"))):
        yield _event("citation-start", index, citations=citation)
        yield {"type": "citation-end", "index": index}


def _event(kind: str, index: int, **message: Json) -> Json:
    return {"type": kind, "index": index, "delta": {"message": message}}
