"""The shape that each kept header and query parameter should have. What does not fit it is not kept.

A client that builds a URL or a header badly may put anything after such a value, as in `api-version=1?api-key=KEY`.
"""

import re

_DATE = r"\d{4}-\d\d-\d\d"
_WORD = r"(?>(?:[a-z0-9]{1,19}+|[A-Za-z]{1,19}+|[a-z]++)(?![A-Za-z0-9]))"
"""A key is longer and mixes digits or capitals with small letters."""
_NAME = rf"{_WORD}(?:[._=-]{_WORD})*+"
_NUMBER = r"[+-]?\d++(?:\.\d++)?(?:[eE][+-]?\d++)?"
_LIMIT = (
    rf"(?:{_DATE}[T ][\d:.]++(?:Z|[+-][\d:]++)?|[A-Z][a-z]{{2}}, \d\d [A-Z][a-z]{{2}} \d{{4}} [\d:]{{8}} GMT"
    rf"|(?:{_NUMBER}(?:ms|µs|[dhms]))++|{_NUMBER}|\"?{_NAME})"
)
_PARAMETER = re.compile(r"[?&;,\s]\s{0,8}+[\w.-]++(?:=|:\s)")
_QUERY_OF_URL = re.compile(r"(?<=\S)[?#]\S*=")


def _shape(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{pattern})(?![\w.+=:-])")


_QUERY = {
    "api-version": _shape(rf"(?:{_DATE}|[vV]?\d{{1,4}}(?:\.\d{{1,4}})*)(?:[.-]?[A-Za-z]{{1,14}}\d?)?|preview|latest"),
    **dict.fromkeys(("alt", "$alt"), _shape(r"(?:sse|json|proto|media)(?:;enum-encoding=int)?")),
    **dict.fromkeys(("beta", "stream"), _shape(r"(?i:true|false|[01])")),
    "starting_after": _shape(r"\d{1,18}"),
    "last_event_id": _shape(r"[\w.:+/-]{1,200}+={0,2}"),
}
_HEADERS = {
    "content-type": _shape(
        rf"[\w.+-]++/[\w.+-]++(?: *; *(?i:boundary=[^;\s?&]++|charset=\"?[\w-]{{1,16}}\"?|{_NAME}))*"
    ),
    "x-amzn-errortype": _shape(r"(?:[a-z.]++#)?[A-Za-z]++(?::http://[a-z./]++)?"),
}
_ANY_NAME = _shape(_NAME)
_NAMES = _shape(rf"{_NAME}(?: *[,;] *{_NAME})*")
_LIMITS = _shape(rf"(?>{_LIMIT}\b\"?)(?: *[,;] *(?>{_LIMIT}\b\"?))*")


def query_value(name: str, value: str) -> str:
    """The start of it that has its shape, which may be nothing. So are the next two."""
    return _start(_QUERY.get(name, _ANY_NAME), value)


def request_header(name: str, value: str) -> str:
    return _start(_HEADERS.get(name, _NAMES), value)


def reply_header(name: str, value: str) -> str:
    if value.isdecimal():
        return value
    return identifier(value) if name.endswith("id") else _start(_HEADERS.get(name, _LIMITS), value)


def identifier(value: str) -> str:
    """Hosts choose their own ids, so one may be any text, up to where a parameter or another header begins."""
    return _PARAMETER.split(value, 1)[0]


def origin(value: str) -> str:
    """A name, or a URL without its query."""
    return _QUERY_OF_URL.split(value, 1)[0]


def _start(shape: re.Pattern[str], value: str) -> str:
    found = shape.match(value.strip())
    return found[0] if found else ""
