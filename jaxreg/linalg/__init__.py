"""Linear algebra that knows nothing of rows or losses."""
