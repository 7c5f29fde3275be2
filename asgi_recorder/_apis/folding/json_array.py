"""The framing of one JSON array whose objects arrive one after another, as Google's APIs stream without SSE.

A scanner finds the end of an object by counting braces. That is slow, so the bytes that follow are split wherever
the same separator and first key stand again. Such a piece is an object of the array if it parses, and is
otherwise scanned after all.
"""

import re

from asgi_recorder._apis.folding.stream import StreamFolder, event_in

_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_UP_TO_BRACE = re.compile(rb'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
_NEXT_OBJECT = re.compile(rb'(\s{0,16},\s{0,16})(\{\s{0,16}"\w{1,32}")')
_PUNCTUATION = b"[], \t\r\n"
_QUOTE, _OPEN = b'"{'


class JsonArrayFolder(StreamFolder):
    _depth = 0
    _in_string = _after_backslash = False
    _separator = _opening = b""

    @staticmethod
    def recognizes(content_type: bytes, start: bytes) -> bool | None:
        if content_type and not content_type.startswith(b"application/json"):
            return False
        return start.lstrip().startswith(b"[") if start.strip() else None

    def feed(self, data: bytes) -> None:
        end = self._scan(data, 0, is_one=True)
        if found := _NEXT_OBJECT.match(data, end):
            self._separator, self._opening = found.groups()
            *frames, rest = data[found.end() :].split(b"}" + found[0])
            self.read_frames(frames)
            data, end = self._opening + rest, 0
        self._scan(data, end)

    def read_frame(self, frame: bytes) -> bool:
        """It lacks its first key and its last brace."""
        whole = b"%b%b}" % (self._opening, frame)
        if self._depth or (event := event_in(whole, self.cut)) is None:
            self._scan(whole + self._separator, 0)
        elif self.take(event):
            return True
        else:
            self.keep(self.cut(whole) + b"\n")
        return False

    def _scan(self, data: bytes, position: int, is_one: bool = False) -> int:
        """Reads the objects from `position` on, or only the first. Returns where it stopped."""
        while position < len(data):
            start = position if self._depth else self._skip_to_object(data, position)
            position = self._end_of_object(data, start)
            self.hold(data[start:position])
            if not self._depth:
                whole, self._skipping = bytes(self._held), False
                self._held.clear()
                if whole:
                    super().read_frame(whole)
                if is_one:
                    break
        return position

    def _skip_to_object(self, data: bytes, position: int) -> int:
        start = data.find(b"{", position)
        between = data[position : start if start >= 0 else None]
        if other := between.translate(None, _PUNCTUATION):
            self.keep(other)
        self.signals.closed |= b"]" in between
        return position + len(between)

    def _end_of_object(self, data: bytes, position: int) -> int:
        """The end of `data`, if the object goes on."""
        size = len(data)
        while position < size:
            if self._after_backslash:
                self._after_backslash, position = False, position + 1
                continue
            found = (_REST_OF_STRING if self._in_string else _UP_TO_BRACE).match(data, position)
            if found is None or (position := found.end() + 1) > size:
                break
            if (sign := data[position - 1]) == _QUOTE:
                self._in_string = not self._in_string
            elif self._in_string:
                self._after_backslash = True
            else:
                self._depth += 1 if sign == _OPEN else -1
                if not self._depth:
                    return position
        return size
