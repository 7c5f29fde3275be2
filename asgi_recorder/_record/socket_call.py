"""What a record of a call over a WebSocket needs besides its bodies. The hooks under `run` load this too."""

from dataclasses import dataclass


@dataclass(slots=True)
class SocketCall:
    run_id: str = ""
    """The socket's own, for a call that has no other."""
    waited: float | None = 0.0
    """The seconds from when it was asked for until it was seen. `None` if that is not known."""
    generated_at: float | None = None
    """By `perf_counter`: when the model stopped, if its call has stayed open since."""
