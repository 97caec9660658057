"""Regularisation paths under a penalty that keeps few columns, for several training sets at once."""
