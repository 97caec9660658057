"""Linear models with absorbed effects: Newton steps that eliminate them, and the rows that have no minimum."""
