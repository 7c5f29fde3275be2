"""See what really goes over the wire of an OpenAI-style API: `app.add_middleware(RecorderMiddleware)`."""

from asgi_recorder._capture import annotate
from asgi_recorder._middleware import RecorderMiddleware
from asgi_recorder._record import Record
from asgi_recorder._recorder import Recorder
from asgi_recorder._selection import DEFAULT_INCLUDE

__all__ = ["DEFAULT_INCLUDE", "Record", "Recorder", "RecorderMiddleware", "annotate"]
