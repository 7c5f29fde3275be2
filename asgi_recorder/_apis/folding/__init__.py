"""Turns a streamed reply into a whole one, within a limit. No I/O, and nothing of any one API."""
