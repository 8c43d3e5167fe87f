"""The ways to find big-M constants, by name."""

import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from lyapcert.adapters import highs
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, LyapcertError
from lyapcert.encoders.milp.builder import Bounder, ProgramBuilder, Tightener

_LIRPA = ("ibp", "crown", "alpha-crown")
METHODS = ("auto", "interval", "lp", *_LIRPA, *(f"{name}+lp" for name in _LIRPA))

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
    if method == "auto":
        method = _worthwhile(units)
    propagation, bounder = method.removesuffix("+lp"), None
    if propagation in _LIRPA:
        if not _lirpa_installed():
            raise LyapcertError(
                f"{method} bounds need auto_LiRPA and torch. Use --bounds lp, or run: pip install "
                "torch appdirs packaging setuptools && pip install --no-deps auto_LiRPA"
            )
        from lyapcert.adapters.lirpa import graph_bounds

        bounder = partial(graph_bounds, method=propagation, threads=budget.threads)
    tightener = partial(highs.ranges, budget=budget) if method.endswith("lp") else None
    return BigM(method, bounder, tightener)


def _worthwhile(units: int) -> str:
    least = _UNITS_WORTH_CROWN if "torch" in sys.modules else _UNITS_WORTH_IMPORTING_TORCH
    crown = least <= units <= _MOST_UNITS_FOR_CROWN and _lirpa_installed()
    if units <= _MOST_UNITS_FOR_LP:
        return "crown+lp" if crown else "lp"
    return "crown" if crown else "interval"


def _lirpa_installed() -> bool:
    return all(find_spec(name) for name in ("torch", "auto_LiRPA", "appdirs"))
