"""Links exchanges into conversations, and says what changed on each turn and how the cache fared. No I/O.

A record becomes a `Digest` of hashes and counts (`scanner`, `digest`). The `Index` holds the digests and the links
between them (`links`), and gives each exchange's place as a `Step`. `Totals` and `Exchange` turn steps and their
records into the JSON that the routes, the commands and the exports share.
"""
