"""See what really goes over the wire of a model's API: `app.add_middleware(RecorderMiddleware)`."""

from asgi_recorder._capture.inbound import annotate
from asgi_recorder._dialects import default_include as _default_include
from asgi_recorder._middleware import RecorderMiddleware
from asgi_recorder._recorder import Recorder
from asgi_recorder._records.record import Record

__all__ = ["DEFAULT_INCLUDE", "Record", "Recorder", "RecorderMiddleware", "annotate"]

DEFAULT_INCLUDE = _default_include()
"""The paths recorded unless `include` is given. These globs select POST alone; any other selects every method."""
