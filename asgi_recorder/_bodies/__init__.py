"""Bytes in, bounded bytes out: decompress, cut media, shorten. No I/O."""
