"""The Lyapunov conditions as instances that any VNN-LIB verifier can run.

Such verifiers expect float32. So each network is rounded to it, and each threshold is moved by a
proved bound on what the rounding changes, which keeps `unsat` a proof.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lyapcert.adapters.onnx import model_from_graph
from lyapcert.adapters.vnnlib import PARTIAL_LISTS, table_text, violation_text
from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.verification.guarantees import recentred_level
from lyapcert.analyses.verification.obligations import (
    boxes_outside,
    cover,
    decrease_conditions,
    exit_conditions,
    needs_neighbourhood,
    positivity_conditions,
    required_region,
)
from lyapcert.core.arrays import ROUNDOFF, Floats, dense
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.intervals import extent, interval_bounds
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Directions
from lyapcert.core.units import Product, Smooth, TwoSlope
from lyapcert.encoders.conditions.lyapunov import Condition
from lyapcert.encoders.conditions.sublevel import confined

LISTS = "instances.csv", *PARTIAL_LISTS
"""The name of the list if it states the whole claim, if it lacks the decrease, or lacks x*."""

_TIMEOUT = 300
_SHELLS = 1.0, 0.1, 0.01
"""Nested boxes about x*, as shares of the region. Smaller boxes have smaller rounding errors."""
_UPWARD = 1 + 2.0**-20
"""Covers the rounding of the sums of positive numbers in an error bound."""

_MEANING = (
    "In each network Y_0 is the violation of one condition, and any other Y is <= 0 where that "
    "condition applies. If every instance is unsat, {claim}.\n"
    "The networks are rounded to float32, and each threshold is moved from 0 by a proved bound on "
    "what that changes. So sat shows a violation, a tie, or a margin within that bound."
)
_CONES = (
    "No box leaves out x* alone, so the `cone` networks take a direction d on a face of the unit "
    "box. They equal the condition at x* + t d, divided by t, for every small t > 0. The `region` "
    "networks take the state itself."
)
_NO_DECREASE = (
    "The decrease condition was NOT exported, so these instances do not show stability. In "
    "continuous time dV jumps at V's kinks, which no network of plain operators does. Use {}."
)
_HOLE = (
    "The box from {} to {} was NOT exported, so these instances do not show stability. A smooth "
    "condition has no margin at x*, and no instance there is unsat. `lyapcert verify` covers it."
)


def vnnlib_instances(
    problem: Problem, network: Network, budget: Budget, level: float | None = None
) -> tuple[dict[str, bytes], str]:
    """Return the contents of each file by name, and what the instances mean together."""
    loop, region = centre(problem, network), problem.region
    require_coverage(problem, loop.flows, budget)
    if loop.stored or level is not None:
        region = required_region(problem, region)
    falling = decrease_conditions(loop, region, problem.eps2)
    jumps = any(condition.graph.gated for condition in falling)
    conditions = positivity_conditions(loop, region, problem.eps1) + ([] if jumps else falling)
    if region is not None and level is not None:
        conditions += exit_conditions(loop, region)
    within = math.inf if level is None else recentred_level(loop, level)
    files: dict[str, bytes] = {}
    rows: list[tuple[str, str, int]] = []
    for condition in conditions:
        for place, graph, boxes in _queries(loop, condition, within):
            name = _unused(condition, place, files)
            model = model_from_graph(narrowed(graph), np.float32, elementary=True)
            files[f"{name}.onnx"] = model.SerializeToString()
            for number, box in enumerate(boxes):
                text = violation_text(box, narrowing_error(graph, box), "See equivalence.txt.")
                files[f"{name}_{number}.vnnlib"] = text.encode()
                rows.append((f"{name}.onnx", f"{name}_{number}.vnnlib", _TIMEOUT))
    holed = any(needs_neighbourhood(loop, condition) for condition in conditions)
    lines = [_MEANING.format(claim=_claim(loop, level, jumps, holed))]
    lines += [_CONES] * any("_cone" in name for name in files)
    if jumps:
        lines.append(_NO_DECREASE.format("`lyapcert verify`" if loop.stored else "--format mps"))
    if holed:
        hole = _shrunk(problem, _SHELLS[-1])
        lines.append(_HOLE.format(hole.lower.tolist(), hole.upper.tolist()))
    meaning = "\n".join(lines)
    files[LISTS[1 if jumps else 2 if holed else 0]] = table_text(rows).encode()
    return files | {"equivalence.txt": f"{meaning}\n".encode()}, meaning


def _claim(loop: Centred, level: float | None, jumps: bool, holed: bool) -> str:
    claim = "positivity holds" if jumps else "both conditions hold"
    if level is not None:
        claim += f" where V <= {level}"
    if holed:
        claim += " outside a box about x*"
    if level is not None:
        claim += ", and no such state leaves the region"
    if loop.residual and not loop.stored:
        claim += f", for the problem recentred by {loop.residual:.3g}"
    return claim


def _queries(
    loop: Centred, condition: Condition, level: float
) -> Iterator[tuple[str, Graph, list[Box]]]:
    """Yield what each network of `condition` reads, "cone" or "region", its graph and its boxes."""
    if needs_neighbourhood(loop, condition):
        shells = pairwise(_shrunk(loop.problem, share) for share in _SHELLS)
        boxes = [box for outer, inner in shells for box in boxes_outside(outer, inner)]
        yield "region", confined(condition.graph, loop.lyapunov, level), boxes
        return
    queries = [obligation.query for obligation in cover(loop, condition, level)]
    for query in queries:
        if isinstance(query.domain, Directions):
            yield "cone", query.graph, query.domain.faces()
    if boxes := [query.domain for query in queries if isinstance(query.domain, Box)]:
        yield "region", queries[-1].graph, boxes


def _shrunk(problem: Problem, share: float) -> Box:
    x, region = problem.equilibrium, required_region(problem, problem.region)
    return region if share == 1 else region.scaled(share, x)


def _unused(condition: Condition, place: str, files: dict[str, bytes]) -> str:
    """Return a name for a network. A recentred mode has two at each wall: one as it is stored."""
    mode = "" if condition.mode is None else f"_mode{condition.mode}"
    wall = "" if condition.wall is None else f"_wall{condition.wall}"
    name = f"{condition.name}{mode}{wall}_{place}"
    return f"{name}_stored" if f"{name}.onnx" in files else name


def narrowed(graph: Graph) -> Graph:
    """Return `graph` with every number rounded to float32."""

    def rounded(stage: Stage) -> Stage:
        names = ["weight", "bias"] + ["left", "right"] * isinstance(stage.unit, TwoSlope)
        numbers = {name: _single(dense(stage.numbers(name))) for name in names}
        return stage.with_numbers(exact={}, irrational=False, origin={}, **numbers)

    return replace(graph, stages=tuple(map(rounded, graph.stages)))


@np.errstate(invalid="ignore", over="ignore")
def narrowing_error(graph: Graph, box: Box) -> Floats:
    """Bound, for each output, the distance between `graph` and `narrowed(graph)` on `box`."""
    ranges, errors = interval_bounds(graph, box), np.zeros(graph.signals)
    inputs, values = extent(ranges.before), extent(ranges.values)
    for old, new, span in zip(graph.stages, narrowed(graph).stages, graph.spans, strict=True):
        weight, unknown = dense(old.weight), 4 * ROUNDOFF * bool(old.exact)
        moved = np.abs(new.weight - weight) + unknown * np.abs(weight)
        z = abs(new.weight) @ errors[old.reads] + moved @ values[old.reads]
        z += np.abs(new.bias - old.bias) + unknown * np.abs(old.bias)
        match old.unit, new.unit:
            case TwoSlope() as was, TwoSlope() as unit:
                tilt = np.maximum(np.abs(unit.left - was.left), np.abs(unit.right - was.right))
                error = unit.steepest * z + tilt * inputs[span]
            case Smooth(function), _:
                lower, upper = ranges.before.lower[span] - z, ranges.before.upper[span] + z
                slopes = function.slopes(np.nextafter(lower, -np.inf), np.nextafter(upper, np.inf))
                error = np.where(z > 0, np.abs(slopes).max(0) * z, 0.0)
            case Product(factors), _:
                error = z * (values[factors] + errors[factors]) + inputs[span] * errors[factors]
            case _:
                raise TypeError("A graph that carries a change has no plain network.")
        if not np.isfinite(error).all():
            raise InputError(
                f"Intervals cannot bound what rounding to float32 changes in {old.unit}, so no "
                "instance can be written. Use a smaller region, or `lyapcert verify`."
            )
        errors[span] = _UPWARD * error
    return errors[graph.outputs]


def _single(numbers: Floats) -> Floats:
    sizes, limits = np.abs(numbers[numbers != 0]), np.finfo(np.float32)
    if (sizes > limits.max).any() or (sizes < 2.0**-400).any():
        raise InputError("A weight or constant is far outside float32's range. Rescale it.")
    return numbers.astype(np.float32).astype(float)
