"""How well a fit describes its rows, in numbers and in figures."""
