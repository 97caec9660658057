"""`fit_likelihood` against statsmodels, SciPy and closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy.stats import laplace, norm, t
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.tools.numdiff import approx_hess

import jaxreg
from jaxreg import NoErrorsError, RankWarning, constraints, fit_likelihood

N = 120
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(N), RNG.normal(size=(N, 2)) @ [[1, 0.8], [0, 0.6]]])
Y = X @ [1, 0.5, 0] + RNG.normal(size=N)
COUNTS = RNG.poisson(np.exp(X @ [0.5, 0.3, 0.1] + RNG.normal(size=N) / 2))
GROUPS = np.arange(N) % 30
Z = stats.norm.ppf(0.975)


def poisson(p, X, y):
    return y * (X @ p) - jnp.exp(X @ p) - jax.scipy.special.gammaln(y + 1.0)


def gaussian(p, X, y):
    """The noise is known, so the information is `X'X` and the likelihood is quadratic."""
    return -((y - X @ p) ** 2) / 2


def errors_of(X):
    return np.sqrt(np.linalg.inv(X.T @ X).diagonal())


@pytest.fixture(scope="module")
def counts():
    return fit_likelihood(poisson, [0, 0, 0], (X, COUNTS))


@pytest.mark.slow
def test_a_poisson_regression_matches_statsmodels(counts):
    model = sm.Poisson(COUNTS, X)
    theirs = model.fit(disp=0)
    assert_allclose(counts.params, theirs.params, rtol=1e-7)
    assert_allclose([counts.log_likelihood, counts.aic, counts.bic], [theirs.llf, theirs.aic, theirs.bic])
    assert_allclose(counts.covariance(), theirs.cov_params(), rtol=1e-7)
    assert_allclose(counts.conf_int(level=0.9), theirs.conf_int(0.1), rtol=1e-7)
    assert_allclose(counts.summary().table["p_value"], theirs.pvalues, rtol=1e-6)
    assert_allclose(
        counts.wald_test(np.eye(3)[1:]).statistic, theirs.wald_test(np.eye(3)[1:], scalar=True).statistic
    )
    plain = model.fit(disp=0, cov_type="HC0").bse
    assert_allclose(counts.stderr("sandwich"), plain, rtol=1e-7)
    assert_allclose(counts.stderr("HC1"), plain * np.sqrt(N / (N - 3)), rtol=1e-7)
    clustered = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": GROUPS}, use_t=True)
    assert_allclose(counts.conf_int(groups=GROUPS.astype(str)), clustered.conf_int(), rtol=1e-7)


def test_a_profile_ends_where_the_test_begins_to_reject(counts):
    for end in counts.conf_int(method="profile", level=0.9, names=[1])[0]:
        held = sm.Poisson(COUNTS, X[:, [0, 2]], offset=end * X[:, 1]).fit(disp=0)
        assert 2 * (counts.log_likelihood - held.llf) == pytest.approx(stats.chi2.ppf(0.9, 1), rel=1e-5)


def test_the_ratio_test_matches_statsmodels(counts):
    theirs = sm.Poisson(COUNTS, X).fit(disp=0)
    test = counts.lr_test(fit_likelihood(poisson, [0], (X[:, :1], COUNTS)))
    assert_allclose([test.statistic, test.p_value, test.dof], [theirs.llr, theirs.llr_pvalue, 2], rtol=1e-5)


@pytest.mark.slow
def test_the_ratio_test_refuses_what_is_not_nested(counts):
    def smaller(X, y, density=poisson):
        return fit_likelihood(density, [0], (X, y))

    for other, message in [
        (counts, "fewer independent parameters"),
        (smaller(X[1:, :1], COUNTS[1:]), "same rows"),
        (smaller(X[:, :1], COUNTS[::-1]), "other data"),
        (smaller(X[:, :1], COUNTS, lambda *given: poisson(*given) + 1), "higher log-likelihood"),
    ]:
        with pytest.raises(ValueError, match=message):
            counts.lr_test(other)
    first, second = (fit_likelihood(poisson, [0, 0, 0], (X, COUNTS), fixed=held) for held in ([2], [0, 1]))
    assert counts.lr_test(first).dof == 1
    with pytest.raises(ValueError, match=r"not nested in this one: its 'params\[2\]'"):
        first.lr_test(second)
    assert counts.lr_test(smaller(X.sum(axis=1, keepdims=True), COUNTS)).dof == 2


def test_frames_lists_and_later_changes_leave_the_result_the_same(counts):
    frame, y = pd.DataFrame(X.copy()), COUNTS.tolist()
    found = fit_likelihood(lambda p, X, y: poisson(p, X, y)[:, None], np.zeros(3), (frame, y))
    frame.iloc[:], y[:] = 0, [0] * N
    found.stderr()
    for twin in (found, pickle.loads(pickle.dumps(found))):
        assert_allclose(twin.stderr("sandwich"), counts.stderr("sandwich"))


def test_a_changed_density_is_refused():
    class Settings:
        shift = 0.0

    found = fit_likelihood(lambda p, X, y: gaussian(p, X, y + Settings.shift), np.zeros(3), (X, Y))
    Settings.shift = 1.0
    with pytest.raises(ValueError, match="has changed since the fit"):
        found.stderr()


def test_the_summary_cautions_against_few_rows(counts):
    few = fit_likelihood(poisson, [0, 0, 0], (X[:30], COUNTS[:30]))
    assert "so few rows" in few.summary().notes[0] and not counts.summary().notes


def test_a_total_has_classical_errors_only(counts):
    total = fit_likelihood(lambda *given: (poisson(*given).sum(), 7), [0, 0, 0], (X, COUNTS), has_aux=True)
    assert_allclose(total.stderr(), counts.stderr())
    assert total.aic == pytest.approx(counts.aic) and total.bic is None and total.aux == 7
    with pytest.raises(ValueError, match="one value per row"):
        total.stderr("sandwich")


def test_bad_input_is_named(counts):
    gap = np.where(np.arange(N) == 17, np.nan, Y)
    for call, message in [
        (lambda: fit_likelihood(gaussian, np.zeros(3), (X, gap)), "NaN at the start, in row 17"),
        (lambda: fit_likelihood(gaussian, np.zeros(3), (X, Y[:, None])), r"shape \(120, 120\)"),
        (lambda: counts.conf_int(method="exact"), "'wald' or 'profile'"),
        (lambda: counts.conf_int("sandwich", method="profile"), "no sandwich"),
        (lambda: counts.stderr("HC3"), "no HC3"),
        (lambda: counts.stderr(groups=GROUPS[1:]), "119 rows"),
        (lambda: counts.stderr(groups=gap), "missing in row 17"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda y: fit_likelihood(gaussian, np.zeros(3), (X, y)).value)(Y)


def test_no_errors_are_given_off_the_maximum():
    shrunk = fit_likelihood(gaussian, np.zeros(3), (X, Y), penalty=jaxreg.penalties.l2(30))
    assert shrunk.log_likelihood == pytest.approx(gaussian(shrunk.params, X, Y).sum())
    with pytest.warns(jaxreg.ConvergenceWarning):
        hasty = fit_likelihood(poisson, [3, 0, 0], (X, COUNTS), jaxreg.solvers.Newton(max_steps=1))
    for fit, message in [(shrunk, "penalty"), (hasty, "only at a maximum")]:
        assert fit.aic is None and message in fit.summary().notes[0]
        with pytest.raises(NoErrorsError, match=message):
            fit.stderr()


@pytest.mark.slow
def test_what_is_not_identified_is_named_and_the_rest_keeps_its_errors():
    def redundant(p, X, y):
        return gaussian(jnp.array([p["level"], p["a"] * p["b"], p["slope"]]), X, y) + 0 * p["unused"]

    start = {"a": 1, "b": 2, "level": 0, "slope": 0, "unused": 1}
    with pytest.warns(RankWarning, match="'a', 'b' and 'unused'"):
        found = fit_likelihood(redundant, start, (X, Y))
    level, _, slope = errors_of(X)
    assert_allclose(list(found.stderr().values()), [np.nan, np.nan, level, slope, np.nan], rtol=1e-7)
    assert found.aic == pytest.approx(6 - 2 * found.log_likelihood)
    assert np.isnan(found.conf_int(method="profile", names="a")).all()


@pytest.mark.slow
def test_components_that_coincide_are_not_identified():
    def mixture(p, y):
        return jnp.log(p["share"] * norm.pdf(y, p["a"], 3) + (1 - p["share"]) * norm.pdf(y, p["b"], 3))

    with pytest.warns(RankWarning, match="'a', 'b' and 'share'"):
        found = fit_likelihood(mixture, {"a": 0, "b": 2, "share": 0.4}, (Y,), bounds={"share": (0.1, 0.9)})
    assert np.isnan(found.covariance()).all()


@pytest.mark.slow
def test_nearly_dependent_parameters_in_any_units_are_identified():
    columns = np.column_stack([np.ones(N), 2e3 + X[:, 1] / 10, 1e-9 * X[:, 2]])
    found = fit_likelihood(gaussian, np.zeros(3), (columns, Y))
    expected = errors_of(X)[1:] * [10, 1e9]
    assert_allclose(found.stderr()[1:], expected, rtol=1e-6)


def test_the_others_allow_for_a_parameter_that_only_touches_its_bound():
    free = np.linalg.lstsq(X, Y)[0]
    for errors_away, expected in [(1, errors_of(X)[:2]), (5, errors_of(X[:, :2]))]:
        low = free[2] + errors_away * errors_of(X)[2]
        found = fit_likelihood(gaussian, np.zeros(3), (X, Y), bounds=([None, None, low], None))
        assert found.on_bound == ["params[2]"] and "'params[2]'" in found.message
        assert_allclose(found.stderr(), [*expected, np.nan], rtol=1e-7)
    # The profile is a parabola about the free estimate.
    high = free[2] + np.hypot(5, Z) * errors_of(X)[2]
    assert_allclose(found.conf_int(method="profile", names=[2]), [[low, high]], rtol=1e-6)


@pytest.mark.slow
def test_errors_allow_for_equalities():
    tied = [constraints.linear([[0, 1, -1], [1, 0, 0]], [0, 1], [0, 1])]
    found = fit_likelihood(gaussian, np.zeros(3), (X, Y), constraints=tied)
    (error,) = errors_of(X[:, 1:].sum(axis=1, keepdims=True))
    assert_allclose(found.stderr(), [0, error, error], rtol=1e-7)
    assert_allclose(found.conf_int(method="profile", names=[0, 1]), found.conf_int()[:2], rtol=1e-5)
    assert found.aic == pytest.approx(2 - 2 * found.log_likelihood)


@pytest.mark.slow
def test_a_curved_equality_gives_the_errors_of_its_own_parameter():
    # On the unit circle the log-likelihood is `length * cos(angle)`, which is linear off it.
    points = np.column_stack([np.cos(Y), np.sin(Y)])
    circle = constraints.function(lambda p: p @ p, 1, 1)
    found = fit_likelihood(lambda p, points: points @ p, [1, 0], (points,), constraints=[circle])
    length = np.linalg.norm(points.sum(axis=0))
    assert_allclose(found.stderr(), abs(found.params[::-1]) / np.sqrt(length), rtol=1e-6)


@pytest.mark.slow
def test_a_share_of_zero_is_on_its_bound():
    tallies = np.array([30, 10, 0])
    found = fit_likelihood(
        lambda p: tallies[:2] @ jnp.log(p[:2]), np.ones(3) / 3, constraints=[constraints.simplex()]
    )
    assert_allclose(found.stderr(), [np.sqrt(0.75 * 0.25 / 40)] * 2 + [np.nan], rtol=1e-6)


@pytest.mark.slow
def test_a_profile_stops_at_the_edge_of_the_domain_or_nowhere():
    edge = fit_likelihood(lambda p: -((p - 1) ** 2) / 2 + 0 * jnp.log(p), 2.0)
    assert_allclose(edge.conf_int(method="profile"), [[0, 1 + Z]], atol=1e-5)
    shallow = fit_likelihood(lambda p: jnp.exp(-(p**2)), 0.5)
    assert_array_equal(shallow.conf_int(method="profile"), [[-np.inf, np.inf]])


@pytest.mark.slow
def test_a_profile_that_finds_a_higher_maximum_says_so():
    found = fit_likelihood(lambda p: -((p**2 - 1) ** 2) + p / 4, -1.0)
    with pytest.raises(NoErrorsError, match="only a local maximum"):
        found.conf_int(method="profile")


def test_a_sandwich_gives_no_error_that_rests_on_one_row():
    columns = np.column_stack([X[:, :2], np.arange(N) == 5])
    found = fit_likelihood(gaussian, np.zeros(3), (columns, Y))
    assert np.isnan(found.stderr("sandwich")).tolist() == [False, False, True]
    assert "'params[2]'" in found.summary("sandwich").notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("count", [N, N - 1])
def test_a_kinked_density_gets_its_errors_from_the_gradients(count):
    y = stats.laplace.ppf((np.arange(count) + 0.5) / count, 3, 2)
    found = fit_likelihood(lambda p, y: laplace.logpdf(y, *p), [0, 1], (y,), bounds={"1": (0.01, None)})
    assert_allclose(found.stderr(), 2 / np.sqrt(count), rtol=0.03)
    with pytest.raises(NoErrorsError, match="kinks"):
        found.stderr("sandwich")


@pytest.mark.slow
def test_a_student_regression_matches_statsmodels(rng):
    y = X @ [1, 2, 0] + 0.5 * rng.standard_t(3, N)
    found = fit_likelihood(lambda p, X, y: t.logpdf(y, p[3], X @ p[:3], p[4]), [0, 0, 0, 5, 1], (X, y))
    theirs = TLinearModel(y, X).fit(found.params * 1.01, method="newton", disp=0)
    assert_allclose(found.params, theirs.params, rtol=1e-5)
    assert_allclose(found.stderr(), theirs.bse, rtol=1e-4)


@pytest.mark.slow
def test_a_mixture_matches_scipy(rng):
    y = np.append(rng.normal(0, 1, 150), rng.normal(3, 1, 50))

    def theirs(p):
        return -np.log(p[2] * stats.norm.pdf(y, p[0]) + (1 - p[2]) * stats.norm.pdf(y, p[1])).sum()

    def mixture(p, y):
        return jnp.log(norm.pdf(y[:, None], p["mean"]) @ p["weight"])

    start, shares = {"mean": [-1, 2], "weight": [0.5, 0.5]}, [constraints.simplex("weight")]
    found = fit_likelihood(mixture, start, (y,), constraints=shares)
    best = optimize.minimize(theirs, [0, 3, 0.7], method="Nelder-Mead", tol=1e-10).x
    errors = np.sqrt(np.linalg.inv(approx_hess(best, theirs)).diagonal())
    assert_allclose(found.summary().table["estimate"], [*best, 1 - best[2]], rtol=1e-5)
    assert_allclose(found.summary().table["stderr"], [*errors, errors[2]], rtol=1e-4)
    for end in found.conf_int(method="profile", names="weight[0]")[0]:
        held = optimize.minimize(lambda means, end=end: theirs([*means, end]), best[:2])
        assert held.fun - theirs(best) == pytest.approx(Z**2 / 2, rel=1e-4)


@pytest.mark.slow
def test_a_kalman_filter_matches_statsmodels():
    def local_level(p, flow):
        def step(state, observed):
            level, variance = state[0], state[1] + p[1]
            gain = variance / (variance + p[0])
            density = norm.logpdf(observed, level, jnp.sqrt(variance + p[0]))
            return (level + gain * (observed - level), variance * (1 - gain)), density

        return jax.lax.scan(step, (flow[0], p[0]), flow[1:])[1]

    flow = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
    found = fit_likelihood(local_level, [1e4, 1e3], (flow,), bounds=(0, None))
    model = sm.tsa.UnobservedComponents(flow, "local level", use_exact_diffuse=True)
    theirs = model.smooth(found.params, cov_type="approx")
    assert found.log_likelihood == pytest.approx(theirs.llf_obs[1:].sum())
    assert_allclose(model.score(found.params) * found.stderr(), 0, atol=1e-6)
    assert_allclose(found.stderr(), theirs.bse, rtol=1e-4)


def test_times_are_ordered_by_value_and_not_as_a_categorical_lists_them(rng):
    fit = fit_likelihood(lambda mean, y: norm.logpdf(y, mean), 0.0, args=(rng.normal(size=60).cumsum(),))
    times = np.arange(60) // 3
    shuffled = pd.Categorical(times, rng.permutation(20))
    assert_allclose(fit.stderr(times=shuffled, lags=3), fit.stderr(times=times, lags=3))
