"""The check that follows every solver. Start with `certificate.py`."""
