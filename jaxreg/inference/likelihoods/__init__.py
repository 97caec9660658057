"""Errors of a likelihood that the user wrote."""
