"""Exact algebra and interval arithmetic in a few variables: enough to settle the sign of a derivative."""
