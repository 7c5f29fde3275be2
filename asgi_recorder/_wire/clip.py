"""Holds the start and the end of a body of any length, and makes valid JSON of them again.

The end matters because SDKs write `model` after `messages`, and servers write `usage` after the data.
"""

import re

from asgi_recorder._common import jsonlib
from asgi_recorder._wire.media import marker

_TAIL_BYTES = 32 * 1024
_LEAST_BYTES = 256
_MAX_DEPTH = 200

_BARE_QUOTE = re.compile(rb'"(?<=[^\\]")')
_HALF_ESCAPE = re.compile(rb"(?:\\u[dD][89abAB]..)?(?:\\(?:u.{0,3})?)?$")
_CLEAN_START = re.compile(rb"[^\\]{6}(?=[^\x80-\xbf])|[^\\](?=\\(?!u[dD][c-fC-F]))")
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_CLOSERS = bytes.maketrans(b"[{", b"]}")


class Clip:
    def __init__(self, ceiling: int) -> None:
        self._ceiling = ceiling
        self._head: list[bytes] = []
        self._head_size = 0
        self._tail = b""
        self._tail_limit = _TAIL_BYTES
        self._skipped_a_quote = False
        self.skipped = 0

    @property
    def size(self) -> int:
        return self._head_size + len(self._tail) + 48 * len(self._head)

    def add(self, data: bytes) -> None:
        room = self._ceiling - self._head_size
        if room > 0 and data:
            self._head.append(data[:room])
            self._head_size += len(self._head[-1])
        if len(data) > room:
            self._roll(self._tail + data[room:])

    def skip(self, count: int) -> None:
        """Notes bytes that were never looked at."""
        self.skipped += count + len(self._tail)
        self._ceiling, self._tail, self._skipped_a_quote = self._head_size, b"", True

    def lower(self, size: int) -> None:
        """Holds no more than about `size` bytes from now on."""
        self._tail_limit = max(_LEAST_BYTES, min(self._tail_limit, size // 4))
        self._ceiling = min(self._ceiling, max(_LEAST_BYTES, size - self._tail_limit))
        cut = b""
        if self._head_size > self._ceiling:
            head = b"".join(self._head)
            self._head, self._head_size, cut = [head[: self._ceiling]], self._ceiling, head[self._ceiling :]
        if self.skipped:
            self.skipped += len(cut)
            self._skipped_a_quote = self._skipped_a_quote or bool(_BARE_QUOTE.search(cut))
            cut = b""
        self._roll(cut + self._tail)

    def content(self) -> bytes:
        head = b"".join(self._head)
        if not self.skipped:
            return head + self._tail
        is_json = head[:_LEAST_BYTES].lstrip().startswith((b"{", b"["))
        return (is_json and (self._spliced(head) or self._closed(head))) or self._marked(head) + self._tail

    def _roll(self, tail: bytes) -> None:
        excess = len(tail) - self._tail_limit
        if excess > 0:
            self.skipped += excess
            self._skipped_a_quote = self._skipped_a_quote or bool(_BARE_QUOTE.search(tail, 0, excess + 1))
        self._tail = tail[-self._tail_limit :]

    def _marked(self, head: bytes, also_skipped: int = 0) -> bytes:
        """The head up to its last whole character and escape, and the marker."""
        end = _mask_escapes(head)[-16:]
        half = _HALF_ESCAPE.search(end)
        whole = head[: len(head) - len(half[0])] if half else head
        whole = whole[:-8] + re.sub(rb"[\xc0-\xff][\x80-\xbf]*$", b"", whole[-8:])
        return whole + marker(self.skipped + also_skipped + len(head) - len(whole)).encode()

    def _spliced(self, head: bytes) -> bytes | None:
        """The whole document, where all that was skipped lay inside one string."""
        start = _CLEAN_START.search(self._tail)
        if self._skipped_a_quote or start is None:
            return None
        return _if_valid(self._marked(head, start.end()) + self._tail[start.end() :])

    def _closed(self, head: bytes) -> bytes | None:
        """The head with its brackets closed, and the top-level members that lie whole in the tail."""
        parts = _mask_escapes(head).split(b'"')  # outside and inside of strings, in turn
        if len(parts) % 2 == 0 and parts[-2].rstrip().endswith((b":", b"[")):
            text = self._marked(head) + b'"'
        else:
            length = len(head)
            while len(parts) % 2 == 0 or not any(sign in parts[-1] for sign in b",[{"):
                length -= len(parts.pop()) + 1
            cut = max(parts[-1].rfind(b","), parts[-1].rfind(b"[") + 1, parts[-1].rfind(b"{") + 1)
            text = head[: length - len(parts[-1]) + cut]
            parts[-1] = parts[-1][:cut]
        closers = _open_brackets(b"".join(parts[::2])).translate(_CLOSERS)[::-1]
        if closers.endswith(b"}"):
            note = jsonlib.dumps(marker(self.skipped)) + b":null"
            for ending in (b"," + note + _last_members(self._tail), b"," + note + b"}", note + b"}"):
                if whole := _if_valid(text + closers[:-1] + ending):
                    return whole
        return _if_valid(text + closers)


def _mask_escapes(data: bytes) -> bytes:
    """The same length, with escaped backslashes and quotes blanked, so that every quote left is a delimiter."""
    return data.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _open_brackets(structure: bytes) -> bytes:
    brackets = structure.translate(None, _NOT_BRACKETS)
    for _ in range(_MAX_DEPTH):
        fewer = brackets.replace(b"{}", b"").replace(b"[]", b"")
        if len(fewer) == len(brackets):
            break
        brackets = fewer
    return brackets


def _last_members(tail: bytes) -> bytes:
    """The longest end of a JSON object that starts at one of its own commas. Read backwards, where depth is known."""
    depth, in_string, start = 0, False, len(tail) - 1
    for sign in reversed(list(re.finditer(rb'["\[\]{},]', _mask_escapes(tail)))):
        if sign[0] == b'"':
            in_string = not in_string
        elif in_string:
            continue
        elif sign[0] != b",":
            depth += 1 if sign[0] in b"]}" else -1
        elif depth == 1:
            start = sign.start()
    return tail[start:]


def _if_valid(data: bytes) -> bytes | None:
    try:
        jsonlib.loads(data)
    except ValueError:
        return None
    return data
