"""The figure of a race between solvers."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np


def gaps(runs: Mapping[str, tuple[np.ndarray, np.ndarray]], ax: Any = None) -> Any:
    """Each run's `(steps, gaps)` on logarithmic axes."""
    ax = ax or plt.subplots(figsize=(6.4, 4), layout="constrained")[1]
    every = np.concatenate([gap for _, gap in runs.values()])
    floor = every[every > 0].min() if np.any(every > 0) else 1e-16
    lines = [ax.plot(steps, np.maximum(gap, floor))[0] for steps, gap in runs.values()]
    ax.set_yscale("log")
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set(xlabel="step", ylabel="objective above the optimum", xlim=(0, None))
    ax.grid(alpha=0.3)
    for text in ax.legend(lines, [str(name) for name in runs]).get_texts():
        text.set_parse_math(False)
    return ax
