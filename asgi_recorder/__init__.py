"""See what really goes over the wire of a model's API: `app.add_middleware(RecorderMiddleware)`."""

from asgi_recorder._apis import default_include as _default_include
from asgi_recorder._capture.annotated import annotated
from asgi_recorder._capture.inbound import annotate
from asgi_recorder._middleware import RecorderMiddleware
from asgi_recorder._playback.errors import PlaybackMiss
from asgi_recorder._record.record import Record
from asgi_recorder._recorder import Recorder, playback

__all__ = [
    "DEFAULT_INCLUDE",
    "PlaybackMiss",
    "Record",
    "Recorder",
    "RecorderMiddleware",
    "annotate",
    "annotated",
    "playback",
]

DEFAULT_INCLUDE = _default_include()
"""The paths recorded unless `include` is given. These globs select POST alone; any other selects every method."""
