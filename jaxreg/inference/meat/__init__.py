"""The variance of the summed scores, for independent rows and for related ones."""
