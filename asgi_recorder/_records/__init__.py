"""An exchange as data: `Captured`, `Stored` and `Record`, with their filters, stats and importers. No I/O."""
