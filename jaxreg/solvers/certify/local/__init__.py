"""The optimality test of `fit_curve` and `minimize`. Start with `certificate.py`."""
