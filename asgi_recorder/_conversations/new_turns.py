"""The turns that an exchange adds to its conversation. Only the bytes that are new are read."""

from asgi_recorder._apis.turns import Part, Text, ToolCall, Turn
from asgi_recorder._conversations.layout import Group
from asgi_recorder._conversations.request import Request
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.steps import Step
from asgi_recorder._record.record import Record, Stored
from asgi_recorder._record.turns import name_results, response_turns, turns_of


def new_turns(step: Step, stored: Stored, previous: Stored | None, scanner: Scanner) -> list[Turn]:
    """Those of its request that the conversation has not had, then its reply's and its error's."""
    if previous is None:
        return _response_turns(stored) if step.tried_id else turns_of(stored.to_record())
    if step.is_retry and step.digest.is_fetch:
        return []
    answered = _response_turns(previous)
    asked = [] if step.is_retry else _request_turns(step, stored, previous, answered, scanner)
    # The reply to a compaction repeats the user's turns.
    turns = asked + [turn for turn in _response_turns(stored) if turn.role != "user"]
    name_results(answered + turns)
    return turns


def _request_turns(step: Step, stored: Stored, previous: Stored, answered: list[Turn], scanner: Scanner) -> list[Turn]:
    assert step.previous
    prompt = step.digest.prompt
    old, new = Request(previous, step.previous.prompt, scanner), Request(stored, prompt, scanner)
    if step.depth is None or not prompt.recent:
        return new.turns_between(Group(), prompt.last)

    turns = _summary_turns(old, new, step.depth) if _is_compacted(step) and not new.is_shortened else []
    groups = new.groups if _is_reply_far_back(step) else prompt.recent
    before_reply, reply = [Group(), Group(), *groups[-step.depth - 2 :]][-step.depth - 2 :][:2]
    if all(own.said.gist != reply.gist for own in step.previous.replies):
        turns += _additions(new.turns_between(before_reply, reply), answered)
    asked = new.turns_between(reply, prompt.last)
    if prompt.last.failures > reply.failures:  # their names must not need the previous record's bodies
        name_results(new.turns_between(before_reply, reply) + asked)
    return turns + asked


def _is_reply_far_back(step: Step) -> bool:
    """Whether the recent groups lack the previous reply, or the group before it."""
    assert step.depth is not None
    prompt = step.digest.prompt
    return len(prompt.recent) < min(step.depth + 2, prompt.group_count)


def _is_compacted(step: Step) -> bool:
    """Whether fewer groups stand before the previous reply than that was given."""
    assert step.previous and step.depth is not None
    given = step.previous.prompt
    return step.digest.prompt.group_count - step.depth - 1 < given.group_count - int(given.last.is_said)


def _summary_turns(old: Request, new: Request, depth: int) -> list[Turn]:
    """What stands in place of a compacted history is new, though it comes before the previous reply."""
    known = {group.gist for group in old.groups}
    places = [at for at, group in enumerate(new.groups[: -depth - 1]) if group.gist not in known]
    return [turn for at in places for turn in new.turns(at) if turn.role == "user"]


def _additions(sent_back: list[Turn], answered: list[Turn]) -> list[Turn]:
    """What a client put into a reply that it sent back: text after the reply's, such as an observation, and calls."""
    parts = [part for turn in answered for part in turn.parts]
    text = "".join(part.text for part in parts if isinstance(part, Text)).strip()
    names = {part.name for part in parts if isinstance(part, ToolCall)}
    added: list[Part] = []
    for part in sent_back[-1].parts if sent_back else ():
        if isinstance(part, ToolCall) and part.name not in names:
            added.append(part)
        elif isinstance(part, Text) and text and (rest := part.text.partition(text)[2].strip()):
            added.append(Text(rest))
    return [Turn("assistant", added, place=sent_back[-1].place)] if added else []


def _response_turns(stored: Stored) -> list[Turn]:
    response, error = (body.decode(errors="replace") if body else None for body in (stored.response, stored.error))
    return response_turns(Record(id=stored.id, api=stored.fields().get("api", ""), response=response, error=error), {})
