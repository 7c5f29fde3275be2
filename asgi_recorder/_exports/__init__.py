"""The export formats, one a file. No I/O."""
