"""How a trial ends. A case passes only by returning an `Outcome`; both exceptions fail it."""

from enum import StrEnum


class Outcome(StrEnum):
    OPTIMUM = "optimum"
    """jaxreg converged, and the judge confirmed the minimum."""
    NO_MINIMUM = "no minimum"
    """jaxreg claimed none, and the judge showed that none exists."""
    REFUSED = "refused"
    """jaxreg refused a solver that the docs rule out for this problem."""
    OUT_OF_REACH = "out of reach"
    """jaxreg said that it had not converged, and the judge showed why that is the honest answer."""


class WrongAnswerError(AssertionError):
    """The judge has evidence against jaxreg."""


class UndecidedError(AssertionError):
    """The judge's own methods failed, so the answer is unconfirmed."""


def require(condition, complaint):
    """State conditions so that NaN makes them false."""
    if not condition:
        raise WrongAnswerError(complaint)
