"""Where finished records are kept: one `BufferedStore` over a `Backend` in memory, SQLite, PostgreSQL or Redis."""
