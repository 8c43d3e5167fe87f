"""The ways to find big-M constants, by name."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from lyapcert.adapters import highs
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, LyapcertError
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import interval_bounds
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.builder import Bounder, ProgramBuilder, Tightener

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


@dataclass(frozen=True)
class BigM:
    """A method's name, and what it adds to the interval bounds that every program has."""

    name: str
    bounder: Bounder | None
    tightener: Tightener | None

    def builder(self) -> ProgramBuilder:
        """Return an empty program that finds its constants this way."""
        return ProgramBuilder(self.bounder, self.tightener)


def big_m(method: str, units: int, budget: Budget) -> BigM:
    """Return the method of that name, or for "auto" the best for a program of `units` units."""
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
    method: str, budget: Budget, graph: Graph, boxes: Sequence[Box], *, optional: bool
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
