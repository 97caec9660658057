"""`train` and its result."""
