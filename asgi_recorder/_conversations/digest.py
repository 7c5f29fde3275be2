"""All that links need of one record: hashes and counts, with no text. It depends on that record alone."""

from array import array
from typing import Any, NamedTuple

from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import Said, hashed, hashed_bytes, spoken
from asgi_recorder._conversations.layout import RECENT, Group, Layout, Scanner, items_between
from asgi_recorder._dialects import caches, content_reader, dialect_for_reply, dialect_named
from asgi_recorder._dialects.base import Dialect, Json
from asgi_recorder._dialects.content import as_list
from asgi_recorder._dialects.turns import Part, ToolResult
from asgi_recorder._records.record import Stored
from asgi_recorder._records.stats import counts_of

TRAIL = 64
"""How many replies back a request is linked, when the exchanges between are missing."""

_MAX_CHOICES = 8
_MAX_SETTING_BYTES = 4096


class Reply(NamedTuple):
    continuation: int
    """The `context` of a history that ends with this reply."""
    said: Said


class Parts(NamedTuple):
    """Hashes of what a request sends besides its history."""

    model: int = 0
    tools: int = 0
    system: int = 0
    settings: int = 0


class Digest(NamedTuple):
    started_at: float
    is_listed: bool = False
    """Whether it is a conversation even when nothing links to it."""
    is_fetch: bool = False
    run: int = 0
    sender: int = 0
    """The system prompt and whatever names the user."""
    reply_id: int = 0
    previous_reply_id: int = 0
    prompt: int = 0
    """All that it sends; 0 where that is not known."""
    parts: Parts = Parts()
    start: int = 0
    """Of its history in its request, as in `Layout`."""
    key: str = ""
    dialect: str = ""
    is_list: bool = True
    system_turns: int = 0
    groups: int = 0
    recent: tuple[Group, ...] = ()
    """The last groups of its history."""
    trail: bytes = b""
    """The `context` after each of the last things said, latest first."""
    mark: int = 0
    is_marked_to_the_end: bool = False
    replies: tuple[Reply, ...] = ()
    """One for each choice that said anything."""
    reply_failures: int = 0
    input_tokens: int | None = None
    cached_tokens: int | None = None
    written_tokens: int | None = None
    rules: caches.Rules = caches.Rules()

    @property
    def last(self) -> Group:
        return self.recent[-1] if self.recent else Group()

    @property
    def asked(self) -> tuple[Group, ...]:
        """`recent` without what the assistant had said at its end, which a reply goes on from."""
        return self.recent[:-1] if self.last.is_said else self.recent

    def contexts(self) -> "array[int]":
        return array("q", self.trail)


def digest_of(stored: Stored, scanner: Scanner) -> Digest:
    fields, data = stored.fields(), stored.request
    dialect = dialect_named(fields.get("api", ""))
    if not caches.is_conversational(dialect):
        return Digest(stored.started_at)
    reply, tokens = jsonlib.loads_object(stored.response or b""), counts_of(fields.get("tokens"))
    reply_id = dialect.reply_id(reply)
    digest = Digest(
        stored.started_at,
        is_listed=bool(dialect.input_keys),
        is_fetch=fields.get("method") == "GET",
        run=hashed(fields["run_id"]) if fields.get("run_id") else 0,
        reply_id=hashed(reply_id) if reply_id else 0,
        input_tokens=tokens["input"],
        cached_tokens=tokens["cached"],
        written_tokens=tokens["cache_write"],
        rules=caches.rules_for(stored.model, reply),
    )
    if layout := scanner.scan(dialect, data):
        digest = _with_request(digest, stored, data, layout)
    return _with_reply(digest, dialect_for_reply(dialect, reply), reply)


def _with_request(digest: Digest, stored: Stored, data: bytes, layout: Layout) -> Digest:
    dialect, groups = layout.dialect, layout.groups
    values = {key: value for key, (_, value) in sorted(layout.members.items()) if value.exact}
    system = [values[key] for key in dialect.system_keys if key in values] + [value for _, value in layout.leading]
    parts = Parts(
        hashed(stored.model),
        hashed([values[key].exact for key in dialect.tool_keys if key in values]),
        hashed([value.exact for value in system]),
        hashed([(key, value.exact) for key, value in values.items() if is_setting(dialect, key)]),
    )
    small = {
        key: jsonlib.loads(data[at : at + value.size])
        for key, (at, value) in layout.members.items()
        if value.size <= _MAX_SETTING_BYTES and key not in (*dialect.tool_keys, *dialect.system_keys)
    }
    previous = dialect.previous_reply_id(small)
    last = groups[-1] if groups else Group()
    if last.preview and hasattr(stored, "note_preview"):
        items = items_between(data, layout.start + last.preview[0], layout.start + last.preview[1])
        stored.note_preview(dialect.preview({layout.key: items if layout.is_list else items[0]}))
    automatic = caches.mark_in(small)
    contexts = [group.context for group in groups[: -2 * TRAIL - 1 : -1] if group.is_said]
    return digest._replace(
        sender=hashed([value.undated for value in system], [small.get(key) for key in caches.SENDER_KEYS]),
        previous_reply_id=hashed(previous) if previous else 0,
        prompt=hashed(*parts, last.exact, previous) if groups or previous else 0,
        parts=parts,
        start=layout.start,
        key=layout.key,
        dialect=dialect.name,
        is_list=layout.is_list,
        system_turns=len(system),
        groups=len(groups),
        recent=tuple(groups[-RECENT:]),
        trail=array("q", contexts).tobytes(),
        mark=max(last.mark, *(value.mark for value in (*values.values(), *system)), automatic),
        is_marked_to_the_end=bool(automatic) or last.marked_items == last.items,
    )


def is_setting(dialect: Dialect, key: str) -> bool:
    others = (*dialect.tool_keys, *dialect.system_keys, *caches.SENDER_KEYS)
    return key not in others and key not in caches.NOT_OF_THE_PROMPT


def _with_reply(digest: Digest, dialect: Dialect, reply: Json) -> Digest:
    if not dialect.claims_reply(reply):
        return digest
    choices: dict[int | None, list[Part]] = {}
    for turn in dialect.reply_turns(reply, {}, content_reader(dialect)):
        if turn.role == "assistant":
            choices.setdefault(turn.choice, []).extend(turn.parts)
    items: list[Any] = [item for key in dialect.output_keys for item in as_list(reply.get(key))]
    items = [item for item in items if isinstance(item, dict) and item.get("role") != "user"]
    context = digest.asked[-1].context if digest.asked else 0
    replies = [
        Reply(hashed(context, hashed_bytes(spoken(parts))), Said.of(parts, items))
        for parts in list(choices.values())[:_MAX_CHOICES]
    ]
    return digest._replace(
        is_listed=digest.is_listed or bool(digest.prompt),
        replies=tuple(one for one in replies if any(one.said)),
        reply_failures=sum(isinstance(part, ToolResult) and part.is_error for own in choices.values() for part in own),
    )
