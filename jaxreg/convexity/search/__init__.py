"""The search for a chord that passes under the function."""
