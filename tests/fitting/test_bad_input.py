import _thread
import signal
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg import losses, penalties, solvers

X, Y = [[1.0, 2], [2, 1], [3, 5], [4, 3]], [1.0, 0, 1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": [[1, 2], [2, 1], [3, np.nan], [4, 3]]}, "X has NaN in row 2, column 1"),
        ({"X": [[1, 2], [np.inf, 1], [3, 5], [4, 3]]}, "X has infinity in row 1, column 0"),
        ({"X": [[1, 2], [2, None], [3, 5], [4, 3]]}, "X has NaN in row 1, column 1"),
        ({"X": [[1, 2], [2, 1], [3, "?"], [4, 3]]}, "X holds text, '\\?', in row 2, column 1"),
        ({"X": [[1, 2], [2, 1j], [3, 5], [4, 3]]}, "X holds complex.*row 1, column 1"),
        ({"X": [[1, 2], [2], [3, 5], [4, 3]]}, "X is ragged: row 1"),
        ({"X": np.ma.masked_equal(X, 5)}, "X is masked in row 2, column 1"),
        ({"X": np.zeros((4, 2, 2))}, "X must have one or two dimensions"),
        ({"X": np.zeros((0, 2)), "y": []}, "no rows"),
        ({"y": [1, 0, np.nan, 0], "weights": [0, 1, 1, 1]}, "y has NaN in row 2"),
        ({"y": [1, 0, 1]}, "y has 3 rows, but X has 4"),
        ({"offset": [0, np.inf, 0, 0]}, "offset has infinity in row 1"),
        ({"weights": [1, 1, -1, 1]}, "weights.*row 2"),
        ({"weights": [1, np.nan, 1, 1]}, "weights.*row 1"),
        ({"weights": [0, 0, 0, 0]}, "weights are all zero"),
        ({"y": [1, 0, 2, 0], "loss": losses.logistic}, "0 or 1.*row 2"),
        ({"y": [1, -1, 2, 0], "loss": losses.poisson}, "zero or more.*row 1"),
        ({"loss": losses.gamma}, "above zero.*row 1"),
        ({"loss": lambda p, y: jnp.mean((p - y) ** 2)}, "loss must return one value per row"),
        ({"loss": lambda p, y: jnp.stack([p, y])}, "loss must return one real number per row"),
        ({"loss": lambda p, y: p > y}, "loss must return one real number per row"),
        ({"loss": lambda p, y: (p - jnp.log(y)) ** 2}, "loss is not finite in row 1"),
        ({"loss": "huber"}, "loss must be a function"),
        ({"loss": losses.huber}, r"losses.huber\(...\)"),
        ({"penalty": 0.1}, "penalties.l2"),
        ({"penalty": penalties.l2([1, 2, 3])}, "one per coefficient"),
        ({"bounds": ([0, 2], [1, 1])}, "bounds leave no value for 'x1'"),
        ({"start": [0, 0]}, "start must hold 3"),
        ({"solver": "newton"}, "solver must be"),
    ],
)
def test_the_error_names_the_cause_and_the_place(changes, message):
    arguments = {"X": X, "y": Y, **changes}
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.fit(arguments.pop("X"), arguments.pop("y"), **arguments)


def test_a_bad_cell_is_found_among_many_rows(rng):
    x = rng.random((100_000, 3))
    x[[87_654, 99_000], 2] = np.nan
    with pytest.raises(ValueError, match="row 87654, column 2"):
        jaxreg.fit(x, x[:, 0])


@pytest.mark.parametrize(
    ("make", "number"),
    [
        (losses.quantile, 1),
        (losses.huber, 0),
        (losses.tweedie, 3),
        (penalties.l1, -1),
        (penalties.l2, np.nan),
    ],
)
def test_numbers_out_of_range(make, number):
    with pytest.raises(ValueError, match=str(number)):
        make(number)


@pytest.mark.parametrize(
    "make", [losses.quantile, losses.huber, losses.tweedie, losses.negative_binomial, losses.tobit]
)
def test_a_parameter_that_is_no_number_is_refused_by_name(make):
    for value in ("0.5", 0.5j, np.full((2, 2), 1.5)):
        with pytest.raises(ValueError, match=f"{make.__name__}'s"):
            make(value)


def test_a_parameter_may_be_a_number_of_numpy():
    assert losses.negative_binomial(np.int64(0)).parameters == (0.0,)
    assert losses.tweedie(np.array(1.5)).parameters == (1.5,)


def test_too_many_columns_are_refused_before_allocating():
    with pytest.raises(ValueError, match="30,000 columns"):
        jaxreg.fit(np.broadcast_to(1.0, (40_000, 30_000)), np.ones(40_000))


@pytest.fixture
def ctrl_c():
    """A shell's background jobs ignore the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_a_long_run_shows_progress_and_can_be_interrupted(rng, capsys, ctrl_c):
    x = rng.random((100_000, 3))
    options = {"loss": losses.log_cosh, "progress": True}
    jaxreg.fit(x, x[:, 0], solver=solvers.Optax(optax.adam(0.1), max_steps=1, tol=0), **options)
    assert "Optax" in capsys.readouterr().err
    threading.Timer(1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        jaxreg.fit(x, x[:, 0], solver=solvers.Optax(optax.adam(0.1), max_steps=10**7, tol=0), **options)
