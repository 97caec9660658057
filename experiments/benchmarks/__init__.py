"""Whole calls timed beside the peers, in the same run and at the same optimum."""
