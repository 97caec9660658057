"""`fit_curve` and its result."""
