"""Reads records from the files that people keep them in."""
