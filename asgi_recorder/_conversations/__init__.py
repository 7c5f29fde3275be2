"""Links exchanges into conversations, and says what changed on each turn and how the cache fared. No I/O.

A record becomes a `Digest` of hashes and counts (`scanner`, `digest`). `links` finds its parent in a `Table` of such
digests, which `_store/links/` keeps. `Totals` and `Exchange` turn each exchange's `Step` and its record into JSON.
"""
