"""Fits as JSON files and as pickles. Both hold the same record, and neither holds the rows."""
