"""What the recorder knows of each API: its path, how its stream folds, and where its reply states usage."""

from asgi_recorder._dialects.fold import Delta
from asgi_recorder._dialects.folder import UNKNOWN_KEY, Folder
from asgi_recorder._dialects.summary import Facts, facts, preview

__all__ = ["UNKNOWN_KEY", "Delta", "Facts", "Folder", "api_for_path", "facts", "preview"]

_SUFFIXES = (
    ("/chat/completions", "chat"),
    ("/completions", "completions"),
    ("/v1/responses", "responses"),
    ("/v1/messages", "messages"),
    ("/embeddings", "embeddings"),
    ("/rerank", "rerank"),
)


def api_for_path(path: str) -> str:
    path = path.rstrip("/")
    for suffix, api in _SUFFIXES:
        if path.endswith(suffix):
            return api
    return "other"
