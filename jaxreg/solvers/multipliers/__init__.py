"""Losses of two straight lines on many rows in memory: the method of multipliers, with Newton steps."""
