"""Tells whether the garbage collector is at work. It may have interrupted code that holds any lock."""

import gc
from collections import OrderedDict
from typing import Any

_phases = OrderedDict.fromkeys(("start", "stop"))
_COLLECTING = OrderedDict.fromkeys(("stop", "start"))
# Called with the phase and a dict, which is true. A callback in Python could swallow the host's KeyboardInterrupt.
_note_phase: Any = _phases.move_to_end


def watch() -> None:
    if _note_phase not in gc.callbacks:
        gc.callbacks.append(_note_phase)


def is_collecting() -> bool:
    """In any thread. False until `watch` has been called."""
    return _phases == _COLLECTING
