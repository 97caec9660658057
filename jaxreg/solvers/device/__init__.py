"""Wrappers that run a solver's whole loop on the devices where the rows lie, so that the host waits once."""
