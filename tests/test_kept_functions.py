"""Feature functions and vector losses are kept as they were at the fit, as a scalar loss is."""

import pickle

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxreg

X, Y = np.linspace(1, 2, 30), np.cos(np.arange(30))


def test_a_pickled_fit_has_its_features_as_they_were_fitted():
    fits = [jaxreg.fit(X, Y, features=lambda x: 1 / (x + shift)) for shift in (1, 5)]  # noqa: B023
    for fit in fits:
        assert_allclose(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X), rtol=1e-14)


def test_a_vector_fit_has_its_loss_as_it_was_fitted():
    factor = 1.0
    fit = jaxreg.fit(X, Y, loss=jaxreg.losses.vector(lambda p, y: jnp.sum((p - factor * y) ** 2), size=2))
    factor = 5.0
    for kept in (fit, pickle.loads(pickle.dumps(fit))):
        assert kept.loss(jnp.zeros(2), 3.0) == 18
