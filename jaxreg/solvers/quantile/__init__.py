"""Absolute and quantile loss: an interior point method, on the rows that lie near the plane."""
