"""Newton's method for curves and for users' functions, whose Hessians may be indefinite."""
