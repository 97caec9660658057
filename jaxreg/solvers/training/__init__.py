"""Epochs of stochastic descent on any pytree, in its own dtype and on its own devices."""
