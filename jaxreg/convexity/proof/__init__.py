"""The prover: a jaxpr becomes a graph of a few operations, and rules carry facts from input to output."""
