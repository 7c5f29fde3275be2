"""The new name of `_serving/replay.py`, which moves here once nothing imports the old one."""

from asgi_recorder._serving.replay import Replayed, Replayer, destination, reply_text

__all__ = ["Replayed", "Replayer", "destination", "reply_text"]
