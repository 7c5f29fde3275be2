"""Whether the server's cache served a prompt, by its own counts, and if not, what can be seen to be the cause."""

from asgi_recorder._apis import caches
from asgi_recorder._conversations.differences import Change
from asgi_recorder._conversations.digest import Digest
from asgi_recorder._conversations.steps import Step

MISSES = ("miss", "partial")
UNEXPLAINED = "Nothing that we can see explains it"

_TEMPLATE_TOKENS = 32
"""A chat template's first tokens are the same for every prompt, so that many are cached in any case."""


def expected_tokens(step: Step) -> int | None:
    return step.previous.input_tokens if step.previous and not step.digest.is_fetch else None


def verdict_of(step: Step) -> str:
    """Where no previous exchange tells what to expect, the cached tokens are held against its own input."""
    cached, expected = step.digest.cached_tokens, expected_tokens(step) or step.digest.input_tokens or 0
    if cached is None:
        return "unknown"
    if cached <= min(_TEMPLATE_TOKENS, expected // 10):
        return "miss"
    allowed_loss = max(expected // 20, min(step.digest.rules.step, expected // 4))
    return "hit" if expected - cached <= allowed_loss else "partial"


def is_missed(step: Step) -> bool:
    """Whether the cache lost a prompt that it could have had. A first prompt is not that, nor is one too short."""
    if step.previous is None or not expected_tokens(step):
        return False
    return verdict_of(step) in MISSES and not _was_too_short(step.digest, step.previous)


def reason_for(step: Step, change: Change | None, stated: str, is_cut: bool) -> str:
    """For a miss. `stated` is the provider's own word, and `is_cut` says that a request is not stored whole."""
    digest, previous = step.digest, step.previous
    if previous is None or digest.is_fetch:
        return "It continues no stored request, so nothing is known to have been in the cache."
    expiry = _expiry(step, previous)
    # A change late in the history does not explain why all before it was lost too.
    is_overtaken = expiry and change and change.part == caches.MESSAGES and verdict_of(step) == "miss"
    if change and change.cause and not is_overtaken:
        return change.cause
    if _was_too_short(digest, previous):
        size, minimum = previous.input_tokens, previous.rules.minimum
        return f"The previous prompt had {size:,} tokens, under the minimum of {minimum:,} that is cached."
    if reason := _missing_mark(digest, previous) or expiry:
        return reason
    if stated:
        return f"The provider gives the cause as {stated}."
    if not (digest.prompt.whole and previous.prompt.whole):
        return f"{UNEXPLAINED}: a request is not stored."
    if is_cut:
        return f"{UNEXPLAINED}, but a request was too large to be stored whole."
    return f"{UNEXPLAINED}."


def _tokens_in_cache(digest: Digest) -> int:
    return (digest.cached_tokens or 0) + (digest.written_tokens or 0)


def _was_too_short(digest: Digest, previous: Digest) -> bool:
    if previous.input_tokens is None or _tokens_in_cache(previous) or digest.cached_tokens:
        return False
    return previous.input_tokens < previous.rules.minimum


def _missing_mark(digest: Digest, previous: Digest) -> str:
    now, before = digest.prompt, previous.prompt
    if not (previous.rules.needs_mark and now.whole and before.whole):
        return ""
    if not now.mark and not _tokens_in_cache(digest):
        return "The request has no cache mark, and this model caches nothing without one."
    if not before.mark and not _tokens_in_cache(previous):
        return "The previous request had no cache mark, so its prompt was not cached."
    has_read_all = (digest.cached_tokens or 0) >= _tokens_in_cache(previous) > 0
    if before.mark and not before.is_marked_to_the_end and has_read_all:
        return "The previous request had no cache mark on its last message, so only its start was cached."
    return ""


def _expiry(step: Step, previous: Digest) -> str:
    lifetime = caches.lifetime_of(previous.rules, previous.prompt.mark)
    if lifetime is None or step.idle_seconds <= lifetime.least:
        return ""
    passed = f"{_duration(step.idle_seconds)} passed since the previous request"
    if step.idle_seconds <= lifetime.most:
        return f"The cache may have expired: {passed}, and its lifetime can be as short as {_duration(lifetime.least)}."
    limit = "at most " if lifetime.least < lifetime.most else ""
    return f"The cache expired: {passed}, and its lifetime is {limit}{_duration(lifetime.most)}."


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.0f} hours" if seconds >= 7200 else f"{round(seconds / 60, 1):g} minutes"
