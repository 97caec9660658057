import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxreg

CODES, Y = [0, 1, 2, 0, 1, 2], [1, 9, 2, 3, 7, 4]


def dictionary(entries, codes=CODES):
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), entries)


HOLDERS = {
    "array": lambda array: {"g": array},
    "chunks": lambda array: {"g": pa.chunked_array([array[:2], array[2:]])},
    "table": lambda array: pa.table({"g": array}),
    "pandas on arrow": lambda array: pa.table({"g": array}).to_pandas(types_mapper=pd.ArrowDtype),
    "series on arrow": lambda array: {"g": pd.Series(pd.arrays.ArrowExtensionArray(array))},
    "extension array": lambda array: {"g": pd.arrays.ArrowExtensionArray(array)},
}


@pytest.mark.parametrize(
    "X",
    [
        *(hold(dictionary([30, 10, 20])) for hold in HOLDERS.values()),
        {"g": pd.Categorical.from_codes(CODES, [30, 10, 20])},
        {"g": pd.CategoricalIndex(pd.Categorical.from_codes(CODES, [30, 10, 20]))},
    ],
    ids=[*HOLDERS, "categorical", "categorical index"],
)
def test_declared_integers_are_levels_in_their_order(X):
    fit = jaxreg.fit(X, Y)
    assert fit.names == ["intercept", "g[T.10]", "g[T.20]"]
    assert_allclose(fit.predict(X), [2, 8, 3] * 2)
    assert_allclose(fit.predict({"g": [20]}), [3])
    assert_allclose(jaxreg.fit(X["g"], Y).params, fit.params)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("entries", [["b", None, "a"], [7, None, 5], [7.0, np.nan, 5.0]], ids=str)
def test_a_null_is_missing_in_the_dictionary_or_among_the_codes(hold, entries):
    X = hold(dictionary(entries, [0, 1, 2, 0, None, 2]))
    with pytest.raises(ValueError, match="2 in 'g'; the first is in row 1"):
        jaxreg.fit(X, Y)
    fit = jaxreg.fit(X, Y, missing="drop")
    assert fit.names == ["intercept", f"g[T.{entries[2]}]"]
    assert_allclose(fit.params, [2, 1])


def test_a_label_that_dictionaries_repeat_is_one_level():
    chunks = [dictionary(["b", "a", "b"], [0, 1, 2]), dictionary(["a", "b"], [1, 0, 1])]
    assert_allclose(jaxreg.fit({"g": pa.chunked_array(chunks)}, Y).params, [2.5, 5.5])
