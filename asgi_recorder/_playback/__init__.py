"""Answers model calls from a file, and writes that file."""
