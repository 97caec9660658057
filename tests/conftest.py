import os
from pathlib import Path

import numpy as np
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(scope="session")
def reference_data():
    """The folder of other people's data, which is not part of the project."""
    folder = Path(os.environ.get("JAXREG_REFERENCE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no reference data: set JAXREG_REFERENCE_DATA to its folder")
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)
