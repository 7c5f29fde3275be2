"""The sizes of what is in a prompt, or in a stretch of one. It keeps no text.

What cannot be read has a wide range, so that it takes what the server counted beyond the text: an image, encrypted
reasoning, a history that the server keeps.
"""

import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

from asgi_recorder._apis import content_reader, prompts
from asgi_recorder._apis.base import Dialect, Json
from asgi_recorder._apis.content import omitted
from asgi_recorder._apis.turns import Media, Omitted, Part, Reasoning, Text, ToolCall, ToolResult, Turn
from asgi_recorder._conversations.estimate import Size, size_of
from asgi_recorder._conversations.layout import SYSTEM_ROLES
from asgi_recorder._record.record import label
from asgi_recorder._record.turns import name_results
from asgi_recorder._wire.media import MARKER

SYSTEM, TOOLS, USER, ASSISTANT = "system", "tool_definitions", "user", "assistant"
REASONING, RESULTS, MEDIA = "reasoning", "tool_results", "media"

ON_SERVER = "The server keeps a part of the prompt that is not recorded. It is counted as user."
LEFT_OUT = "The request was too large to be stored whole. Items that were left out are counted as user."
COMPACTED = "A summary or a message is encrypted, so its size is a guess. It is counted as assistant."
RAN_BY_PROVIDER = "The provider ran a tool within a call. What it counted beyond the prompt is taken for the results."

UNKNOWN = Size(0, 0, 1e7)
_TURN = Size(3, 4, 6)
"""What a chat template puts around a message, a result or a tool's definition."""
_CALL = Size(4, 8, 16)
"""And around a tool call."""
_BUILT_IN_TOOL = Size(10, 300, 4500)
_IMAGE = Size(64, 800, 3000)
_MAX_LARGEST = 8
_MAX_NAMES = 1024


class Key(NamedTuple):
    kind: str
    name: str | None = None


class Result(NamedTuple):
    """One result of a tool."""

    size: Size
    name: str
    identity: int


class Contents:
    def __init__(self, *others: "Contents") -> None:
        """It begins as these, one after the other."""
        self.sizes: dict[Key, Size] = {}
        self.reasoning = Size()
        """Since the user last spoke. Earlier reasoning is in `sizes`."""
        self.has_question = False
        self.largest: list[Result] = []
        self.deferred: dict[str, Size] = {}
        self.loaded: set[str] = set()
        self.built_in: set[str] = set()
        self.notes: set[str] = set()
        for other in others:
            self._extend(other)

    def add(self, key: Key, size: Size, note: str = "") -> None:
        if key not in self.sizes and len(self.sizes) >= _MAX_NAMES:
            key = Key(key.kind)
        self.sizes[key] = self.sizes[key].plus(size) if key in self.sizes else size
        if note:
            self.notes.add(note)

    def note_question(self) -> None:
        """Most providers drop the reasoning that came before the user's last message, and some keep it."""
        if self.reasoning.most:
            self.add(Key(REASONING), Size(0, 0, self.reasoning.most))
        self.reasoning, self.has_question = Size(), True

    def note_results(self, results: Iterable[Result]) -> None:
        self.largest = heapq.nlargest(_MAX_LARGEST, [*self.largest, *results])

    def all_sizes(self) -> dict[Key, Size]:
        whole = Contents()
        whole.sizes = self.sizes.copy()
        whole.add(Key(REASONING), self.reasoning)
        for name in self.loaded & self.deferred.keys():
            whole.add(Key(TOOLS, name), self.deferred[name])
        return whole.sizes

    def _extend(self, other: "Contents") -> None:
        if other.has_question:
            self.note_question()
        if self.sizes:
            for key, size in other.sizes.items():
                self.add(key, size)
        else:
            self.sizes = other.sizes.copy()
        self.reasoning = self.reasoning.plus(other.reasoning)
        self.note_results(other.largest)
        self.deferred |= other.deferred
        self.loaded |= other.loaded
        self.built_in |= other.built_in
        self.notes |= other.notes


class Sizer:
    """Reads requests, or stretches of them in their order."""

    def __init__(self) -> None:
        self._tools: dict[str, str] = {}
        """By the ids of the latest calls. A result may answer one in an earlier stretch."""

    def of_request(self, dialect: Dialect, request: Json) -> Contents:
        """Of all that it has, which may be only some members of a request."""
        found, request = Contents(), dict(dialect.opened(request))
        self._add_tools(found, dialect, dialect.tools(request))
        if schema := prompts.reply_schema(request):  # some servers only constrain the output with it
            found.add(Key(SYSTEM), size_of(schema)._replace(least=0))
        if prompts.leans_on_server(request):
            found.add(Key(USER), UNKNOWN, ON_SERVER)
        items: list[Any] = []
        for key in dialect.input_keys:
            if key not in dialect.system_keys and not items and isinstance(request.get(key), list):
                for item in request[key]:
                    self._add_tools(found, dialect, prompts.tools_in(item) or [], may_defer=False)
                items = request[key] = [item for item in request[key] if prompts.tools_in(item) is None]
        turns = dialect.request_turns(request, content_reader(dialect))
        has_gaps = any(map(omitted, items))
        encrypted = [] if has_gaps else list(map(prompts.encrypted_chars, items))
        name_results(turns)
        for turn in turns:
            own = encrypted[turn.place.index : turn.place.index + turn.place.count] if turn.place else []
            # Base64 has 4 characters for 3 bytes, and a token about 4 bytes.
            self._add_turn(found, turn, sum(own) * 3 / 16 if turn.role == "assistant" else 0)
        return found

    def of_reply(self, turns: list[Turn], reasoning_tokens: int) -> Contents:
        """As it stands in a history that the server keeps."""
        found = Contents()
        for number, turn in enumerate(turns):
            self._add_turn(found, turn, 0 if number else reasoning_tokens)
        return found

    def _add_tools(self, found: Contents, dialect: Dialect, tools: list[Any], may_defer: bool = True) -> None:
        for tool, is_deferred, is_built_in in prompts.offered(dialect, tools):
            name = label(tool.name)
            if is_built_in:
                size = _BUILT_IN_TOOL
                found.built_in.add(name)
            else:
                # Some servers write a schema more briefly than JSON, and some templates leave it out.
                size = _TURN.plus(_text(f"{tool.name} {tool.description}")).plus(_text(tool.schema)._replace(least=0))
            if is_deferred and may_defer:
                found.deferred[name] = size
            else:
                found.add(Key(TOOLS, name or None), size)

    def _add_turn(self, found: Contents, turn: Turn, hidden_reasoning: float) -> None:
        kind = SYSTEM if turn.role in SYSTEM_ROLES else ASSISTANT if turn.role == "assistant" else USER
        if turn.role == "user" and any(isinstance(part, Text) for part in turn.parts):
            found.note_question()
        thought = Size()
        for part in turn.parts:
            if isinstance(part, Reasoning):
                thought = thought.plus(_text(part.text))
            elif isinstance(part, ToolResult):
                self._add_result(found, part)
            else:
                self._add_part(found, Key(kind), part)
        if turn.role != "tool" and not all(isinstance(part, Reasoning | Omitted | Media) for part in turn.parts):
            found.add(Key(kind), _TURN)
        # The text beside encrypted reasoning may be only a summary of it.
        likely = max(thought.likely, hidden_reasoning * 0.7)
        found.reasoning = found.reasoning.plus(Size(0, likely, max(thought.most, hidden_reasoning * 1.2)))

    def _add_result(self, found: Contents, result: ToolResult) -> None:
        name = label(result.name) or self._tools.get(result.id, "")
        key, size = Key(RESULTS, name or None), _TURN
        for part in result.parts:
            found.loaded.update(prompts.tools_found_by(part))
            if isinstance(part, Media | Omitted):
                self._add_part(found, key, part)
            else:
                size = size.plus(_text(text_of(part)))
            if isinstance(part, Text) and part.citations:  # the pages that a provider's search found are encrypted
                found.add(key, Size(0, 500 * len(part.citations), 5000 * len(part.citations)))
        found.add(key, size)
        found.note_results([Result(size, name, identity_of(result))])

    def _add_part(self, found: Contents, key: Key, part: Part) -> None:
        if isinstance(part, Media):
            found.add(Key(MEDIA), _media(part))
        elif isinstance(part, Omitted):
            found.add(key, Size(0, 100 * part.count, UNKNOWN.most), LEFT_OUT)
        elif isinstance(part, ToolCall):
            if len(self._tools) >= _MAX_NAMES:
                del self._tools[next(iter(self._tools))]
            self._tools[part.id] = label(part.name)
            found.add(key, _CALL.plus(_text(f"{part.name} {part.arguments}")))
        elif prompts.is_reference(part):
            found.add(Key(USER), UNKNOWN, ON_SERVER)
        elif prompts.is_compacted(part):
            found.add(Key(ASSISTANT), Size(0, len(text_of(part)) / 8, len(text_of(part)) / 3), COMPACTED)
        else:
            found.add(key, _text(text_of(part)))


def identity_of(result: ToolResult) -> int:
    return hash(tuple(map(text_of, result.parts)))


def text_of(part: Part) -> str:
    return str(part.description if isinstance(part, Media) else getattr(part, "text", ""))


def _cut_chars(text: str) -> int:
    return sum(int(found[1]) for found in MARKER.finditer(text))


def _text(text: str) -> Size:
    """Where media was cut out of a text, as from a tool's JSON, the model was sent it as text."""
    return size_of(text, _cut_chars(text))


def _media(media: Media) -> Size:
    """An image is scaled down, whatever its bytes. Of other media, only the bytes tell anything."""
    if media.kind == "image":
        return _IMAGE
    size = (_cut_chars(media.description) + len(media.description)) * 3 / 4
    if media.kind == "document" and '"source"' not in media.details:  # its text follows it
        return Size()
    return Size(0, 250 + size / 500, UNKNOWN.most if size < 1000 else 3000 + size)
