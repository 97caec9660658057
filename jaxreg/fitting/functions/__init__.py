"""`minimize` and its result."""
