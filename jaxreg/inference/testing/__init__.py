"""Wald and likelihood-ratio tests, and the profiles that invert them."""
