"""Recorded calls for playback: their file, and when a request is the same as one of them. No I/O."""
