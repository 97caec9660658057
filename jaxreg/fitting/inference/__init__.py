"""Standard errors, intervals, tests, summaries and diagnostic plots of a fit."""

from jaxreg.fitting.inference.covariance import NoErrorsError
from jaxreg.fitting.inference.figures import Figures
from jaxreg.fitting.inference.hypotheses import WaldTest
from jaxreg.fitting.inference.methods import Errors
from jaxreg.fitting.inference.summary import Summary

__all__ = ["Inference", "NoErrorsError", "Summary", "WaldTest"]


class Inference(Errors, Figures):
    """What `Fit` inherits."""
