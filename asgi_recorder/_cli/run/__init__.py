"""`run`. Hooked programs import `child`, so that and what it imports need no extra."""
