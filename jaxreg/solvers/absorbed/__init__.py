"""Linear models with absorbed effects: Newton steps that eliminate them, and rows that have no minimum."""
