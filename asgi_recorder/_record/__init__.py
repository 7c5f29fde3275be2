"""The forms of an exchange, and what is asked of them: filters, search, stats and turns. No I/O."""
