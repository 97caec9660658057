"""Standard errors, intervals, tests, summaries and diagnostic plots of a fit."""

from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.figures import Figures
from jaxreg.inference.hypotheses import WaldTest
from jaxreg.inference.methods import Errors, ScalarErrors
from jaxreg.inference.summary import Summary

__all__ = ["Errors", "Figures", "NoErrorsError", "ScalarErrors", "Summary", "WaldTest"]
