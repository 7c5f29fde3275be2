"""A small service that gains the recorder in one line and mounts the engine."""
