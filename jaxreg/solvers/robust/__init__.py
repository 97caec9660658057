"""Robust losses whose threshold follows the residuals' scale."""
