"""`Kinked`: a function of a vector, evaluated exactly or with a width at each of its kinks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon, is_traced
from jaxreg.jaxprs import Traced, Walker, bind, bind_whole
from jaxreg.runtime import using_xla
from jaxreg.smoothing import formulas
from jaxreg.smoothing.sites import ORDERINGS, ROOTS, SWITCHES, Site, Sites, flattened, ordered_axes, sites_of
from jaxreg.tracing import Program, compiled

_TRIAL_SIZES = np.logspace(-15, 15, 121)  # A switch may lie at any distance from zero.
_BRANCH_ROUNDING = 16  # In rounding units.
_OFF_ZERO = 0.4  # As a power of the least float: a number that changes no value, and has a square.


class Switches(NamedTuple):
    """What trials showed of the switches, with an entry for each width."""

    sense: Array
    """1 where the switch always takes the greater branch, -1 the lesser, and otherwise 0."""
    low: Array
    high: Array
    """The two values of a mask."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kinked:
    """A pytree whose leaves are the numbers that the function closes over."""

    program: Program = field(metadata={"static": True})
    constants: tuple[Array, ...]
    switches: Switches | None = None

    @classmethod
    def of(cls, fn: Callable[[Array], Array], like: Any, on_host: bool = True) -> "Kinked":
        """The scalar function as it behaves now on vectors like this one."""
        program, constants = flattened(fn, like)
        # The result outlives this moment, and the user may write to these arrays later.
        found = cls(program, tuple(c if is_traced(c) else np.array(c) for c in constants))
        if not found.sites.has_switches:
            return found
        if not on_host:
            return replace(found, switches=_tried(jax.lax.stop_gradient(found)))
        with using_xla():
            return replace(found, switches=jax.tree.map(np.asarray, compiled(_tried, found)(found)))

    @property
    def sites(self) -> Sites:
        return sites_of(self.program.jaxpr)

    @property
    def n_widths(self) -> int:
        return self.sites.n_widths

    @property
    def footprint(self) -> int:
        """About the size of the largest array in a smoothed evaluation."""
        size = Traced(self.program.jaxpr).footprint()[0]
        return size**2 if any(eqn.primitive.name == "sort" for eqn in self.program.jaxpr.eqns) else size

    def exact(self, point: Array) -> Array:
        return _Interpreter(self).value(point)

    def smoothed(self, point: Array, widths: Array) -> Array:
        # Guards such as `where(squares > 0, sqrt(squares), 0)` would bypass the smoothing at exactly zero.
        nudge = jnp.finfo(point.dtype).tiny ** _OFF_ZERO * jnp.linspace(1, 2, len(point), dtype=point.dtype)
        return _Smoother(self, widths).value(point + nudge if self.sites.has_switches else point)


class _Interpreter(Walker):
    def __init__(self, function: Kinked) -> None:
        self.function, self.sites = function, function.sites.by_result

    def value(self, point: Array) -> Array:
        return jnp.asarray(self.run(Traced(self.function.program.jaxpr, self.function.constants), [point])[0])

    def equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "stop_gradient":
            return operands
        site = self.sites.get(eqn.outvars[0]) if eqn.outvars else None
        return bind_whole(eqn, operands) if site is None else self.site(eqn, site, operands)

    def site(self, eqn: Any, site: Site, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name not in ROOTS:
            return bind(eqn, operands)
        # At zero, a norm then has the subgradient zero in place of NaN.
        is_zero = operands[0] == 0
        return [jnp.where(is_zero, 0, bind(eqn, [jnp.where(is_zero, 1, operands[0]), *operands[1:]])[0])]


class _Smoother(_Interpreter):
    def __init__(self, function: Kinked, widths: Array) -> None:
        super().__init__(function)
        self.widths = widths

    def site(self, eqn: Any, site: Site, operands: list[Any]) -> list[Any]:
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        width = self.widths[site.span].reshape(site.shape).astype(dtype)
        if name in ORDERINGS:
            return [_ordering(eqn, operands[0], width).astype(dtype), *bind(eqn, operands)[1:]]
        if name in SWITCHES:
            value = self._switch(eqn, site, operands, width)
        elif name in ROOTS:
            value = formulas.root(operands[0], 0.5 if name == "sqrt" else float(operands[1]), width)
        elif name == "abs":
            value = _absolute(operands[0], width)
        elif name == "clamp":
            low, inner, high = operands
            value = formulas.minimum(formulas.maximum(inner, low, width), high, width)
        else:
            value = (formulas.maximum if name == "max" else formulas.minimum)(*operands, width)  # type: ignore[call-arg]
        return [value.astype(dtype)]

    def _switch(self, eqn: Any, site: Site, operands: list[Any], width: Array) -> Array:
        """As a maximum or a minimum where it is one. Elsewhere its branches may well meet smoothly."""
        assert self.function.switches is not None
        sense, low, high = (part[site.span].reshape(site.shape) for part in self.function.switches)
        if eqn.primitive.name == "mul":
            branches = [end * operands[1 - site.mask] for end in (low, high)]
        else:
            branches = operands[1:]
        first, second = (sense * jnp.where(sense == 0, 0, branch) for branch in branches)
        return jnp.where(sense == 0, bind(eqn, operands)[0], sense * formulas.maximum(first, second, width))


def _absolute(value: Array, width: Array) -> Array:
    if jnp.iscomplexobj(value):
        return formulas.root(value.real**2 + value.imag**2, 0.5, width)
    return formulas.maximum(value, -value, width)


def _ordering(eqn: Any, values: Array, width: Array) -> Array:
    name, axes = eqn.primitive.name, ordered_axes(eqn)
    rows = jnp.moveaxis(values, axes, range(-len(axes), 0)).reshape(*width.shape, -1)
    if name == "reduce_max":
        return formulas.largest(rows, 1, width)[..., 0]
    if name == "reduce_min":
        return -formulas.largest(-rows, 1, width)[..., 0]
    if name == "top_k":
        return jnp.moveaxis(formulas.largest(rows, eqn.params["k"], width), -1, axes[0])
    return jnp.moveaxis(formulas.largest(rows, rows.shape[-1], width)[..., ::-1], -1, axes[0])


class _Recorder(_Interpreter):
    """Keeps each switch's result, and either its two branches or its mask and other factor."""

    def __init__(self, function: Kinked) -> None:
        super().__init__(function)
        self.seen: dict[tuple[Site, bool], list[Array]] = {}

    def site(self, eqn: Any, site: Site, operands: list[Any]) -> list[Any]:
        results, name = bind(eqn, operands), eqn.primitive.name
        if name in SWITCHES and results[0].size:
            pair = [operands[site.mask], operands[1 - site.mask]] if name == "mul" else operands[1:]
            self.seen[site, name == "mul"] = [
                jnp.broadcast_to(part, site.shape).ravel() for part in (*results, *pair)
            ]
        return results


def _tried(function: Kinked) -> Switches:
    """Evaluate at points of all sizes, and see which switches always take the greater or lesser branch."""
    like = function.program.jaxpr.invars[0].aval
    points = _TRIAL_SIZES[:, None] * np.random.default_rng(0).standard_normal((len(_TRIAL_SIZES), like.size))

    def record(point: Array) -> dict[tuple[Site, bool], list[Array]]:
        recorder = _Recorder(function)
        recorder.value(point)
        return recorder.seen

    found = jnp.zeros((3, function.n_widths), like.dtype)
    trials = jax.vmap(record)(jnp.asarray(np.vstack([points, -points]), like.dtype))
    for (site, is_product), (taken, first, second) in trials.items():
        low, high = first.min(axis=0), first.max(axis=0)
        if is_product:
            first, second = low * second, high * second
        lead, noise = 2 * taken - first - second, _BRANCH_ROUNDING * epsilon(taken) * abs(taken)
        is_on_branch = ~(jnp.minimum(abs(taken - first), abs(taken - second)) > noise).any(axis=0)
        is_finite = (jnp.isfinite(lead) | ~jnp.isfinite(taken))[abs(np.log(np.tile(_TRIAL_SIZES, 2))) < 1]
        sense = 1.0 * (lead > noise).any(axis=0) - (lead < -noise).any(axis=0)
        sense = jnp.where(is_on_branch & is_finite.all(axis=0), sense, 0)
        ends = [jnp.where(is_product & (sense != 0), end, 0) for end in (low, high)]
        found = found.at[:, site.span].set(jnp.stack([sense, *ends]).astype(like.dtype))
    return Switches(*found)
