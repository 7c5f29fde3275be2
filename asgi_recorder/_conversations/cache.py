"""Whether the server's cache served a prompt, by its own counts, and if not, what can be seen to be the cause."""

from asgi_recorder._conversations.differences import Change
from asgi_recorder._conversations.digest import Digest
from asgi_recorder._dialects import caches

MISSES = ("miss", "partial")

_NEXT_TO_NOTHING = 32
"""A chat template's first tokens are the same for every prompt."""


def expected_tokens(digest: Digest, previous: Digest | None) -> int | None:
    return previous.input_tokens if previous and not digest.is_fetch else None


def verdict_of(digest: Digest, previous: Digest | None) -> str:
    """Where no previous exchange tells what to expect, the cached tokens are held against its own input."""
    cached, expected = digest.cached_tokens, expected_tokens(digest, previous) or digest.input_tokens or 0
    if cached is None:
        return "unknown"
    if cached <= min(_NEXT_TO_NOTHING, expected // 10):
        return "miss"
    return "hit" if expected - cached <= max(expected // 20, min(digest.rules.step, expected // 2)) else "partial"


def reason_for(digest: Digest, previous: Digest | None, change: Change | None, stated: str, is_cut: bool) -> str | None:
    """`stated` is the provider's own word, and `is_cut` says that one of the two requests is not stored whole."""
    if (verdict := verdict_of(digest, previous)) not in MISSES:
        return None
    if previous is None or digest.is_fetch:
        return "It continues no stored request, so there is no earlier prompt to hold it against."
    expiry = _expiry(digest, previous)
    # A change late in the history does not explain why all before it was lost too.
    if change and change.cause and not (expiry and verdict == "miss" and change.part == caches.MESSAGES):
        return change.cause
    if reason := _never_written(digest, previous) or expiry:
        return reason
    if stated:
        return f"The provider gives the cause as {stated}."
    if is_cut:
        return "Nothing visible explains it, but a request was too large to be stored whole."
    return "Nothing visible in the requests explains it."


def _never_written(digest: Digest, previous: Digest) -> str:
    rules, size = previous.rules, previous.input_tokens
    in_cache = (previous.cached_tokens or 0) + (previous.written_tokens or 0)
    if size is not None and size < rules.minimum and not in_cache and not digest.cached_tokens:
        return f"The previous prompt had {size:,} tokens, under the minimum of {rules.minimum:,} that is cached."
    if not rules.needs_mark or not (digest.prompt and previous.prompt):
        return ""
    if not digest.mark and not digest.cached_tokens:
        return "The request has no cache mark, and this model caches nothing without one."
    if not previous.mark and not in_cache:
        return "The previous request had no cache mark, so its prompt was not cached."
    if previous.mark and not previous.is_marked_to_the_end and (digest.cached_tokens or 0) >= in_cache:
        return "The previous request had no cache mark on its last message, so only its start was cached."
    return ""


def _expiry(digest: Digest, previous: Digest) -> str:
    lifetime, idle = caches.lifetime_of(previous.rules, previous.mark), digest.started_at - previous.started_at
    if lifetime is None or idle <= lifetime[0]:
        return ""
    least, most = lifetime
    passed = f"{_duration(idle)} passed since the previous request"
    if idle > most:
        return f"The cache expired: {passed}, and its lifetime is {'at most ' * (least < most)}{_duration(most)}."
    return f"The cache may have expired: {passed}, and its lifetime can be as short as {_duration(least)}."


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.0f} hours" if seconds >= 7200 else f"{seconds / 60:.1f} minutes".replace(".0 ", " ")
