"""The design matrix: its products, its statistics, and changes of its coordinates."""
