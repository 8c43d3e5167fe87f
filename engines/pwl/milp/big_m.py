"""Where big-M constants come from: a method that is named, or bounds that a caller supplies."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from lyapcert.adapters import highs
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, LyapcertError
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import interval_bounds
from lyapcert.core.network import Network
from lyapcert.core.sets import Box
from lyapcert.core.units import Sloped
from lyapcert.encoders.milp.builder import Bounder, ProgramBuilder, Tightener
from lyapcert.encoders.milp.conditions import KinkBounder
from lyapcert.encoders.milp.graph import encodable

_LIRPA = ("ibp", "crown", "alpha-crown")
METHODS = ("auto", "interval", "lp", *_LIRPA, *(f"{name}+lp" for name in _LIRPA))
_REMEDY = (
    "Use --bounds lp, or run: pip install torch appdirs packaging setuptools && "
    "pip install --no-deps auto_LiRPA"
)

# CROWN never beats the LP, but each unit that it fixes saves two LPs, which grow with the program.
_UNITS_WORTH_CROWN = 200
_UNITS_WORTH_IMPORTING_TORCH = 300
_MOST_UNITS_FOR_LP = 500
_MOST_UNITS_FOR_CROWN = 5000
_SAMPLES = 256
_SLACK = 1e-5
"""How far a sample may lie outside, relative to the bounds: they may have come from float32."""


@dataclass(frozen=True)
class BigM:
    """A method's name, and what it adds to the interval bounds that every program has."""

    name: str
    bounder: Bounder | None
    tightener: Tightener | None

    def builder(self) -> ProgramBuilder:
        """Return an empty program that finds its constants this way."""
        return ProgramBuilder(self.bounder, self.tightener)


def big_m(method: str | BigM, units: int, budget: Budget) -> BigM:
    """Return the method of that name, or for "auto" the best for a program of `units` units."""
    if isinstance(method, BigM):
        return method
    if method not in METHODS:
        raise InputError(f"bounds must be one of {', '.join(METHODS)}, not {method!r}.")
    chosen = _worthwhile(units) if method == "auto" else method
    propagation, bounder = chosen.removesuffix("+lp"), None
    if propagation in _LIRPA:
        if fault := _lirpa_fault():
            raise LyapcertError(
                f"{method} bounds need auto_LiRPA and torch, but {fault}. {_REMEDY}"
            )
        bounder = partial(_lirpa_bounds, propagation, budget, optional=method == "auto")
    tightener = partial(highs.ranges, budget=budget) if chosen.endswith("lp") else None
    return BigM(chosen, bounder, tightener)


def _worthwhile(units: int) -> str:
    least = _UNITS_WORTH_CROWN if "torch" in sys.modules else _UNITS_WORTH_IMPORTING_TORCH
    crown = least <= units <= _MOST_UNITS_FOR_CROWN and not _lirpa_fault()
    if units <= _MOST_UNITS_FOR_LP:
        return "crown+lp" if crown else "lp"
    return "crown" if crown else "interval"


def _lirpa_fault() -> str | None:
    """Say why auto_LiRPA cannot be used, if so. A package that is broken may raise anything."""
    if not (find_spec("auto_LiRPA") and find_spec("torch")):
        return "they are not both installed"
    try:
        with import_module("lyapcert.adapters.lirpa").auto_lirpa():
            return None
    except Exception as error:
        return f"importing them raised {error!r}"


def _lirpa_bounds(
    method: str, budget: Budget, graph: Graph[Sloped], boxes: Sequence[Box], *, optional: bool
) -> list[Box]:
    """Return auto_LiRPA's bounds. If it fails where it was `optional`, intervals will do."""
    from lyapcert.adapters.lirpa import graph_bounds

    try:
        return graph_bounds(graph, boxes, method, budget.threads)
    except Exception as error:
        if optional:
            logging.getLogger(__name__).warning("Going on without auto_LiRPA: %r", error)
            return [interval_bounds(graph, box).before for box in boxes]
        if isinstance(error, LyapcertError):
            raise
        raise LyapcertError(f"auto_LiRPA raised {error!r}. Use --bounds lp.") from error


def given_bounds(source: Any, network: Network, states: Box) -> KinkBounder:
    """Return bounds on the inputs of V's bending units, from one of three kinds of `source`.

    It is a list of (lower, upper), one for each layer, that holds over `states`; a function from
    the two ends of any box to such a list; or an auto_LiRPA `BoundedModule` of V.
    """

    def bound(box: Box) -> Box | None:
        if hasattr(source, "compute_bounds"):
            from lyapcert.adapters.lirpa import module_bounds

            layers = module_bounds(source, box)
        elif callable(source):
            layers = source(box.lower.copy(), box.upper.copy())
        elif states.contains(np.array([box.lower, box.upper])).all():
            layers = source
        else:
            return None
        return _checked(_joined(layers), network, box)

    return bound


def given_big_m(source: Any, network: Network, states: Box, equilibrium: Floats) -> BigM:
    """Return the method that applies `given_bounds` to each copy of V inside a query's graph."""
    kinks, lyapunov = given_bounds(source, network, states), encodable(network.graph)
    kinks(states)  # Wrong bounds are refused even if no query has a use for them.

    def bounder(graph: Graph[Sloped], boxes: Sequence[Box]) -> list[Box]:
        found = []
        for box in boxes:
            ranges = interval_bounds(graph, box)
            for signals, shift in _copies(lyapunov, graph, equilibrium):
                read = signals[: lyapunov.inputs]
                lower, upper = (
                    np.where(read < 0, equilibrium, end[read] + shift)
                    for end in (ranges.values.lower, ranges.values.upper)
                )
                if (given := kinks(Box(lower, upper))) is not None:
                    units, known = signals[lyapunov.kink_signals], ranges.before
                    known.lower[units] = np.maximum(known.lower[units], given.lower)
                    known.upper[units] = np.minimum(known.upper[units], given.upper)
            found.append(ranges.before)
        return found

    return BigM("given", bounder, None)


def _copies(
    lyapunov: Graph[Sloped], graph: Graph[Sloped], equilibrium: Floats
) -> Iterator[tuple[Ints, Floats]]:
    """Yield where the signals of V lie in `graph`, or -1, and what to add to the ones it reads.

    Inlining keeps a stage's weight, by which it is known. A copy on directions has lost its biases.
    If it has kept every kink, they all pass through x*, and it is V at x* plus its argument.
    """
    last = max((i for i, stage in enumerate(lyapunov.stages) if stage.bends.any()), default=-1)
    own = lyapunov.stages[: last + 1]
    for start in range(len(graph.stages) - last if own else 0):
        pairs = list(zip(own, graph.stages[start:], strict=False))
        if not all(
            copy.weight is stage.weight
            and copy.unit.gates is None
            and np.array_equal(copy.bends, stage.bends)
            for stage, copy in pairs
        ):
            continue
        signals = np.full(lyapunov.signals, -1)
        first = graph.spans[start].start
        signals[lyapunov.inputs :] = first + np.arange(lyapunov.signals - lyapunov.inputs)
        for stage, copy in pairs:
            signals[stage.reads] = copy.reads
        unbiased = not any(copy.bias.any() for _, copy in pairs)
        yield signals, equilibrium * (unbiased and any(stage.bias.any() for stage in own))


def _joined(layers: Any) -> Box:
    try:
        ends = [np.array([np.ravel(lower), np.ravel(upper)], float) for lower, upper in layers]
        return Box(*np.hstack(ends))
    except (TypeError, ValueError) as error:
        raise InputError(
            "bounds must be the name of a method, a list with a pair of arrays (lower, upper) for "
            "each layer, a function that returns such a list, or an auto_LiRPA BoundedModule."
        ) from error


def _checked(bounds: Box, network: Network, box: Box) -> Box:
    graph = network.graph
    if len(bounds.lower) != graph.kinks:
        raise InputError(
            f"bounds has {len(bounds.lower)} entries, but {network.name} has {graph.kinks} units "
            "that bend. Give bounds on the input of each, layer by layer."
        )
    x = box.sample(np.random.default_rng(0), _SAMPLES)
    z = graph.trace(x)[0][graph.kink_signals].T
    slack = _SLACK * np.abs(z).max(0)
    outside = ~((bounds.lower - slack <= z) & (z <= bounds.upper + slack))
    if outside.any():
        sample, unit = np.argwhere(outside)[0]
        raise InputError(
            f"bounds gives [{bounds.lower[unit]:.6g}, {bounds.upper[unit]:.6g}] for unit {unit} of "
            f"{network.name}, whose input is {z[sample, unit]:.6g} at {x[sample].tolist()}. The "
            "bounds must hold on the whole box."
        )
    return bounds
