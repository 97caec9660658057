"""Kinks in plain JAX code: where they are, their smooth stand-ins, and minimising by narrowing those."""
