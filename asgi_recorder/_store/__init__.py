"""Where finished records are kept: the `RecordStore` interface, in memory or in Redis."""
