"""`database`: records in one SQLite file, which any number of workers on one host may share."""
