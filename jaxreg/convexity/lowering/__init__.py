"""From a jaxpr to a graph of a few operations on real numbers, which remembers how the user wrote it."""
