"""Runnable experiments and benchmarks, built on the public API.

Each experiment is a module whose `run()` prints a table, and returns its findings and its figure.
"""

QUESTIONS = {
    "race": "How fast do gradient descent, Adam and L-BFGS reach the closed form?",
    "formulas": "Do the textbook formulas for least squares agree with fit?",
    "derivatives": "Does autodiff give the textbook gradients and Hessians?",
    "likelihood": "Which loss is maximum likelihood under which noise?",
    "outliers": "What do outliers do to squared, absolute and Huber loss?",
    "degrees": "When does a polynomial underfit or overfit, and what cures it?",
    "convex": "When is a zero gradient the global minimum?",
    "step_size": "How does the step size decide whether, and how fast, gradient descent converges?",
    "noise_floor": "Do SGD's noise floor and momentum's rate follow theory?",
    "edge": "Does a network's largest eigenvalue climb to 2 / step, and stay there?",
    "crossover": "Where does the closed form beat an iterative solver, and where does it lose?",
    "real_data": "Which features forecast the carbon dioxide at Mauna Loa?",
}
