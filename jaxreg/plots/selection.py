"""The figures of model selection. Each takes a result and an optional `ax`, and returns the axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.plots.axes import axes, name_lines

_MOST_NAMED = 10  # The colours run out after this many.
_WIDE_RANGE = 10  # Errors that span more than this factor get a logarithmic axis.


def path_scores(path: Any, ax: Any = None) -> Any:
    """The held-out score against the strength, with the two choices marked."""
    ax, order = axes(ax), np.argsort(path.strengths)
    _band(ax, path.strengths[order], path.cv_error[order], path.cv_stderr[order], marker="")
    _strength_axis(ax, path)
    ax.set_ylabel(path.metric, parse_math=False)
    ax.legend()
    return ax


def path_coefs(path: Any, ax: Any = None) -> Any:
    """Each coefficient against the strength, as a share of its largest size. The longest-lived are named."""
    ax, order = axes(ax), np.argsort(path.strengths)
    coefs, names = path.coefs.reshape(len(order), -1), path.names
    if path.coefs.ndim == 3:
        names = [f"{predictor}: {name}" for predictor in path.classes for name in names]
    sizes = np.abs(coefs).max(axis=0)
    shares = coefs[order] / np.where(sizes > 0, sizes, 1)
    ranked = np.argsort(-np.abs(shares).sum(axis=0))
    others = ranked[_MOST_NAMED : np.count_nonzero(sizes) + 1]  # One line serves all that stay at zero.
    ax.plot(path.strengths[order], shares[:, others], color="0.8", linewidth=0.7)
    lines = ax.plot(path.strengths[order], shares[:, ranked[:_MOST_NAMED]])
    _strength_axis(ax, path)
    ax.set_ylabel("coefficient / its largest size")
    shown = [names[j] for j in ranked[:_MOST_NAMED]]
    name_lines(ax, lines, shown, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def validation_curve(curve: Any, ax: Any = None) -> Any:
    """The training and held-out scores of each candidate."""
    ax = axes(ax)
    places = _candidate_axis(ax, curve.candidates, curve.labels)
    _scores(ax, places, curve)
    ax.axvline(places[curve.best_index], color="0.3", linestyle="--", linewidth=1, label="best")
    ax.legend()
    return ax


def learning_curve(curve: Any, ax: Any = None) -> Any:
    """The training and held-out scores against the number of training rows."""
    ax = axes(ax)
    _scores(ax, curve.sizes, curve)
    ax.set(xscale="log", xlabel="training rows")
    ticks = curve.sizes[:: -(-len(curve.sizes) // 8)]
    ax.set_xticks(ticks, [f"{size:,}" for size in ticks])
    ax.set_xticks([], minor=True)
    ax.legend()
    return ax


def bias_variance(parts: Any, ax: Any = None) -> Any:
    """Bias², variance, noise and their sum, for each candidate."""
    ax = axes(ax)
    places = _candidate_axis(ax, parts.candidates, parts.labels)
    ax.plot(places, parts.error, "o-", color="0.15", markersize=4, label="error")
    ax.plot(places, parts.bias_squared, "o-", markersize=4, label="bias²")
    ax.plot(places, parts.variance, "o-", markersize=4, label="variance")
    ax.axhline(parts.noise, color="0.5", linestyle=":", label="noise")
    ax.set_yscale("symlog", linthresh=max(parts.error.min(), 1e-300) / 10, linscale=0.5)
    ax.set(ylabel="squared error", ylim=(0, None))
    ax.legend()
    return ax


def _band(ax: Any, x: np.ndarray, mean: np.ndarray, stderr: np.ndarray, marker: str = "o") -> None:
    (line,) = ax.plot(x, mean, marker=marker, markersize=4, label="held out")
    # One wild fold makes the standard error as large as the mean, which a logarithmic axis cannot show.
    low = np.where(mean > 0, np.maximum(mean - stderr, mean / 3), mean - stderr)
    ax.fill_between(x, low, mean + stderr, color=line.get_color(), alpha=0.2, linewidth=0)


def _scores(ax: Any, x: np.ndarray, curve: Any) -> None:
    order, both = np.argsort(x), np.append(curve.validation, curve.training)
    _band(ax, x[order], curve.validation[order], curve.stderr[order])
    ax.plot(x[order], curve.training[order], "o-", markersize=4, label="training")
    ax.set_ylabel(curve.metric, parse_math=False)
    is_error = both.min() >= 0 and curve.metric != "r2"
    if is_error and curve.validation.max() > _WIDE_RANGE * curve.validation.min() > 0:
        ax.set_yscale("log")
        ax.set_ylim(bottom=max(both.min(), curve.validation.min() / 100) / 1.5)


def _strength_axis(ax: Any, path: Any) -> None:
    positive = path.strengths[path.strengths > 0]
    if len(positive) == len(path.strengths):
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=positive.min(initial=1))
    ax.set_xlabel("strength")
    if path.best_strength is None:
        return
    ax.axvline(path.best_strength, color="0.3", linestyle="--", linewidth=1, label="best")
    ax.axvline(
        path.one_se_strength, color="0.3", linestyle=":", linewidth=1, label="within one standard error"
    )


def _candidate_axis(ax: Any, candidates: Sequence[dict[str, Any]], labels: Sequence[str]) -> np.ndarray:
    """Where each candidate stands: at its degree if that is all that varies, and otherwise in a row."""
    if all(list(each) == ["degree"] and each["degree"] is not None for each in candidates):
        ax.set_xlabel("degree")
        ax.xaxis.get_major_locator().set_params(integer=True)
        return np.array([each["degree"] for each in candidates])
    step = -(-len(labels) // 20)
    ax.set_xticks(range(0, len(labels), step), labels[::step], rotation=30, ha="right", parse_math=False)
    return np.arange(len(labels))
