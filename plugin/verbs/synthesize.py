"""`lyapcert.synthesize`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import onnx

from lyapcert.adapters.networks import cross_check_loop
from lyapcert.analyses.instability.orbits import Evidence
from lyapcert.analyses.training import strategy
from lyapcert.analyses.training.cegis import Trained
from lyapcert.analyses.training.design import Movement, movement
from lyapcert.analyses.training.strategy import SynthesisOutcome
from lyapcert.analyses.verification.analysis import conclude_inside
from lyapcert.certificates import with_certificate_of_models
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Bracket, Verdict
from lyapcert.engines.exact import OutOfReach
from lyapcert.inputs import STABILITY, PathLike, ProblemLike, load_problem
from lyapcert.outputs import Destination, TrainingResult, proved_fields
from lyapcert.session import Progress, checked_seed, session, verb
from lyapcert.verbs.verify import checked_level

_MOST_LAYERS = 16
_MOST_UNITS = 1024


@dataclass(frozen=True, kw_only=True, eq=False)
class Synthesis(TrainingResult):
    """The answer of `synthesize`. It is refuted only if the system is proved to be unstable.

    Attributes:
        rate: An eps2 that is proved for the network, and one that fails.
        ceiling: An eps2 that no Lyapunov function exceeds, if the search for one was made.
        units: The number of V's hidden units.
        evidence: Checked motion that grows or, if unknown, that decays more slowly than eps2.
        trajectory: If unknown, a simulated trajectory that grew. It proves nothing.
        other_equilibrium: If unknown, a second state of the region at which the loop rests.
        controller_moved: How far the written controller is from the original.
    """

    rate: Bracket | None = None
    ceiling: float | None = None
    units: int | None = None
    evidence: Evidence | None = None
    trajectory: Evidence | None = None
    other_equilibrium: Floats | None = None
    controller_moved: Movement | None = None
    model: onnx.ModelProto | None = field(default=None, metadata=HIDDEN, repr=False)
    controller_model: onnx.ModelProto | None = field(default=None, metadata=HIDDEN, repr=False)


@verb
def synthesize(
    problem: ProblemLike,
    *,
    output: PathLike | None = None,
    level: float | None = None,
    widths: Sequence[int] | None = None,
    best_rate: bool = False,
    method: str = "auto",
    controller_out: PathLike | None = None,
    certificate: PathLike | None = None,
    seed: int = 0,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Synthesis:
    """Find a Lyapunov network for `problem` and prove it, or prove that the system is unstable.

    Args:
        output: The ONNX file to write. Without a proof, NAME.unproved.onnx is written instead.
        level: Ask only for what `verify` asks at this level.
        widths: The hidden widths of V: of leaky ReLUs or, for a smooth loop or a level, of tanh.
        best_rate: Go on from the first proof, to as large an eps2 as can be proved.
        method: "auto", or "paper" for the two training algorithms of Dai et al. (2020).
        controller_out: Tune the problem's controller if need be, and write it here.
        certificate: If proved, the file to write the proof to, for `check`.
        seed: The same seed gives the same networks.
    """
    if method not in ("auto", "paper"):
        raise InputError(f"method must be auto or paper, not {method!r}.")
    if method == "paper" and (best_rate or controller_out is not None):
        raise InputError("--method paper has no --best-rate or --controller-out. Leave one out.")
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem, STABILITY | {"disturbance", "ranges"})
        cross_check_loop(system)
        destination = Destination.checked(
            output, controller_out, problem=system, certificate=certificate
        )
        try:
            outcome = strategy.synthesize(
                system,
                budget,
                widths=None if widths is None else _checked_widths(widths),
                published=method == "paper",
                best_rate=best_rate,
                tune_controller=controller_out is not None,
                level=checked_level(level),
                seed=checked_seed(seed),
            )
        except OutOfReach as limit:
            summary = f"Whether the modes cover the states is undecided: {limit}."
            return Synthesis(verdict=Verdict.UNKNOWN, summary=summary, advice="Allow more time.")
        result = _report(system, outcome, destination, budget)
        return with_certificate_of_models(result, certificate, system, budget)


def _report(
    problem: Problem, outcome: SynthesisOutcome, destination: Destination, budget: Budget
) -> Synthesis:
    """Write the networks, unless the system is unstable, and say what is known."""
    motion, best = outcome.hopeless, outcome.best
    if motion is not None and motion.exponent > 0:
        summary = (
            f"The equilibrium is unstable: {motion.describe(problem.discrete)}. This was checked "
            f"in {motion.arithmetic} arithmetic, so no Lyapunov function exists."
        )
        residual = None
        if motion.rest is not None:
            residual = float(abs(motion.rest - problem.equilibrium).max())
            summary += f"\nThat is the stored loop's own equilibrium, {residual:.3g} from x*."
        return Synthesis(
            verdict=Verdict.REFUTED, summary=summary, evidence=motion, residual=residual
        )
    if best is None:
        reason, advice = _obstacle(problem, outcome, budget)
        return Synthesis(
            verdict=Verdict.UNKNOWN,
            summary=f"No network was proved: {reason}.",
            advice=advice,
            other_equilibrium=outcome.other_rest,
        )
    written = destination.write(best.network, best.controller, best.proved)
    findings, lines = _findings(problem, outcome, best, budget)
    slowest, ceiling, moved = outcome.slowest.checked, None, None
    if slowest is not None and best.controller is None:
        ceiling = slowest.rate(problem.discrete) + 0.0
        lines.append(f"Some motion decays at {ceiling:.6g}, so no V has a larger eps2.")
    if problem.controller is not None and best.controller is not None:
        moved = movement(problem, problem.controller.network, best.controller)
        lines.append(moved.describe("The controller"))
    return Synthesis(
        summary="\n".join(lines + written.remarks),
        units=int(best.network.graph.bends.sum()),
        ceiling=ceiling,
        controller_moved=moved,
        **findings,
        **vars(written),
    )


def _checked_widths(widths: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(widths) if hasattr(widths, "__iter__") else ()
    if not shape or not all(isinstance(width, Integral) and width > 0 for width in shape):
        raise InputError(f"widths must be positive whole numbers such as (8, 4), not {widths!r}.")
    if len(shape) > _MOST_LAYERS or sum(shape) > _MOST_UNITS:
        raise InputError(
            f"widths asks for {sum(shape):,} units in {len(shape)} layers, and the limit is "
            f"{_MOST_UNITS:,} in {_MOST_LAYERS}. Choose a smaller network, or leave widths out."
        )
    return tuple(map(int, shape))


def _findings(
    problem: Problem, outcome: SynthesisOutcome, best: Trained, budget: Budget
) -> tuple[dict[str, Any], list[str]]:
    """Return the fields that depend on the verdict, and the first lines of the summary."""
    if (proof := best.verification) is not None:
        proof = conclude_inside(proof, budget)
        return proved_fields(proof) | {"rate": proof.rate}, [proof.summary]
    run, violation = outcome.slowest.simulated, best.violation
    explained = outcome.reached is not None or outcome.hopeless is not None
    grew = run if run is not None and run.exponent > 0 and not explained else None
    reason, advice = _obstacle(problem, outcome, budget)
    lines = [f"No network was proved: {reason}."]
    if outcome.reached is not None:
        lines.append(f"The best one is proved for eps2 = {outcome.reached.lower:.6g}.")
        advice = f"Lower eps2 to {0.999 * outcome.reached.lower:.4g} or less."
    elif 0 < violation < math.inf:
        lines.append(f"The best one has a relative violation of {violation:.3g}.")
    if grew is not None:
        lines.append(f"The system may be unstable: {grew.describe(problem.discrete)}.")
    return {
        "verdict": Verdict.UNKNOWN,
        "advice": advice,
        "rate": outcome.reached,
        "evidence": outcome.hopeless,
        "trajectory": grew,
        "other_equilibrium": outcome.other_rest,
        "violation": violation,
    }, lines


def _obstacle(problem: Problem, outcome: SynthesisOutcome, budget: Budget) -> tuple[str, str]:
    """Return why there is no proof, and what to try."""
    smaller = "`lyapcert attraction PROBLEM -o V.onnx` finds the largest set that does converge."
    if (rest := outcome.other_rest) is not None:
        place = ", ".join(f"{value:.6g}" for value in rest)
        return f"the loop has another equilibrium, at ({place}), where no V can fall", smaller
    if (growth := outcome.linear_growth) is not None:
        reason = f"the linearised loop has a mode that grows, with an exponent of {growth:.3g}"
        return reason, "Check the model, or add --controller-out to change the controller."
    if outcome.hopeless is not None:
        return "the system does not decay fast enough", "Lower eps2, or change the system."
    instead = "" if problem.region is None else f" If the region is too large, {smaller}"
    if budget.expired:
        advice = "Allow more time, or `lyapcert finetune` the unproved network."
        return budget.reason, advice + instead
    options = ["another --seed", "other --widths", "a smaller eps2"]
    if problem.controller is not None and outcome.best and outcome.best.controller is None:
        options.append("--controller-out")
    return "every method stalled", f"Try {', '.join(options[:-1])} or {options[-1]}.{instead}"
