"""From a call for a linear model to its problem and its minimum."""
