"""The table of links between the records of a backend, and the linker that fills it."""
