"""A quick test that rules out most texts which have a phrase's words, but not in its order."""

import re
import string

from asgi_recorder._record.search import Phrase

_MAX_WORDS = 5
"""Each more multiplies the ways in which a text can nearly match."""
_MAX_STRETCH_BYTES = 128
_MAX_GAP = 32
_IN_WORD = (string.ascii_lowercase + string.digits).encode()
_IN_GAP = rb"(?:[^a-z0-9]|(?<=[\\c])(?:u[0-9a-f]{4}|[bfnrt]))"
"""A byte or an escape between two words. An escaped backslash may end in "c"."""
_HAS_OTHER_SPELLINGS = re.compile(rb"ss+|[\x80-\xff]+")


def pattern_of(phrase: Phrase) -> re.Pattern[bytes]:
    """It is found in every body that has the phrase, once that is in lower case."""
    stretch = max(_HAS_OTHER_SPELLINGS.split(phrase.as_typed), key=len)[:_MAX_STRETCH_BYTES]
    *earlier, pattern = re.findall(rb"[a-z0-9]+", stretch)[:_MAX_WORDS] or [b""]
    for word in reversed(earlier):
        # Most places are ruled out by the next letter, at a tenth of the cost of the gap.
        not_another_word = b"(?! ?[%s])" % _IN_WORD.replace(pattern[:1], b"")
        rest = b"%s{0,%d}?%s|%s{%d}" % (_IN_GAP, _MAX_GAP, pattern, _IN_GAP, _MAX_GAP)
        pattern = b"%s%s(?:%s)" % (word, not_another_word, rest)
    return re.compile(pattern)
