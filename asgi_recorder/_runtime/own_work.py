"""Marks the code that handles records. If the hooks recorded its calls, each record would lead to another."""

from contextvars import ContextVar

is_own_work = ContextVar("asgi_recorder_own_work", default=False)
