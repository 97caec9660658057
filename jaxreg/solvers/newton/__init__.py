"""Newton's method. `step.py` is one step, and `solver.py` picks among the loops around it."""
