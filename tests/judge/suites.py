"""Named kinds of problem. Each turns a seed into a case, and consecutive seeds take its options in turn."""

from tests.judge import calls, curves, functions, programs, structured, verdicts
from tests.judge.calls import FORMS, SOLVERS
from tests.judge.cases import Dice, draw
from tests.judge.formulas import SCALAR, VECTOR

SMOOTH = ["logistic", "poisson", "gamma", "probit", "tweedie", "negative_binomial"]
ROBUST = ["huber", "scaled huber", "log_cosh", "own expectile"]

CASES_PER_PROGRAM = 12
"""`solve` takes seconds to compile, so this many consecutive seeds share all that it compiles for."""


def in_turn(options, seed):
    options = list(options)
    return options[seed % len(options)]


def anything(seed):
    return draw(seed)


def every_form(seed):
    """The default solver. There are 15 losses and 16 forms, so 240 seeds give each pair once."""
    return draw(seed, loss=in_turn(SCALAR, seed), form=in_turn(FORMS, seed), solver="default")


def chosen_solver(seed):
    """A solver by name, on a problem that suits it."""
    solver = in_turn([name for name in SOLVERS if name != "default"], seed)
    suitable = {"closed form": ["squared"], "interior point": ["absolute", "quantile"]}
    loss = in_turn(suitable.get(solver, ["squared", "logistic", "quantile"]), seed // (len(SOLVERS) - 1))
    traits = {"l1": False, "bounds": False} if solver in ("closed form", "adam", "lbfgs") else {}
    return draw(seed, loss=loss, solver=solver, n=40, d=2, traits=traits)


def vector(seed):
    dice = Dice(seed)
    form = dice.pick([form for form in FORMS if form not in ("stream", "formula")])
    shape = {"n": dice.pick([12, 40, 200]), "d": dice.pick([1, 2, 5, 15]), "n_outputs": dice.pick([2, 3, 5])}
    return draw(seed, loss=in_turn(VECTOR, seed), solver="default", form=form, **shape)


def solve(seed):
    program = seed // CASES_PER_PROGRAM
    dice = Dice(program)
    first = ["logistic", "quantile", "squared", "multinomial"]
    # `solve` does not estimate a threshold.
    others = [loss for loss in SCALAR | VECTOR if loss not in (*first, "scaled huber")]
    traits = {trait: dice.has(trait, 0.5) for trait in ("weights", "offset")}
    traits["no intercept"] = dice.has("no intercept")
    if traits["no intercept"]:
        traits["far"] = False
    if dice.has("constrained", 0.4):
        traits[in_turn(["l1", "bounds"], seed)] = True
    else:
        traits |= {"l1": False, "bounds": False}
    n, d = dice.pick([(40, 5), (200, 15), (12, 2), (12, 15)])
    loss = in_turn(first + others, program)
    return draw(
        seed, loss=loss, solver="default", form="solve", x64=program % 2 == 0, n=n, d=d, traits=traits
    )


def structure(seed):
    """There are 9 losses and 4 forms, so 36 seeds give each pair once."""
    form = in_turn(["array", "sparse", "array", "stream"], seed)
    return structured.draw(seed, in_turn(structured.LOSSES, seed), form)


def solve_structure(seed):
    return structured.draw(seed, in_turn(structured.LOSSES, seed), "solve")


def program(seed):
    """There are 5 objectives and 4 sets, so 20 seeds give each pair once."""
    return programs.draw(seed, in_turn(list(programs.OBJECTIVES), seed), in_turn(programs.SETS, seed))


def curve(seed):
    """There are 7 models and 5 losses, so 35 seeds give each pair once."""
    return curves.draw(seed, in_turn(curves.MODELS, seed), in_turn(curves.LOSSES, seed))


def function(seed):
    return functions.draw(seed, in_turn(functions.SHAPES, seed), size=in_turn([2, 5, 20], seed // 30))


# The sizes below lie just past those at which each strategy begins.


def many_rows(seed):
    """Least squares too large to refine in extra precision, and losses that may pass through secants."""
    loss = in_turn(["squared", *ROBUST, "own abs"], seed)
    form = in_turn(["array", "stream", "float32", "sparse", "pandas"], seed)
    return draw(seed, loss=loss, solver="default", form=form, n=30_000, d=5)


def sampling(seed):
    form = in_turn(["array", "stream", "float32", "fortran", "polars"], seed)
    return draw(seed, loss=in_turn(SMOOTH, seed), solver="default", form=form, n=50_000, d=12)


def band(seed):
    form = in_turn(["array", "stream", "sparse"], seed)
    return draw(
        seed, loss=in_turn(["absolute", "quantile"], seed), solver="default", form=form, n=30_000, d=4
    )


def working_set(seed):
    loss = in_turn(["squared", "logistic", "quantile", "poisson", "huber", "own hinge"], seed)
    return draw(seed, loss=loss, solver="default", form="array", n=80, d=200, traits={"l1": True})


def row_steps(seed):
    """Ridge within bounds, which leaves more columns in use than there are rows."""
    loss = in_turn(["squared", "logistic", "poisson", "huber", "own expectile"], seed)
    traits = {"l2": True, "bounds": True, "l1": False, "zero weights": False}
    return draw(
        seed, loss=loss, solver="default", form=in_turn(["array", "sparse"], seed), n=50, d=700, traits=traits
    )


def conjugate_gradients(seed):
    """Dense columns with a Gram matrix, and too few rows for a sample."""
    return draw(seed, loss=in_turn(SMOOTH, seed), solver="default", form="array", n=4400, d=124)


def sparse_conjugate_gradients(seed):
    """More columns than a Gram matrix pays for, under ridge or elastic net."""
    has_l1 = seed % 2 == 1
    traits = {"mostly zero": True, "far": False, "l2": True, "l1": has_l1, "bounds": False}
    n = 1500 if has_l1 else 500
    loss = in_turn(["logistic", "squared", "poisson"], seed)
    return draw(seed, loss=loss, solver="default", form="sparse", n=n, d=600, traits=traits)


def vector_sampling(seed):
    return draw(seed, loss=in_turn(VECTOR, seed), solver="default", form="array", n=24_000, d=3)


def vector_conjugate_gradients(seed):
    loss = in_turn(["multinomial", "multinomial counts"], seed)
    traits = {"l1": False, "bounds": False}
    return draw(seed, loss=loss, solver="default", form="array", n=800, d=40, n_outputs=4, traits=traits)


def vector_l1_conjugate_gradients(seed):
    loss = in_turn(["multinomial", "multinomial counts"], seed)
    return draw(
        seed, loss=loss, solver="default", form="array", n=500, d=50, n_outputs=8, traits={"l1": True}
    )


def solve_sampling(seed):
    """Columns too large for `solve` to copy. Each loss and dtype compiles once."""
    program = seed // CASES_PER_PROGRAM
    traits = {"weights": True} | dict.fromkeys(["offset", "no intercept", "l1", "bounds"], False)
    choices = {"loss": in_turn(SMOOTH, program), "x64": program % 2 == 0}
    return draw(seed, solver="default", form="solve", n=90_000, d=12, traits=traits, **choices)


def function_conjugate_gradients(seed):
    return functions.draw(seed, in_turn(functions.SHAPES, seed), size=110)


SMALL = (
    anything,
    every_form,
    chosen_solver,
    vector,
    solve,
    structure,
    solve_structure,
    program,
    curve,
    function,
)
LARGE = (
    many_rows,
    sampling,
    band,
    working_set,
    row_steps,
    conjugate_gradients,
    sparse_conjugate_gradients,
    vector_sampling,
    vector_conjugate_gradients,
    vector_l1_conjugate_gradients,
    solve_sampling,
    function_conjugate_gradients,
)
SUITES = {suite.__name__: suite for suite in SMALL + LARGE}


def trial(case):
    """Put a case of any suite to jaxreg, and return the `Outcome`. It raises unless the reply is right."""
    if isinstance(case, structured.Structured):
        return structured.verdict(case, structured.ask(case))
    if isinstance(case, programs.Programme):
        return programs.verdict(case, programs.ask(case))
    if isinstance(case, curves.Curve):
        return curves.verdict(case, curves.ask(case))
    if isinstance(case, functions.Function):
        return functions.verdict(case, functions.ask(case))
    return verdicts.verdict(case, calls.ask(case))
