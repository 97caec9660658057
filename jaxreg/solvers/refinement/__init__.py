"""Second attempts at the parts of a solution that rounding hid from the solver."""
