"""Wakes subscribers, and holds the deltas that they have not read."""
