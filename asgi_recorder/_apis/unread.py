"""Which calls to a provider may cost money though no dialect reads them, such as a batch or a video."""

import fnmatch
import functools
import re

from asgi_recorder._apis.providers import MODEL_HOSTS

UNREAD_SOCKETS = ("/v1/live/sessions*", "/realtime/translations", "BidiGenerateMusic", "/interactions/live")
"""Globs for the ends of the paths of models' WebSockets that no session reads. Playback lets none of them out."""

is_unread_socket = re.compile("|".join(fnmatch.translate(f"*{end}") for end in UNREAD_SOCKETS)).match
_is_provider = re.compile("|".join(map(fnmatch.translate, MODEL_HOSTS))).match
_FREE = (
    # Counting tokens.
    *("*/count_tokens", "*/count-tokens*", "*:countTokens", "*:computeTokens", "*/input_tokens", "*/tokenize"),
    # Telemetry, sign-in and account settings, which SDKs and coding agents send to the same hosts.
    *("*/traces", "*/traces/ingest", "*/analytics-events/*", "*/oauth/*", "*/client_secrets"),
    *("api.anthropic.com/api/*", "chatgpt.com/backend-api/wham/*", "chatgpt.com/ces/*"),
    "cloudcode-pa.googleapis.com/*",
)
_is_free = re.compile("|".join(map(fnmatch.translate, _FREE))).match
_ID = re.compile(r"(?<!/models)(?<!/model)(?<!/deployments)/(?=[^/:]*[0-9A-Z])[^/:]{12,}|/[0-9]+(?![^/:])")
_MAX_PATH_CHARS = 1024


@functools.lru_cache(256)
def is_provider(host: str) -> bool:
    return bool(_is_provider(host.lower().rstrip(".")))


def may_cost(host: str, path: str) -> bool:
    host = host.lower().rstrip(".")
    return is_provider(host) and not _is_free(host + path[:_MAX_PATH_CHARS].rstrip("/"))


def without_ids(path: str) -> str:
    """So that calls about different batches or videos are counted together."""
    return _ID.sub("/{id}", path[:_MAX_PATH_CHARS])
