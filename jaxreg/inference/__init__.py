"""Standard errors, intervals, tests, summaries and diagnostic plots of a fit."""

from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.diagnostics.figures import Figures
from jaxreg.inference.methods import Errors, ScalarErrors
from jaxreg.inference.reports.summary import Summary
from jaxreg.inference.testing.hypotheses import WaldTest

__all__ = ["Errors", "Figures", "NoErrorsError", "ScalarErrors", "Summary", "WaldTest"]
