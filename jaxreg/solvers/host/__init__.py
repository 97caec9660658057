"""Wrappers around the methods that need the host: they sample, subset, transform and diagnose."""
