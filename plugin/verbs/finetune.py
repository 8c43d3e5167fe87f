"""`lyapcert.finetune`."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from lyapcert.adapters.networks import cross_check_loop, is_module
from lyapcert.analyses.training.cegis import Trained
from lyapcert.analyses.training.design import Movement, movement
from lyapcert.analyses.training.growth.repair import needs_descent, train_to_proof
from lyapcert.analyses.training.repair import repair
from lyapcert.analyses.verification.analysis import conclude
from lyapcert.certificates import with_certificate_of_models
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Verdict
from lyapcert.inputs import (
    STABILITY,
    NetworkLike,
    PathLike,
    ProblemLike,
    load_network,
    load_problem,
)
from lyapcert.outputs import Destination, TrainingResult, proved_fields
from lyapcert.session import Progress, checked_seed, session, verb
from lyapcert.verbs.verify import checked_level

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True, eq=False)
class Repair(TrainingResult):
    """The answer of `finetune`: proved or unknown, never refuted.

    Attributes:
        moved, controller_moved: How far V and the controller are from the originals.
        model, controller_model: The tuned networks.
        module: For a torch module, a tuned copy, unless it derives its weights from other tensors.
    """

    moved: Movement
    controller_moved: Movement | None = None
    model: onnx.ModelProto = field(metadata=HIDDEN, repr=False)
    controller_model: onnx.ModelProto | None = field(default=None, metadata=HIDDEN, repr=False)
    module: torch.nn.Module | None = field(default=None, metadata=HIDDEN, repr=False)


@verb
def finetune(
    problem: ProblemLike,
    network: NetworkLike,
    *,
    output: PathLike | None = None,
    level: float | None = None,
    controller_out: PathLike | None = None,
    certificate: PathLike | None = None,
    seed: int = 0,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Repair:
    """Change the weights of `network`, as little as can be, until it is proved for `problem`.

    Args:
        output: The ONNX file to write. Without a proof, NAME.unproved.onnx is written instead.
        level: Ask only for what `verify` asks at this level.
        controller_out: Tune the problem's controller too, and write it here.
        certificate: If proved, the file to write the proof to, for `check`.
        seed: The same seed gives the same networks.
    """
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem, STABILITY | {"disturbance", "ranges"})
        original = load_network(network, system.states)
        cross_check_loop(system, original)
        destination = Destination.checked(
            output, controller_out, problem=system, inputs=(original,), certificate=certificate
        )
        train = repair
        if needs_descent(system, level := checked_level(level), original):
            train = partial(train_to_proof, level=level)
        tuned = controller_out is not None
        trained = train(system, original, budget, seed=checked_seed(seed), tune_controller=tuned)
        written = destination.write(trained.network, trained.controller, trained.proved)
        moves = _moves(system, original, trained)
        findings, headline = _findings(system, trained, budget)
        remarks = [move.describe(name) for name, move in moves.items()]
        result = Repair(
            summary="\n".join([headline, *remarks, *written.remarks]),
            moved=moves["V"],
            controller_moved=moves.get("The controller"),
            module=_tuned_module(network, trained.network),
            **findings,
            **vars(written),
        )
        return with_certificate_of_models(result, certificate, system, budget)


def _moves(problem: Problem, original: Network, trained: Trained) -> dict[str, Movement]:
    moves = {"V": movement(problem, original, trained.network)}
    if problem.controller is not None and trained.controller is not None:
        moves["The controller"] = movement(problem, problem.controller.network, trained.controller)
    return moves


def _findings(problem: Problem, trained: Trained, budget: Budget) -> tuple[dict[str, Any], str]:
    """Return the fields that depend on the verdict, and the first lines of the summary."""
    if (proof := trained.verification) is not None:
        return proved_fields(proof := conclude(proof, budget)), proof.summary
    if budget.expired:
        reason, advice = budget.reason, "Allow more time, or go on from the unproved network."
    else:
        reason, advice = "training stalled from every start", _when_stalled(problem, trained)
    headline = f"No network was proved: {reason}."
    if trained.violation <= 0:
        headline += " The best one has no known violation."
    elif np.isfinite(trained.violation):
        headline += f" The best one has a relative violation of {trained.violation:.3g}."
    return {"verdict": Verdict.UNKNOWN, "advice": advice, "violation": trained.violation}, headline


def _when_stalled(problem: Problem, trained: Trained) -> str:
    options = ["another --seed", "a smaller eps1 or eps2"]
    if problem.region is not None:
        options.append("a smaller region or --level")
    if problem.controller is not None and trained.controller is None:
        options.append("--controller-out")
    return (
        f"Try {', '.join(options)}, or `lyapcert synthesize`, which chooses its own network and "
        "looks for evidence that the system is unstable."
    )


def _tuned_module(source: NetworkLike, network: Network) -> torch.nn.Module | None:
    if not is_module(source):
        return None
    from lyapcert.adapters.torch.reader import Mirror

    attributes = (value for part in source.modules() for value in vars(part).values())
    if any(getattr(value, "grad_fn", None) for value in attributes):
        return None  # torch cannot copy such a module.
    module = copy.deepcopy(source)
    mirror = Mirror(module, network.graph.inputs)
    mirror.read().write(network.parameters)
    return module if np.array_equal(mirror.read().parameters, network.parameters) else None
