"""Parses a JSON message without its long strings, such as audio or a file, and puts them back when it is written.

A parser holds the GIL for the whole of a message. A long string is found far faster, as a long stretch between two
quotes, and a token is parsed in its place. A stretch that is no string then makes the JSON invalid, and the message is
parsed as it came.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

from asgi_recorder._common import jsonlib

_LONG_BYTES = 32 * 1024
_MOST_BACKSLASHES = 64
_TOKEN = secrets.token_hex(16).encode()
_TOKENS = re.compile(rb"%b([0-9]+);" % _TOKEN)


class Message:
    def __init__(self, data: bytes, loads: Callable[[bytes], Any] = jsonlib.loads_exact) -> None:
        """`jsonlib.loads` is faster, but may write numbers differently."""
        self._left_out: list[memoryview] = []
        value = self._parse(self._shortened(data) if len(data) > _LONG_BYTES else data, loads)
        if value is None and self._left_out:
            self._left_out = []
            value = self._parse(data, loads)
        self.value: dict[str, Any] = value if type(value) is dict else {}
        """Empty for what is no JSON object."""

    def written(self, value: Any) -> bytes:
        """As JSON, for a value that has parts of this message in it."""
        data = jsonlib.dumps(value)
        if not self._left_out:
            return jsonlib.trimmed(data)
        pieces = _TOKENS.split(data)
        pieces[1::2] = [self._left_out[int(number)] for number in pieces[1::2]]
        return b"".join(pieces)

    @staticmethod
    def _parse(data: bytes, loads: Callable[[bytes], Any]) -> Any:
        try:
            return loads(data)
        except ValueError:
            return None

    def _shortened(self, data: bytes) -> bytes:
        pieces, copied, end = list[bytes](), 0, 0
        while (position := end + _LONG_BYTES // 2) < len(data):
            start = data.rfind(b'"', end, position) + 1
            if (end := data.find(b'"', position)) < 0:
                break
            # The backslashes before a quote stay, since they say whether it ends the string.
            last = data[end - _MOST_BACKSLASHES : end].rstrip(b"\\")
            if start and last and end - start > _LONG_BYTES:
                pieces += data[copied:start], b"%b%d;" % (_TOKEN, len(self._left_out))
                copied = end - _MOST_BACKSLASHES + len(last)
                self._left_out.append(memoryview(data)[start:copied])
        return b"".join([*pieces, data[copied:]])
