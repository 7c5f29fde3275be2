"""Reads a recorder's feed from another process, and any event stream as typed values."""

from asgi_recorder._common.extras import needs_extra

with needs_extra("client", "asgi_recorder.client"):
    from asgi_recorder.client._async import AsyncClient
    from asgi_recorder.client._errors import ClientError, StreamError
    from asgi_recorder.client._stream import AsyncStream, Stream
    from asgi_recorder.client._sync import Client

__all__ = ["AsyncClient", "AsyncStream", "Client", "ClientError", "Stream", "StreamError"]
