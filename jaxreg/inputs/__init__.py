"""From what users pass to checked rows."""
