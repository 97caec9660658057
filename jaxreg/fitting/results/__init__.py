"""What the calls for linear models return."""
