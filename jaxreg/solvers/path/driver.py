"""Follow the paths of several training sets on all cores, in teams that share passes over the table."""

from collections.abc import Sequence
from threading import Event

import numpy as np

from jaxreg.rows.threads import one_blas_thread, parallel_map
from jaxreg.runtime import own_settings
from jaxreg.solvers.path.follower import Follower, PathProblem

_TEAM = 3  # More would save little of a pass, and each holds a copy of its working set.
_THREADED_CELLS = 2**18  # On fewer, threads would only wait for Python's lock.


def follow_paths(paths: Sequence[PathProblem]) -> list[np.ndarray]:
    """Fill in each path's `params`, from the first strength on for as long as they pass the optimality test.

    Returns, for each path, whether each of those is the minimiser of least norm, as far as was checked.
    """
    is_abandoned = Event()

    def follow(team: Sequence[PathProblem]) -> list[np.ndarray]:
        with own_settings():
            followers = [Follower(path) for path in team]
            while (
                going := [each for each in followers if not each.is_finished]
            ) and not is_abandoned.is_set():
                _take_turn(going)
        return [each.is_least[: each.done] for each in followers]

    table = paths[0].table
    size = _TEAM if table.is_wide and all(path.table is table for path in paths) else 1
    teams = [paths[first : first + size] for first in range(0, len(paths), size)]
    if table.n_cells < _THREADED_CELLS:
        with one_blas_thread():
            return [found for team in teams for found in follow(team)]
    # The last path is that of all rows, which takes longest and so should start first.
    with parallel_map(follow, teams[::-1]) as results:
        try:
            return [found for team in list(results)[::-1] for found in team]
        finally:
            is_abandoned.set()  # After an interrupt, the threads must not run on to the end.


def _take_turn(followers: list[Follower]) -> None:
    """A window for each, and one matrix product that checks them all."""
    table = followers[0].path.table
    found = [follower.advance() for follower in followers]
    ends = np.cumsum([len(scores) for scores in found])
    spread = np.zeros((ends[-1], found[0].shape[1], len(table)))
    for follower, scores, end in zip(followers, found, ends, strict=True):
        spread[end - len(scores) : end, :, follower.path.rows] = scores
    for follower, products in zip(followers, np.split(table.products(spread), ends[:-1]), strict=True):
        follower.check(products)
