"""Stability proofs, repair and synthesis for neural Lyapunov functions."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lyapcert.core.errors import explaining_missing_packages

if TYPE_CHECKING:
    from lyapcert.core.errors import InputError as InputError
    from lyapcert.core.errors import LyapcertError as LyapcertError
    from lyapcert.core.errors import OutputError as OutputError
    from lyapcert.core.result import Result as Result
    from lyapcert.core.result import Verdict as Verdict
    from lyapcert.core.sets import Box as Box
    from lyapcert.core.sets import Polytope as Polytope
    from lyapcert.growing import GrownAttraction as GrownAttraction
    from lyapcert.milp import MILP as MILP
    from lyapcert.problem import Problem as Problem
    from lyapcert.training.hook import attach as attach
    from lyapcert.training.loss import LyapunovLoss as LyapunovLoss
    from lyapcert.training.margin import MarginLoss as MarginLoss
    from lyapcert.training.modules import to_module as to_module
    from lyapcert.verbs.attraction import Attraction as Attraction
    from lyapcert.verbs.attraction import attraction as attraction
    from lyapcert.verbs.bound import Bounds as Bounds
    from lyapcert.verbs.bound import bound as bound
    from lyapcert.verbs.check import Check as Check
    from lyapcert.verbs.check import check as check
    from lyapcert.verbs.encode import encode as encode
    from lyapcert.verbs.equilibrium import Equilibrium as Equilibrium
    from lyapcert.verbs.equilibrium import equilibrium as equilibrium
    from lyapcert.verbs.export import Export as Export
    from lyapcert.verbs.export import export as export
    from lyapcert.verbs.finetune import Repair as Repair
    from lyapcert.verbs.finetune import finetune as finetune
    from lyapcert.verbs.lipschitz import IncrementalConstraint as IncrementalConstraint
    from lyapcert.verbs.lipschitz import Lipschitz as Lipschitz
    from lyapcert.verbs.lipschitz import certified_radii as certified_radii
    from lyapcert.verbs.lipschitz import incremental_constraint as incremental_constraint
    from lyapcert.verbs.lipschitz import lipschitz as lipschitz
    from lyapcert.verbs.reach import Reachability as Reachability
    from lyapcert.verbs.reach import reach as reach
    from lyapcert.verbs.reach import reach_black_box as reach_black_box
    from lyapcert.verbs.synthesize import Synthesis as Synthesis
    from lyapcert.verbs.synthesize import synthesize as synthesize
    from lyapcert.verbs.verify import Verification as Verification
    from lyapcert.verbs.verify import verify as verify
    from lyapcert.verbs.vnnlib import Satisfiability as Satisfiability
    from lyapcert.verbs.vnnlib import Table as Table
    from lyapcert.verbs.vnnlib import vnnlib as vnnlib

# Or onnxruntime, which checks every imported model, would report each one to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each name is imported on first use, so that nobody waits for torch or a solver they do not call.
_HOMES = {
    "Attraction": "verbs.attraction",
    "Bounds": "verbs.bound",
    "Box": "core.sets",
    "Check": "verbs.check",
    "Equilibrium": "verbs.equilibrium",
    "Export": "verbs.export",
    "GrownAttraction": "growing",
    "IncrementalConstraint": "verbs.lipschitz",
    "InputError": "core.errors",
    "Lipschitz": "verbs.lipschitz",
    "LyapcertError": "core.errors",
    "LyapunovLoss": "training.loss",
    "MILP": "milp",
    "MarginLoss": "training.margin",
    "OutputError": "core.errors",
    "Polytope": "core.sets",
    "Problem": "problem",
    "Reachability": "verbs.reach",
    "Repair": "verbs.finetune",
    "Result": "core.result",
    "Satisfiability": "verbs.vnnlib",
    "Synthesis": "verbs.synthesize",
    "Table": "verbs.vnnlib",
    "Verdict": "core.result",
    "Verification": "verbs.verify",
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
