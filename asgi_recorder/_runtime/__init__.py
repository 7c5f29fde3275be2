"""Threads, event loops, the log, and the identity of this process."""
