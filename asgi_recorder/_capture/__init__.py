"""Captures exchanges while they are under way, from ASGI and from HTTP clients."""
