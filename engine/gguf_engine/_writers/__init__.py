"""A generation in the words of each API. No I/O."""
