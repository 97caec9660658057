"""The prover: rules carry facts through a graph, from its input to its output."""
