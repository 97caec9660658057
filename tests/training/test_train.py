import pickle
from collections import namedtuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg

X = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
Y = X @ np.float32([1, 2, 3]) + np.random.default_rng(1).normal(size=50).astype(np.float32)
START = {"w": jnp.zeros(3), "b": 0.0}
BATCHES = [(X[k : k + 16], Y[k : k + 16]) for k in range(0, 50, 16)]
ADAM = optax.adam(0.1)


def mse(params, X, y):
    return jnp.mean((X @ params["w"] + params["b"] - y) ** 2)


def dropped(params, X, y, key):
    return mse(params, X * jax.random.bernoulli(key, 0.8, X.shape), y)


def assert_same(one, other):
    jax.tree.map(assert_array_equal, one, other)


@pytest.mark.slow
def test_a_stream_takes_the_steps_of_a_hand_made_loop():
    def refilled():
        buffers = np.empty((16, 3), np.float32), np.empty(16, np.float32)
        for x, y in BATCHES:
            buffers[0][: len(y)], buffers[1][: len(y)] = x, y
            yield buffers[0][: len(y)], buffers[1][: len(y)]

    @jax.jit
    def step(params, memory, batch):
        value, gradient = jax.value_and_grad(mse)(params, *batch)
        updates, memory = ADAM.update(gradient, memory)
        return optax.apply_updates(params, updates), memory, value

    params, memory, totals = START, ADAM.init(START), np.zeros(3)
    for epoch in range(3):
        for batch in BATCHES:
            params, memory, value = step(params, memory, batch)
            totals[epoch] += value * len(batch[1])
    run = jaxreg.train(mse, START, refilled, ADAM, epochs=3, validation=refilled)
    assert_allclose(run.params["w"], params["w"], rtol=1e-5)
    assert_allclose(run.history.values, totals / 50, rtol=1e-5)
    assert run.history.validation[-1] == pytest.approx(float(mse(params, X, Y)), rel=1e-5)
    assert (run.steps, run.status, run.params["b"].dtype) == (12, "finished", np.float32)


def test_each_epoch_reads_every_row_once_in_a_new_order():
    def run(epochs, seed=0):
        # Each visit takes 1 from the row's count, and adds the row's place in its batch to its other entry.
        def visits(params, rows):
            return params[0][rows].sum() - params[1][rows] @ jnp.arange(len(rows))

        options = {"epochs": epochs, "batch_size": 8, "seed": seed}
        return jaxreg.train(visits, (np.zeros(21),) * 2, (np.arange(21),), optax.sgd(1.0), **options).params

    counts, places = run(40)
    assert_array_equal(counts, -40)
    assert not np.array_equal(places, 40 * run(1)[1])
    assert not np.array_equal(places, run(40, seed=1)[1])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, np.float64])
def test_dtypes_and_untrained_leaves_are_kept(dtype):
    xp = np if dtype is np.float64 else jnp
    model = namedtuple("Model", "w order activation")(xp.ones(3, dtype), np.array([2, 0, 1]), jnp.tanh)

    def loss(model):
        return jnp.sum(model.activation(model.w[model.order] * (1 + 1e-12)))

    found = jaxreg.train(loss, model, (), optax.sgd(0.1)).params
    assert (found.w.dtype, type(found.w), found.activation) == (dtype, type(model.w), jnp.tanh)
    assert_array_equal(found.order, [2, 0, 1])
    assert_array_equal(model.w, 1)
    expected = 1 - 0.1 * (1 + 1e-12) / np.cosh(1 + 1e-12) ** 2
    assert_allclose(np.asarray(found.w, float), expected, rtol=2 * float(jnp.finfo(dtype).eps))
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
@pytest.mark.parametrize("data", [(X, Y), BATCHES], ids=["arrays", "stream"])
def test_a_resumed_run_is_exactly_the_unbroken_one(data):
    options = {"batch_size": 16 if isinstance(data, tuple) else None}
    whole = jaxreg.train(dropped, START, data, ADAM, epochs=7, seed=3, **options)
    first = pickle.loads(pickle.dumps(jaxreg.train(dropped, START, data, ADAM, epochs=3, seed=3, **options)))
    second = jaxreg.train(dropped, first.params, data, ADAM, epochs=4, resume=first, **options)
    assert_same((second.params, second.history.values), (whole.params, whole.history.values))
    assert len(first.history) == 3


def test_ctrl_c_within_an_epoch_keeps_a_run_that_resumes_exactly():
    batches, passes = BATCHES[:3] * 30, []

    def interrupted():
        passes.append(None)
        yield from batches[: 80 if len(passes) == 2 else None]
        if len(passes) == 2:
            raise KeyboardInterrupt

    first = jaxreg.train(dropped, START, interrupted, ADAM, epochs=3)
    assert (first.status, first.epochs) == ("interrupted", 1)
    assert 90 < first.steps < 180
    second = jaxreg.train(dropped, START, batches, ADAM, epochs=2, resume=first)
    whole = jaxreg.train(dropped, START, batches, ADAM, epochs=3)
    assert_same((second.params, second.history.values), (whole.params, whole.history.values))


def test_each_step_gets_a_new_key():
    run = jaxreg.train(lambda w, key: w * jax.random.normal(key), 1.0, (), optax.sgd(0.0), epochs=2000)
    assert len(set(run.history.values)) > 1990
    assert run.history.values.std() == pytest.approx(1, abs=0.1)


def test_early_stopping_keeps_the_best_parameters():
    def loss(w, y):
        return jnp.mean((w - y) ** 2), {"error": abs(w - y)}

    # On its way to 1, w passes the validation target after the third epoch.
    seen, held_out = [], (np.full(2500, 1 - 0.8**3),)
    options = {"validation": held_out, "patience": 4, "has_aux": True, "callback": seen.append}
    run = jaxreg.train(loss, 0.0, (np.ones(4),), optax.sgd(0.1), epochs=99, batch_size=4, **options)
    assert (run.status, run.best_epoch, run.epochs) == ("early", 3, 7)
    assert_allclose([run.params, run.last_params], 1 - 0.8 ** np.array([3, 7]), rtol=1e-6)
    assert_allclose(run.history.aux["error"], 0.8 ** np.arange(7), rtol=1e-5)
    assert_allclose(run.history.validation_aux["error"], abs(0.8 ** np.arange(1, 8) - 0.8**3), atol=1e-6)
    assert [(each.epoch, each.validation) for each in seen] == list(enumerate(run.history.validation, 1))
    ax = run.plot()
    assert_array_equal(ax.lines[1].get_ydata(), run.history.validation)
    plt.close(ax.figure)


def test_a_line_search_sees_the_loss():
    run = jaxreg.train(
        lambda w, X, y: jnp.mean((X @ w - y) ** 2), np.zeros(3), (X, Y), optax.lbfgs(), epochs=12
    )
    assert_allclose(run.params, np.linalg.lstsq(X, Y)[0], rtol=1e-5)


def test_a_callback_ends_the_run(capsys):
    options = {"callback": lambda at: at.epoch == 2 or 1, "progress": True}
    run = jaxreg.train(mse, START, (X, Y), ADAM, epochs=9, **options)
    assert "training" in capsys.readouterr().err
    assert (run.status, len(run.history)) == ("callback", 2)


@pytest.mark.parametrize("last_good", [3, 4, 20], ids=["end of a stretch", "start", "middle"])
def test_a_loss_that_turns_nan_leaves_the_last_good_parameters(last_good):
    def loss(w):
        return w + jnp.where(w < -last_good, jnp.nan, 0)

    with pytest.warns(jaxreg.ConvergenceWarning, match=f"nan at step {last_good + 2},"):
        run = jaxreg.train(loss, 0.0, (), optax.sgd(1.0), epochs=50)
    assert (run.status, run.params, run.steps) == ("diverged", -last_good, last_good)
    assert_array_equal(run.history.values, -np.arange(last_good))


def test_a_nan_gradient_in_the_last_step_is_not_returned():
    with pytest.warns(jaxreg.ConvergenceWarning, match="update was not finite at step 2"):
        run = jaxreg.train(lambda w: jnp.sqrt(w**2), 1.0, (), optax.sgd(1.0), epochs=2)
    assert run.params == 0


def test_sharpness_is_the_largest_eigenvalue_on_all_rows():
    run = jaxreg.train(mse, START, BATCHES, ADAM, epochs=4, sharpness=2)
    design = np.column_stack([X, np.ones(50)])
    top = np.linalg.eigvalsh(2 * design.T @ design / 50)[-1]
    assert_allclose(run.history.sharpness, [np.nan, top, np.nan, top], rtol=1e-4)


def test_an_equinox_model_keeps_its_settings_and_validates_without_dropout():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.3), eqx.nn.Linear(3, "scalar", key=jax.random.key(0))])

    def loss(model, X, y, key=None):
        return jnp.mean((jax.vmap(lambda x: model(x, key=key))(X) - y) ** 2)

    run = jaxreg.train(loss, model, (X, Y), ADAM, epochs=30, validation=(X, Y))
    assert run.params.layers[0] == model.layers[0]
    assert_allclose(run.history.validation[-1], loss(eqx.nn.inference_mode(run.params), X, Y), rtol=1e-5)
    assert run.history.validation[-1] < run.history.validation[0] / 3


def test_an_nnx_model_carries_its_statistics_and_its_keys():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    run = jaxreg.train(lambda model, X: jnp.mean(model(X) ** 2), model, (X + 5,), optax.sgd(0.0), epochs=30)
    assert_allclose(run.params.layers[0].mean[...], X.mean(axis=0) + 5, rtol=1e-5)
    assert_array_equal(model.layers[0].mean[...], 0)
    assert len(set(run.history.values)) == 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (X, Y[:-1]), "batch_size": 8}, r"one length; they have \[49, 50\]"),
        ({"data": [X, Y]}, "tuple of arrays"),
        ({"data": iter(BATCHES), "epochs": 2}, "only once"),
        ({"data": []}, "no batches"),
        ({"data": (X[:0], Y[:0])}, "no rows"),
        ({"data": (X, Y.astype(str))}, r"data\[1\] must be a dense array of numbers"),
        ({"data": (X, Y * np.nan)}, "nan on the first batch"),
        ({"data": BATCHES, "batch_size": 8}, "batch_size slices"),
        ({"batch_size": 0}, "batch_size must be 1 or more"),
        ({"validation": (X, Y * np.nan)}, "validation loss is not finite"),
        ({"patience": 3}, "need validation data"),
        ({"params": {"w": jnp.zeros(3), "b": 0}}, r"params\['b'\] is the integer 0"),
        ({"params": np.zeros(3, int)}, "no floating-point"),
        ({"loss": lambda p, X, y: X @ p["w"]}, r"one real number.*\(50,\)"),
        ({"has_aux": True}, "must return a pair"),
        ({"optimizer": optax.adam}, "needs an optimiser"),
        ({"resume": START}, "resume must be the result of train"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxreg.train(**{"loss": mse, "params": START, "data": (X, Y), "optimizer": ADAM} | changes)


def test_a_traced_learning_rate_is_refused_by_name():
    with pytest.raises(TypeError, match="cannot run under jit, vmap or grad"):
        jax.vmap(lambda rate: jaxreg.train(mse, START, (X, Y), optax.sgd(rate)).params)(jnp.ones(2))


def test_a_run_does_not_resume_with_another_kind_of_optimizer():
    with pytest.raises(ValueError, match="optimizer must have the structure"):
        jaxreg.train(mse, START, (X, Y), optax.sgd(0.1), resume=jaxreg.train(mse, START, (X, Y), ADAM))
