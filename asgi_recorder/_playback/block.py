"""The `with` block of `playback`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from asgi_recorder._capture.block import Block
from asgi_recorder._capture.capture import Capture
from asgi_recorder._capture.hooks.attached import attach
from asgi_recorder._capture.in_flight import InFlight
from asgi_recorder._playback.session import Session
from asgi_recorder._record.record import Record


@contextmanager
def playing(session: Session, capture: Capture[InFlight]) -> Iterator[Sequence[Record]]:
    """The file is written only if the block ends without an exception, since its calls may else be too few."""
    keys = session.missing_keys()
    os.environ.update(keys)
    detach = attach(capture, player=session, sink=session.sink)
    try:
        with Block(capture) as calls:
            yield calls
    except BaseException as error:
        if session.misses and error not in session.misses and not isinstance(error, KeyboardInterrupt):
            raise session.misses[0] from error
        raise
    finally:
        detach()
        for name in keys:
            os.environ.pop(name, None)
    if session.misses:
        raise session.misses[0]
    session.save()
