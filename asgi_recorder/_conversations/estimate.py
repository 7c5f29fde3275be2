"""How many tokens a text has, with no tokenizer.

Each byte is put in a class, and classes and a few pairs of them are counted. Each count has two rates: one for a large
vocabulary, and one for a small one. Tokenizers agree on English, and differ by half on digits and by more on other
scripts, so a size is a range. Where in its range each part of a prompt lies follows from the server's count.
`benchmarks/context.py --fit` gives the rates.
"""

import string
from typing import NamedTuple

_SLICES, _SLICE_CHARS = 16, 2048
"""Of a longer text, only these are read."""
_MOST_CHARS = 16
"""In a token. Some rates are negative, and a text of one pattern must not vanish."""
_LEAST = 0.85
"""No common tokenizer needs fewer tokens than this part of what the large vocabulary does."""

_CLASSES = {
    "l": string.ascii_lowercase.encode(),
    "U": string.ascii_uppercase.encode(),
    "9": string.digits.encode(),
    "_": b" \t",
    "n": b"\r\n",
    "q": b"\"'`",
    "(": b"([{<",
    ",": b",:;",
    "u": b"_/",
    # The others go by the first byte of a character in UTF-8.
    "a": range(0xC2, 0xCD),  # Latin letters with accents
    "c": range(0xCD, 0xE0),  # Greek, Cyrillic, Hebrew, Arabic
    "i": range(0xE0, 0xE2),  # the scripts of India and South-East Asia
    "s": (0xE2, 0xEF),  # symbols
    "k": (0xE3,),  # kana
    "h": range(0xE4, 0xEA),  # Chinese characters
    "g": range(0xEA, 0xEF),  # Hangul
    "e": range(0xF0, 0x100),  # emoji
    "1": (0x81,),  # the second byte of most hiragana
    "3": (0x83,),  # and of most katakana
}
_TABLE = bytes(next((ord(name) for name, own in _CLASSES.items() if byte in own), ord(".")) for byte in range(256))
_LATER_BYTES = bytes(byte for byte in range(0x80, 0xC0) if _TABLE[byte] == ord("."))


class Rates(NamedTuple):
    large: float
    small: float


RATES = {
    b"l": Rates(0.096, 0.130),
    b"U": Rates(0.184, 0.306),
    b"9": Rates(1.125, 1.210),
    b".": Rates(0.748, 0.860),
    b"q": Rates(0.622, 0.478),
    b"(": Rates(0.875, 1.045),
    b",": Rates(0.201, 0.649),
    b"u": Rates(0.888, 1.379),
    b"_": Rates(0.558, 0.456),
    b"n": Rates(0.619, 1.988),
    b"a": Rates(0.528, 4.068),
    b"c": Rates(0.203, 0.799),
    b"i": Rates(0.449, 1.881),
    b"s": Rates(0.730, 0.859),
    b"k": Rates(0.973, 1.715),
    b"k1": Rates(-0.478, -0.242),
    b"k3": Rates(-0.385, 0.544),
    b"h": Rates(0.762, 1.825),
    b"g": Rates(0.581, 2.678),
    b"e": Rates(1.180, 3.086),
    b"__": Rates(-1.141, -0.913),
    b"_9": Rates(0.810, 0.336),
    b"_llllll": Rates(-0.068, -0.299),
    b"_llllllll": Rates(-0.214, -0.186),
    b"..": Rates(-0.597, -0.757),
    b"....": Rates(-1.572, -1.710),
    b".U": Rates(0.606, 1.936),
    b"uu": Rates(-1.523, -2.531),
    b"nn": Rates(-1.380, -2.657),
    b"n_": Rates(0.839, -0.750),
    b"l9": Rates(0.599, 0.857),
    b"l.": Rates(0.432, 0.614),
    b"l,": Rates(0.779, 0.583),
    b"ln": Rates(1.688, 0.475),
    b"l_U": Rates(0.617, 0.408),
    b"UlU": Rates(3.816, 4.283),
    b"9U": Rates(1.985, 1.313),
    b"99": Rates(-1.427, -0.425),
    b"ql": Rates(0.731, 0.515),
    b"(q": Rates(-1.590, -1.349),
}


class Size(NamedTuple):
    """In tokens."""

    least: float = 0.0
    likely: float = 0.0
    most: float = 0.0

    def plus(self, other: "Size") -> "Size":
        return Size(self.least + other.least, self.likely + other.likely, self.most + other.most)

    def at(self, position: float) -> float:
        """From -1 for the least, through 0, to 1 for the most."""
        return self.likely + position * (self.most - self.likely if position > 0 else self.likely - self.least)

    def position_of(self, tokens: float) -> float:
        room = self.most - self.likely if tokens > self.likely else self.likely - self.least
        return max(-1.0, min(1.0, (tokens - self.likely) / room)) if room > 0 else 0.0


def classes_of(text: str) -> bytes:
    return text.encode(errors="replace").translate(_TABLE, _LATER_BYTES)


def size_of(text: str, cut_chars: int = 0) -> Size:
    """`cut_chars` more were taken out of it, and are taken to be like the rest."""
    if not text:
        return Size()
    length = len(text)
    if length > _SLICES * _SLICE_CHARS:
        text = "".join(text[start : start + _SLICE_CHARS] for start in range(0, length, length // _SLICES))
    count, large, small = classes_of(text).count, 0.0, 0.0
    for pattern, rates in RATES.items():
        if found := count(pattern):
            large, small = large + found * rates.large, small + found * rates.small
    factor = (length + cut_chars) / len(text)
    large = max(large * factor, (length + cut_chars) / _MOST_CHARS, 1.0)
    return Size(_LEAST * large, large, max(small * factor, large))
