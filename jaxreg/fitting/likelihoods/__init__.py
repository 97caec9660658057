"""`fit_likelihood` and its result."""
