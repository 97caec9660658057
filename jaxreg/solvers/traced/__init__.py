"""What `solve` is made of: fixed shapes throughout, so that all of it can be traced."""
