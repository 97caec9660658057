"""The calls that people make, and their results."""
