"""Predictions, marginal effects and other functions of the parameters, with their errors."""
