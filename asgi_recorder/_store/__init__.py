"""Where finished records are kept: one `BufferedStore` over a `Backend` in memory, in SQLite or in Redis."""
