"""A reverse proxy for one upstream, as an ASGI app inside the recorder's middleware."""
