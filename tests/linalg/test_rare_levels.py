import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg import features


def test_a_rare_level_crossed_with_a_curve_aliases_only_its_own_columns(reference_data):
    homes = pd.read_csv(reference_data / "housing.csv").dropna()
    curve, place = features.polynomial(6, "population"), features.identity("ocean_proximity")
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(
            "median_house_value ~ population + ocean_proximity", homes, features=[curve, place, curve * place]
        )
    island = ["ISLAND" in name for name in fit.names]
    assert list(fit.dependent) == np.array(fit.names)[island].tolist()
    assert np.isnan(fit.stderr()).tolist() == island
