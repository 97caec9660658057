import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import jaxreg
from jaxreg import losses


@pytest.fixture
def frame(rng):
    return pd.DataFrame(
        {
            "x": rng.uniform(1, 3, 200),
            "a": rng.standard_normal(200),
            "b": rng.uniform(1, 2, 200),
            "k": rng.integers(1, 4, 200),
            "g": rng.choice(["u", "v", "w"], 200),
            "h": rng.choice(["no", "yes"], 200),
            "two words": rng.uniform(1, 2, 200),
            "y": rng.uniform(1, 2, 200),
        }
    )


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y ~ a*b - 1",
        "y ~ 0 + g + h + a",
        "y ~ g*h*C(k)",
        "y ~ g:h",
        "y ~ g:h - 1",
        "y ~ g:a + h*b",
        "y ~ g/a + g/h",
        "y ~ (a + b + g)**2 - a:b",
        "np.log(y) ~ I(x**2) + {a/b} + np.sqrt(x) + log(`two words`) + Q('two words')",
        "I(y/b) ~ np.maximum(x - 2, 0) + np.sin(2*np.pi*x) + I((a > 0) & (b < 1.5))",
        "y ~ C(g, Treatment('v')) + C(k, contr.treatment(2)) + C(h, levels=['yes', 'no'])",
        "y ~ center(a)*scale(b) + standardize(x)",
        "y ~ poly(x, 4) + bs(a, df=6):h + bs(b, knots=[1.5], degree=2)",
        "y ~ . - g",
    ],
)
def test_columns_match_formulaic_on_fitted_and_new_rows(frame, formula):
    y, X = formulaic.model_matrix(formula, frame)
    fit, peer = jaxreg.fit(formula, frame), np.linalg.lstsq(X.to_numpy(float), y.to_numpy(float)[:, 0])[0]
    assert [name.lower() for name in fit.names] == [name.lower() for name in X.columns]
    assert_allclose(fit.params, peer, atol=1e-9)
    assert_allclose(fit.predict(frame[5:7]), X.to_numpy(float)[5:7] @ peer, atol=1e-9)
    assert fit.score(frame) == pytest.approx(2 * fit.value)


def test_natural_splines_recover_one_and_continue_as_lines(frame):
    curve = CubicSpline([frame.x.min(), 1.5, 2.5, frame.x.max()], [0, 2, -1, 1], bc_type="natural")
    fit = jaxreg.fit("y ~ ns(x, knots=[1.5, 2.5])", frame.assign(y=curve(frame.x)))
    assert_allclose(fit.predict({"x": [1.2, 2.8]}), curve([1.2, 2.8]))
    assert_allclose(np.diff(fit.predict({"x": [4, 5, 6]})), curve(frame.x.max(), 1))


@pytest.mark.parametrize(
    "formula",
    [
        *(
            "y ~ x + x**2",
            "y ~ x + x^2",
            "y ~ a/b",
            "y ~ g + (x)**3",
            "y ~ log(x)^2",
            "y ~ x*x",
            "y ~ x + x:x",
        ),
        *("y ~ a - b", "y ~ -a", "y ~ x/2", "y ~ 2*x", "y ~ 1/x", "y ~ x + 2", "y ~ (a + b)/x", "y ~ I(x^2)"),
        *("y/b ~ x", "y - b ~ x", "y**2 ~ x", "y*b ~ x", "y + b ~ x", "y ~ x**0.5", "y ~ x**-1", "y ~ a/g"),
        *("y ~ (x - 1)**2", "y ~ (x + 1)**2", "y ~ (x - 1):a", "y ~ x > 2", "y ~ x*1", "y ~ (a + b)**x"),
    ],
)
def test_arithmetic_outside_i_is_refused(frame, formula):
    with pytest.raises(ValueError, match=r"I\("):
        jaxreg.fit(formula, frame)


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("a + b", "has the form"),
        ("", "has the form"),
        ("y ~ a +", "Cannot read"),
        ("y ~ a | g | h", "follow one bar"),
        ("y ~ two words", "backticks"),
        ("y ~ y + a", "both sides"),
        ("y ~ aa", "missing column 'aa'. Did you mean 'a'"),
        ("y ~ I(x - x.mean())", "not allowed"),
        ("y ~ I(x - np.mean(x))", "not allowed"),
        ("y ~ open('notes.txt')", "not allowed"),
        ("y ~ factor(a)", r"write C\(column\)"),
        ("y ~ as.factor(a)", r"write C\(column\)"),
        ("y ~ I(0 < x < 1)", "each in brackets"),
        ("y ~ I(x > 0 & a > 0)", "each in brackets"),
        ("y ~ log(offset(x))", "a term of its own"),
        ("y ~ np.log(x, b)", "log takes 1 argument"),
        ("y ~ log(a)", r"NaN in row \d+, column 0 \('log\(a\)'\)"),
        ("log(a) ~ x", r"log\(a\) has NaN in row"),
        ("y ~ log(g)", "'g' must hold numbers"),
        ("y ~ I(g == 'z')", "no row has the label 'z'"),
        ("y ~ C(g, Treatment('z'))", "reference must be one of 'u', 'v' and 'w'"),
        ("y ~ bs(x, df=1e9)", "df must be a whole number"),
        ("y ~ (a + b + x)**40", "limit is 20,000"),
        ("h ~ x", r"as in I\(h == 'yes'\)"),
    ],
)
def test_other_mistakes_are_named(frame, formula, words):
    with pytest.raises(ValueError, match=words):
        jaxreg.fit(formula, frame)


def test_integer_arithmetic_cannot_wrap():
    frame = pd.DataFrame({"year": np.int32([2016, 2017, 2018]), "n": np.int32([2e9, 1e9, 2e9])})
    for formula in ("y ~ I(year**3) - 1", "y ~ year:n - 1"):
        y = frame.year.astype(float) ** 3 if "I" in formula else frame.year.astype(float) * frame.n
        assert_allclose(jaxreg.fit(formula, frame.assign(y=y)).coef, [1])


def test_a_long_formula_and_a_dot_beside_named_weights(rng):
    frame = pd.DataFrame(rng.random((1300, 1201))).add_prefix("c")
    assert len(jaxreg.fit("c0 ~ " + " + ".join(frame.columns[1:]), frame).params) == 1201
    assert jaxreg.fit("c0 ~ .", frame.iloc[:, :4], weights="c1", offset="c3").names == ["intercept", "c2"]


def assert_agrees(fit, peer, frame, kinds=("HC3",)):
    order = [list(peer.params.index).index(name.replace("intercept", "Intercept")) for name in fit.names]
    assert len(order) == len(peer.params) and fit.n_rows == peer.nobs
    assert_allclose(fit.params, peer.params.iloc[order], rtol=1e-7)
    assert_allclose(fit.stderr(), peer.bse.iloc[order], rtol=1e-6)
    assert_allclose(fit.predict(frame[:20]), peer.predict(frame[:20]), rtol=1e-8)
    for kind in kinds:
        assert_allclose(fit.stderr(kind), getattr(peer, f"{kind}_se").iloc[order], rtol=1e-6)
        assert fit.r2 == pytest.approx(peer.rsquared)


def test_housing_matches_statsmodels(reference_data):
    frame = pd.read_csv(reference_data / "housing.csv")
    formula = "np.log(median_house_value) ~ median_income*ocean_proximity + I(total_bedrooms / households)"
    with pytest.raises(ValueError, match="207 in 'total_bedrooms'"):
        jaxreg.fit(formula, frame)
    assert_agrees(jaxreg.fit(formula, frame, missing="drop"), smf.ols(formula, frame).fit(), frame)


def test_diamonds_match_statsmodels(reference_data):
    frame, formula = pd.read_csv(reference_data / "diamonds.csv"), "price ~ carat*cut + color + clarity"
    assert_agrees(jaxreg.fit(formula, frame), smf.ols(formula, frame).fit(), frame)
    assert_allclose(jaxreg.fit("price ~ carat", frame).params, [-2256.361, 7756.426], atol=1e-3)


def test_wine_matches_statsmodels(reference_data):
    frame = pd.read_csv(reference_data / "winequality-red.csv", sep=";")
    peer = sm.OLS(frame.quality, frame.drop(columns="quality").assign(Intercept=1.0)).fit()
    assert_allclose(jaxreg.fit("quality ~ .", frame).params, np.roll(peer.params, 1), rtol=1e-7)
    terms, good = "alcohol + Q('volatile acidity')", frame.assign(good=(frame.quality > 5) * 1)
    fit = jaxreg.fit(f"I(quality > 5) ~ {terms}", frame, loss=losses.logistic)
    assert_agrees(fit, smf.logit(f"good ~ {terms}", good).fit(disp=0), frame, kinds=())


def test_auto_mpg_matches_statsmodels(reference_data):
    names = [
        "mpg",
        "cylinders",
        "displacement",
        "horsepower",
        "weight",
        "acceleration",
        "year",
        "origin",
        "name",
    ]
    options = {"sep": r"\s+", "names": names}
    with pytest.raises(ValueError, match=r"'horsepower' holds numbers as text, such as '\?' in row 32"):
        jaxreg.fit("mpg ~ .", pd.read_csv(reference_data / "auto-mpg.data", **options))
    frame = pd.read_csv(reference_data / "auto-mpg.data", na_values="?", **options)
    with pytest.raises(ValueError, match="'name' looks like an identifier"):
        jaxreg.fit("mpg ~ .", frame, missing="drop")
    assert_allclose(
        jaxreg.fit("mpg ~ . - name", frame, missing="drop").params[:3],
        [-17.218435, -0.493376, 0.019896],
        atol=1e-6,
    )
    formula = "mpg ~ horsepower + I(horsepower ** 2) + C(origin) + year"
    assert_agrees(jaxreg.fit(formula, frame, missing="drop"), smf.ols(formula, frame).fit(), frame)
