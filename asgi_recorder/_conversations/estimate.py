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
_LEAST = 0.85
"""No common tokenizer needs fewer tokens than this part of what the large vocabulary does."""

_CLASSES = {
    "l": string.ascii_lowercase.encode(),
    "U": string.ascii_uppercase.encode(),
    "9": string.digits.encode(),
    "_": b" \t",
    "n": b"\r\n",
    # The others go by the first byte of a character in UTF-8.
    "a": range(0xC2, 0xCD),  # Latin letters with accents
    "c": range(0xCD, 0xE0),  # Greek, Cyrillic, Hebrew, Arabic
    "i": range(0xE0, 0xE2),  # the scripts of India and South-East Asia
    "s": (0xE2, 0xEF),  # symbols
    "k": (0xE3,),  # kana
    "h": range(0xE4, 0xEA),  # Chinese characters
    "g": range(0xEA, 0xEF),  # Hangul
    "e": range(0xF0, 0x100),  # emoji
}
_TABLE = bytes(next((ord(name) for name, own in _CLASSES.items() if byte in own), ord(".")) for byte in range(256))
_LATER_BYTES = bytes(range(0x80, 0xC0))


class Rates(NamedTuple):
    large: float
    small: float


RATES = {
    b"l": Rates(0.100, 0.155),
    b"U": Rates(0.056, 0.281),
    b"9": Rates(0.307, 0.993),
    b".": Rates(0.403, 0.256),
    b"n": Rates(2.337, 2.390),
    b"a": Rates(0.735, 4.307),
    b"c": Rates(0.275, 0.874),
    b"i": Rates(0.518, 1.906),
    b"s": Rates(0.705, 0.965),
    b"k": Rates(0.735, 1.918),
    b"h": Rates(0.847, 1.881),
    b"g": Rates(0.795, 2.872),
    b"e": Rates(2.170, 3.650),
    b"_l": Rates(0.524, 0.287),
    b"_U": Rates(1.215, 0.704),
    b"_9": Rates(1.635, 0.903),
    b"_.": Rates(0.519, 0.653),
    b"__": Rates(0.003, -0.019),
    b".l": Rates(0.696, 0.348),
    b".U": Rates(0.985, 0.953),
    b".9": Rates(0.525, 0.324),
    b"l.": Rates(0.174, 0.960),
    b"9.": Rates(0.430, 0.485),
    b"lU": Rates(3.573, 3.254),
    b"l9": Rates(-0.204, 0.906),
    b"9l": Rates(1.619, -0.028),
    b"U9": Rates(1.128, -0.141),
    b"9U": Rates(0.632, 0.631),
    b"nn": Rates(-2.740, -2.242),
    b"n_": Rates(-0.101, -1.407),
    b".n": Rates(-1.224, 0.015),
    b"lUl": Rates(-3.921, -4.017),
    b"UlU": Rates(-0.683, 0.505),
    b"....": Rates(-1.157, -0.598),
    b"llllllll": Rates(0.031, -0.349),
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
    large = max(large * factor, 1.0)
    return Size(_LEAST * large, large, max(small * factor, large))
