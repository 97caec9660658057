"""A loss's own parameter, estimated from the fit: a robust threshold, or the negative binomial's alpha."""
