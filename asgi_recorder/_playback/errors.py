"""The one public exception of playback."""


class PlaybackMiss(BaseException):
    """A model call that the file cannot answer. It is no `Exception`, so that nothing retries it or handles it."""
