"""Whose TLS is read, and what is known of the hosts whose TLS was not. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from asgi_recorder._apis.providers import MODEL_HOSTS
from asgi_recorder._proxy.client_hello import ClientHello
from asgi_recorder._proxy.requests import Origin

REFUSED = "a client refused the certificate of `run`, which failed that one connection"
_MAX_HOSTS = 1000
_MODEL_WORDS = re.compile(
    r"llm|gpt|openai|anthropic|claude|gemini|bedrock|ollama|mistral|inference|gateway|\bmodels?\b|\b(gen)?ai\b(?!$)"
)
_WELL_KNOWN = re.compile(
    r"(^|\.)(github(usercontent)?\.com|gitlab\.com|npmjs\.(org|com)|pypi\.org|pythonhosted\.org|crates\.io|golang\.org|"
    r"sentry\.io|datadoghq\.com|statsig\.com|google\.com|(play|oauth2|storage|www)\.googleapis\.com|huggingface\.co|"
    r"anthropic\.com|claude\.(ai|com)|openai\.com|chatgpt\.com|opencode\.ai|models\.dev|blob\.core\.windows\.net)$"
)
"""Of code, packages, sign-ins and telemetry. The model APIs among them are read, and never tunnelled."""
_PROMPT_BYTES, _STREAM_PAUSES, _PAUSE_SECONDS, _MAX_EVENT_BYTES = 1000, 8, 0.004, 2000


@dataclass
class Traffic:
    """Through the tunnels to one host."""

    sent: int = 0
    trickles: int = 0
    """Small pieces of a reply that came after a pause, as tokens do."""
    _last_at: float = 0.0

    def upload(self, data: bytes) -> None:
        self.sent += len(data)

    def download(self, size: int, now: float) -> None:
        self.trickles += size < _MAX_EVENT_BYTES and now - self._last_at > _PAUSE_SECONDS
        self._last_at = now


class Hosts:
    def __init__(self, more: Iterable[str]) -> None:
        """`more` are globs for a host, or for a host and its port."""
        self.more = tuple(dict.fromkeys(glob.lower() for glob in more))
        self.globs = (*MODEL_HOSTS, *self.more)
        self.unread: dict[Origin, str] = {}
        """Hosts that were to be read, but of which some connections were not, with the reason."""
        self.unreached: dict[Origin, str] = {}
        self.tunnelled: dict[Origin, Traffic] = {}
        self._given_up: set[Origin] = set()
        self._doubts: dict[tuple[Origin, object], int] = {}
        """For a host and a kind of client: -1 after a request, and one more for each hang-up before any."""

    def is_watched(self, origin: Origin) -> bool:
        names = origin.host.rstrip("."), origin.address
        return any(name == glob or fnmatchcase(name, glob) for glob in self.globs for name in names)

    def may_read(self, origin: Origin, hello: ClientHello) -> bool:
        return origin not in self._given_up and self._doubts.get(_kind(origin, hello), 0) < 1

    def give_up(self, origin: Origin, reason: str) -> None:
        self._given_up.add(origin)
        self.unread[origin] = reason

    def note_request(self, origin: Origin, hello: ClientHello) -> None:
        self._doubts[_kind(origin, hello)] = -1

    def note_hang_up(self, origin: Origin, hello: ClientHello) -> None:
        """Some clients refuse a certificate by closing, with no alert. So do those that are merely cancelled. That must
        not end the recording of other clients, nor at once that of a client which has accepted the certificate before.
        """
        kind = _kind(origin, hello)
        self._doubts[kind] = self._doubts.get(kind, 0) + 1
        if self._doubts[kind] >= 1:
            self.unread[origin] = REFUSED

    def traffic_of(self, origin: Origin) -> Traffic:
        return self.tunnelled.setdefault(origin, Traffic()) if len(self.tunnelled) < _MAX_HOSTS else Traffic()

    def suspects(self, is_any_host_suspect: bool) -> list[Origin]:
        """The tunnelled hosts that may serve models, by their name or by their streams. The busiest come first."""
        return [
            origin
            for origin, traffic in sorted(self.tunnelled.items(), key=lambda item: -item[1].sent)
            if not _WELL_KNOWN.search(origin.host)
            if is_any_host_suspect
            or _MODEL_WORDS.search(origin.host)
            or (traffic.sent > _PROMPT_BYTES and traffic.trickles >= _STREAM_PAUSES)
        ]


def _kind(origin: Origin, hello: ClientHello) -> tuple[Origin, object]:
    return origin, (hello.ciphers, hello.protocols)
