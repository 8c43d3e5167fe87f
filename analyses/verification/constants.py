"""Finding an eps that works, or the largest one, by a series of decisions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from lyapcert.core.rational import round_down
from lyapcert.core.result import Verdict

_HALVINGS = 4
"""Refutations after which it is time to ask whether any positive eps works."""


@dataclass(frozen=True)
class Trial[Evidence]:
    """One condition, decided at one eps.

    Attributes:
        eps: None stands for the strict inequality at zero, which holds if any positive eps does.
        ratio: If refuted, the largest eps that the counterexample allows.
    """

    eps: float | None
    verdict: Verdict
    evidence: Evidence
    ratio: Fraction | None = None


@dataclass(frozen=True)
class Range[Evidence]:
    """The trial that answers the question, and an eps that fails (inf if none was seen to)."""

    trial: Trial[Evidence]
    upper: float


def find_eps[Evidence](
    attempt: Callable[[float | None], Trial[Evidence]], estimate: float, tolerance: float = math.inf
) -> Range[Evidence]:
    """Prove an eps within a relative `tolerance` of the largest, or show that none is positive.

    `estimate` comes from samples, so it lies a little above the largest. Steps away from it start
    small and grow, until they are those of a bisection. An unknown verdict ends the search.
    """
    step, digits = min(0.5, 0.8 * tolerance), 2 if tolerance > 1 else 6
    proved: Trial[Evidence] | None = None
    eps = _short(estimate * (1 - step), digits) if 0 < estimate < math.inf else None
    lower, upper, failures = 0.0, math.inf, 0
    while True:
        trial = attempt(eps)
        if trial.verdict == Verdict.UNKNOWN:
            return Range(proved or trial, upper)
        if trial.ratio is not None:
            if trial.ratio <= 0:
                return Range(trial, 0.0)
            upper, failures = math.nextafter(round_down(trial.ratio), math.inf), failures + 1
        elif eps is not None:
            proved, lower = trial, eps
        if proved and (tolerance == math.inf or upper <= lower * (1 + tolerance)):
            return Range(proved, upper)
        if upper == math.inf:
            eps = _short(lower * (1 + step), digits) if proved else 1.0
        elif failures == _HALVINGS and not proved and eps is not None:
            eps = None
        else:
            eps = _short(max(upper * (1 - step), 0.5 * (lower + upper)), digits)
        step = min(3 * step, 1.0)


def _short(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
