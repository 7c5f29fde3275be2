"""All that links need of one record: hashes and counts, with no text. It depends on that record alone."""

import zlib
from typing import NamedTuple, cast

import orjson

from asgi_recorder._apis import OTHER, caches, content_reader, dialect_for_reply, dialect_named
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import as_list, member
from asgi_recorder._apis.providers import is_local_engine
from asgi_recorder._apis.turns import Part, ToolResult
from asgi_recorder._common import jsonlib
from asgi_recorder._conversations.fingerprints import Said, combine, hash_bytes, hash_json
from asgi_recorder._conversations.layout import Group, Groups, History, Layout
from asgi_recorder._conversations.packing import reader_of, to_json
from asgi_recorder._conversations.scanner import Scanner
from asgi_recorder._conversations.users import Users, users_of
from asgi_recorder._record.record import Stored, ended_at, named_run
from asgi_recorder._record.stats import counts_of

RECENT_GROUPS = 8
"""A reply that a client has rewritten is looked for in this many groups at the end of a history."""
MAX_REPLIES_BACK = 64
"""Any other, this many replies back."""

_MAX_CHOICES = 8
_MAX_SETTING_BYTES = 4096
_MAX_MEMBERS, _MAX_NAME_CHARS = 24, 512


class Setup(NamedTuple):
    """Hashes of what a request sends besides its history."""

    model: int = 0
    tools: int = 0
    system: int = 0
    settings: int = 0


class Prompt(NamedTuple):
    """The defaults are a request that was not stored, or cannot be read."""

    whole: int = 0
    """The hash of all that it sends."""
    setup: Setup = Setup()
    sender: int = 0
    """The hash of its system prompt, without a clock, and of whatever names the user."""
    previous_reply_id: int = 0
    history: History = History(OTHER)
    layout: Layout | None = None
    """One that is too large to keep is scanned again when it is needed."""
    system_turns: int = 0
    group_count: int = 0
    recent: tuple[Group, ...] = ()
    contexts: tuple[int, ...] = ()
    mark: int = caches.UNMARKED
    is_marked_to_the_end: bool = False

    @property
    def last(self) -> Group:
        return self.recent[-1] if self.recent else Group()

    @property
    def asked(self) -> tuple[Group, ...]:
        """`recent`, without the assistant's words at its end. A reply goes on from those."""
        return self.recent[:-1] if self.last.is_said else self.recent

    @property
    def has_tools(self) -> bool:
        return self.setup.tools not in (0, combine())

    def said_contexts(self) -> dict[int, int]:
        """The `context` of each group that the assistant said, latest first, by how many groups follow it."""
        depths = range(0 if self.last.is_said else 1, self.group_count, 2)
        return dict(zip(depths, self.contexts, strict=False))

    def keeps_history_of(self, other: "Prompt") -> bool:
        """Whether that is known to stand unchanged, in this history or at the server."""
        is_chained = bool(self.previous_reply_id or other.previous_reply_id)
        return is_chained or any(group.exact == other.last.exact for group in self.recent)

    def recent_up_to(self, depth: int) -> tuple[Group, ...]:
        """Without the last `depth` groups."""
        return self.recent[: max(0, len(self.recent) - depth)]


class Reply(NamedTuple):
    context: int
    """Of a history that goes on with this reply."""
    said: Said


class Digest(NamedTuple):
    started_at: float
    is_listed: bool = False
    """Whether it is a conversation even when nothing links to it."""
    is_fetch: bool = False
    """Whether it asks again for the reply that has its `reply_id`."""
    run: int = 0
    prompt: Prompt = Prompt()
    reply_id: int = 0
    replies: tuple[Reply, ...] = ()
    """One for each choice that said anything."""
    reply_failures: int = 0
    """Of tools that the provider ran."""
    input_tokens: int | None = None
    cached_tokens: int | None = None
    written_tokens: int | None = None
    rules: caches.Rules = caches.Rules()
    users: Users = ()
    states_cause: bool = False
    """Whether the reply says why the cache missed."""
    asks: int = 0
    """The same for all tries of one call, with any model. 0 if its request was not stored."""
    origin: int = 0
    """The hash of its request, its command, its direction and its client."""
    failed_at: float | None = None
    """When it ended, if it failed or its client left."""


_read_digest = reader_of(Digest)


def pack(digest: Digest) -> bytes:
    return zlib.compress(to_json(digest), 1)


def unpack(data: bytes) -> Digest:
    return cast(Digest, _read_digest(orjson.loads(zlib.decompress(data))))


def digest_of(stored: Stored, scanner: Scanner) -> Digest:
    fields = stored.fields()
    dialect = dialect_named(fields.get("api", ""))
    if not dialect.is_conversational:
        asks = combine(hash_bytes(stored.request), hash_json(fields.get("url"))) if stored.request_size else 0
        return Digest(stored.started_at, asks=asks)

    layout, groups = scanner.scan(dialect, data := stored.request)
    prompt = _prompt_of(layout, groups, data, stored.model) if layout else Prompt()

    reply, tokens = jsonlib.loads_object(stored.response or b""), counts_of(fields.get("tokens"))
    reader = dialect_for_reply(dialect, reply)
    choices = _choices(reader, reply)
    items = [item for key in reader.output_keys for item in as_list(reply.get(key)) if member(item, "role") != "user"]
    context = prompt.asked[-1].context if prompt.asked else 0
    all_said = [Said.of(parts, items) for parts in choices]
    is_local = is_local_engine(fields.get("url") or "", fields.get("upstream"), reply, {})
    return Digest(
        stored.started_at,
        is_listed=bool(dialect.input_keys or prompt.whole),
        is_fetch=dialect.is_fetch(fields.get("method") or "", fields.get("url") or ""),
        run=_hash_if_any(named_run(fields)),
        prompt=prompt,
        reply_id=_hash_if_any(reader.reply_id(reply)),
        replies=tuple(Reply(combine(context, said.gist), said) for said in all_said if not said.is_empty),
        reply_failures=sum(isinstance(part, ToolResult) and part.is_error for parts in choices for part in parts),
        input_tokens=tokens["input"],
        cached_tokens=tokens["cached"],
        written_tokens=tokens["cache_write"],
        rules=caches.rules_for(f"{stored.model} {reader.served_model(reply)}", reply, is_local),
        users=users_of(layout.members if layout else {}, data, stored.annotations),
        states_cause=bool(caches.stated_cause(reply)),
        asks=_asks(prompt, data),
        origin=hash_json([stored.cause_id, *map(fields.get, ("command_id", "direction", "user_agent"))]),
        failed_at=ended_at(fields) if _may_be_tried_again(fields) else None,
    )


def _may_be_tried_again(fields: Json) -> bool:
    """No SDK repeats a request that was refused as wrong, so only a run shows that the same program sent the next."""
    is_refused = fields.get("status_code") in range(400, 500) and fields["status_code"] not in (408, 409, 429)
    return fields.get("state") in ("failed", "disconnected") and bool(fields.get("run_id") or not is_refused)


def _asks(prompt: Prompt, data: bytes) -> int:
    if not prompt.whole:
        return hash_bytes(data) if data else 0
    # On a new socket, Codex sends the whole history in place of the reply's id.
    return prompt.last.identity or combine(prompt.last.context, prompt.previous_reply_id, prompt.sender)


def _prompt_of(layout: Layout, groups: Groups, data: bytes, model: str) -> Prompt:
    dialect = layout.history.dialect
    members = {key: value for key, value in sorted(layout.members.items()) if value.exact}
    system = [members[key] for key in dialect.system_keys if key in members] + layout.system_messages
    setup = Setup(
        model=hash_json(model),
        tools=combine(*(members[key].exact for key in dialect.tool_keys if key in members)),
        system=combine(*(value.exact for value in system)),
        settings=hash_json({key: value.exact for key, value in members.items() if caches.is_setting(dialect, key)}),
    )
    users = [members[key].exact for key in caches.SENDER_KEYS if key in members]
    small = {key: one for key, one in members.items() if one.size <= _MAX_SETTING_BYTES}
    settings = {key: jsonlib.loads(data[one.start : one.end]) for key, one in small.items()}
    names = "".join(layout.members)
    is_compact = len(layout.members) + len(system) <= _MAX_MEMBERS and len(names) <= _MAX_NAME_CHARS and names.isascii()
    previous_reply_id = _hash_if_any(dialect.previous_reply_id(settings))
    recent, automatic_mark = groups[-RECENT_GROUPS:], caches.mark_in(settings, depth=0)
    last = recent[-1] if recent else Group()
    return Prompt(
        whole=combine(*setup, last.exact, previous_reply_id) if groups or previous_reply_id else 0,
        setup=setup,
        sender=combine(*(value.undated for value in system), *users),
        previous_reply_id=previous_reply_id,
        history=layout.history,
        layout=layout if is_compact else None,
        system_turns=len(system),
        group_count=len(groups),
        recent=tuple(recent),
        contexts=tuple(groups.contexts[-1 if last.is_said else -2 :: -2][:MAX_REPLIES_BACK]),
        mark=max([last.mark, *(value.mark for value in (*members.values(), *system))]),
        is_marked_to_the_end=bool(automatic_mark) or last.marked_items == last.items,
    )


def _choices(dialect: Dialect, reply: Json) -> list[list[Part]]:
    if not dialect.claims_reply(reply):
        return []
    choices: dict[int | None, list[Part]] = {}
    for turn in dialect.reply_turns(reply, {}, content_reader(dialect)):
        if turn.role == "assistant":
            choices.setdefault(turn.choice, []).extend(turn.parts)
    return list(choices.values())[:_MAX_CHOICES]


def _hash_if_any(text: str | None) -> int:
    return hash_json(text) if text else 0
