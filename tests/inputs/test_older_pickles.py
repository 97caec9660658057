"""Fits and estimators that release 0.2.0 pickled open, though their classes have moved since."""

import subprocess
import sys
from pathlib import Path

PICKLE = Path(__file__).with_name("saved_by_0_2_0") / "fits.pickle"
# In a process that has not imported jaxreg, as when a server loads a model.
CHECK = """
import pickle, sys, warnings
import numpy as np

warnings.simplefilter("ignore")  # scikit-learn warns of another version of its own.
with open(sys.argv[1], "rb") as file:
    old = pickle.load(file)
for name, fit in old["fits"].items():
    for one in (fit, pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(one.predict(old["X"]), old["predictions"][name], rtol=1e-12)
classifier = old["fits"]["classifier"]
labels = old["predictions"]["classifier"]
assert classifier.fit(old["X"], labels).score(old["X"], labels) > 0.8
"""


def test_they_predict_as_they_did_and_an_estimator_fits_again():
    subprocess.run([sys.executable, "-c", CHECK, PICKLE], check=True, cwd=Path(__file__).parents[2])
