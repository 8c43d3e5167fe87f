"""Stability proofs, repair and synthesis for neural Lyapunov functions."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lyapcert.optional import explaining_missing_packages

if TYPE_CHECKING:
    from lyapcert.core.errors import InputError as InputError
    from lyapcert.core.errors import LyapcertError as LyapcertError
    from lyapcert.core.result import Result as Result
    from lyapcert.core.result import Verdict as Verdict
    from lyapcert.milp import MILP as MILP
    from lyapcert.problem import Problem as Problem
    from lyapcert.training.hook import attach as attach
    from lyapcert.training.loss import LyapunovLoss as LyapunovLoss
    from lyapcert.training.margin import MarginLoss as MarginLoss
    from lyapcert.training.modules import to_module as to_module
    from lyapcert.verbs.attraction import attraction as attraction
    from lyapcert.verbs.bound import bound as bound
    from lyapcert.verbs.check import check as check
    from lyapcert.verbs.encode import encode as encode
    from lyapcert.verbs.equilibrium import equilibrium as equilibrium
    from lyapcert.verbs.export import export as export
    from lyapcert.verbs.finetune import finetune as finetune
    from lyapcert.verbs.lipschitz import certified_radii as certified_radii
    from lyapcert.verbs.lipschitz import incremental_constraint as incremental_constraint
    from lyapcert.verbs.lipschitz import lipschitz as lipschitz
    from lyapcert.verbs.reach import reach as reach
    from lyapcert.verbs.reach import reach_black_box as reach_black_box
    from lyapcert.verbs.synthesize import synthesize as synthesize
    from lyapcert.verbs.verify import verify as verify
    from lyapcert.verbs.vnnlib import vnnlib as vnnlib

# Or onnxruntime, which checks every imported model, would report each one to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each name is imported on first use, so that nobody waits for torch or a solver they do not call.
_HOMES = {
    "InputError": "core.errors",
    "LyapcertError": "core.errors",
    "LyapunovLoss": "training.loss",
    "MILP": "milp",
    "MarginLoss": "training.margin",
    "Problem": "problem",
    "Result": "core.result",
    "Verdict": "core.result",
    "attach": "training.hook",
    "attraction": "verbs.attraction",
    "bound": "verbs.bound",
    "certified_radii": "verbs.lipschitz",
    "check": "verbs.check",
    "encode": "verbs.encode",
    "equilibrium": "verbs.equilibrium",
    "export": "verbs.export",
    "finetune": "verbs.finetune",
    "incremental_constraint": "verbs.lipschitz",
    "lipschitz": "verbs.lipschitz",
    "reach": "verbs.reach",
    "reach_black_box": "verbs.reach",
    "synthesize": "verbs.synthesize",
    "to_module": "training.modules",
    "verify": "verbs.verify",
    "vnnlib": "verbs.vnnlib",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explaining_missing_packages():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
