"""The prover alone, so that the search cannot cover for it."""

import jax
import jax.numpy as jnp

from jaxreg.convexity.domain import flat_function
from jaxreg.convexity.names import Names
from jaxreg.convexity.proof.attempt import prove
from jaxreg.convexity.variables import Variables
from jaxreg.jaxprs import traced


def attempt(fn, box, constraints=None):
    low, high, layout = box.flatten()
    variables = Variables.under(constraints, low, high, layout)
    with jax.enable_x64(True):
        flat = flat_function(lambda x: jnp.sum(fn(x)), layout, ())
        program = traced(lambda point: flat(variables.input_at(point)), (variables.feasible.size,))
        return prove(program, variables.feasible, Names.of(fn, (), layout, variables))
