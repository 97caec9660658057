import os
from pathlib import Path

import numpy as np
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# The tests' problems are small, so compiling costs far more than running.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# pytest-xdist's workers inherit this. They fill the cores already, and further threads would only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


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
