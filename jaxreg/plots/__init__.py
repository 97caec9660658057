"""Figures. Needs matplotlib, which the `plot` extra installs."""
