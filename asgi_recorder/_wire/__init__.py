"""Decompresses bodies, cuts media out of them and shortens them. No I/O."""
