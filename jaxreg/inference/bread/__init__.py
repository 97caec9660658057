"""The curvature of a linear model's objective, and the rows as cases."""
