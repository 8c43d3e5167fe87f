"""Faults to put into lyapcert, which the campaign must catch. Most are kinds that it once had."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np

from lyapcert.analyses.verification.obligations import Claim
from lyapcert.core.functions import FUNCTIONS
from lyapcert.inputs import load_problem


@dataclass(frozen=True)
class Fault:
    """Wrong values for some names in lyapcert, and where they show soonest.

    Attributes:
        wanted: The features of the loops to draw.
    """

    changes: dict[str, Any]
    route: str
    wanted: tuple[str, ...]

    @contextmanager
    def injected(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, value in self.changes.items():
                stack.enter_context(mock.patch(f"lyapcert.{name}", value))
            yield


def _undisturbed(*arguments: Any) -> Any:
    return replace(load_problem(*arguments).plain, disturbance=None)


def _with_lower_floor(*arguments: Any) -> Claim:
    claim = Claim(*arguments)
    return replace(claim, floor=0.9 * claim.floor)


_LEVEL, _ALONE = "verify --level", "verify --best-rate, without sampling"
_RECENTRED = "piecewise linear", "modes", "no needle", "not disturbance", "not V off centre"
_LAX = {"analyses.system.snapping._ROUNDINGS": 1e15}

FAULTS = {
    "smooth remainders too small": Fault(
        {"engines.search.quadratic.tree.ROUNDOFF": -1e-7},
        _ALONE,
        ("formulas", "needle in plant", "not piecewise linear", "not disturbance"),
    ),
    "no remainder next to x*": Fault(
        {"analyses.local.neighbourhood._SLACK": 1e-9},
        _LEVEL,
        ("formulas", "needle in plant", "not piecewise linear", "not disturbance"),
    ),
    "a drift recentred, and left out of the radius": Fault(
        _LAX
        | {"analyses.verification.guarantees._drift": lambda flow: 0 * flow.motion.astype(float)},
        _LEVEL,
        (*_RECENTRED, "drift"),
    ),
    "a radius 100 times too small": Fault(
        {"analyses.verification.guarantees.round_up": lambda value: float(value) / 100},
        _LEVEL,
        ("piecewise linear", "learned plant", "float32", "not disturbance", "not V off centre"),
    ),
    "the level of the recentred V": Fault(
        _LAX | {"analyses.system.centring.spread": lambda *_: np.zeros(1)},
        _LEVEL,
        (*_RECENTRED[:-1], "V off centre", "no controller"),
    ),
    "the disturbance ignored": Fault(
        {"verbs.verify.load_problem": _undisturbed}, _LEVEL, ("disturbance", "no needle")
    ),
    "tanh read as atan": Fault(
        {
            "adapters.onnx.tape.FUNCTIONS": {**FUNCTIONS, "tanh": FUNCTIONS["atan"]},
            "adapters.onnx.runtime._compare": lambda *_: None,
        },
        "verify",
        ("learned plant", "policy", "not piecewise linear", "not far equilibrium", "no needle"),
    ),
    "the region's walls ignored": Fault(
        {"analyses.verification.analysis.exit_conditions": lambda *_: []},
        _LEVEL,
        ("near wall", "no needle"),
    ),
    "a floor 10% too low": Fault(
        {"analyses.verification.trials.Claim": _with_lower_floor},
        _LEVEL,
        ("disturbance", "no needle"),
    ),
}
