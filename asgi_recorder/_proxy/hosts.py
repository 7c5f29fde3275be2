"""Whose TLS is read, and what is known of the hosts whose TLS was not. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from time import monotonic

from asgi_recorder._apis.providers import MODEL_HOSTS
from asgi_recorder._proxy.requests import Origin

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

    def download(self, data: bytes) -> None:
        now = monotonic()
        self.trickles += len(data) < _MAX_EVENT_BYTES and now - self._last_at > _PAUSE_SECONDS
        self._last_at = now


class Hosts:
    def __init__(self, more: Iterable[str]) -> None:
        """`more` are globs for a host, or for a host and its port."""
        self.globs = (*MODEL_HOSTS, *map(str.lower, more))
        self.unread: dict[Origin, str] = {}
        """Hosts that were to be read, but of which some connections were not, with the reason."""
        self.unreached: dict[Origin, str] = {}
        self.tunnelled: dict[Origin, Traffic] = {}

    def is_watched(self, origin: Origin) -> bool:
        names = origin.host.rstrip("."), origin.address
        return any(name == glob or fnmatchcase(name, glob) for glob in self.globs for name in names)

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
