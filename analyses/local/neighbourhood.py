"""Proving a Lyapunov condition on a box about x*: Lyapunov's indirect method, with error bounds.

Where x - x* lies on the boundary of r times a fixed box, a violation is r^k times its leading term,
plus a remainder that shrinks faster. The leading term has a margin, so the condition holds on every
box in which the remainder stays under it. k is 1 if V has a first-order term, and otherwise 2.

Where rounding makes the stored numbers miss x*, the miss is at most (miss / core) * r outside a
small *core*, r < core. There it counts as remainder, and the core gives the floor and the radius.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lyapcert.analyses.local.derivatives import Derivatives, Interval
from lyapcert.analyses.local.expansion import CLOSE, SCALES, Expansion, Frame
from lyapcert.analyses.local.leading import (
    Curvature,
    LeadingTerm,
    QuadraticViolation,
    first_order_term,
)
from lyapcert.analyses.local.sectors import always_negative, lure_form
from lyapcert.core.arrays import Floats
from lyapcert.core.balls import ball_trace, lower_end
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query, Witness
from lyapcert.core.rational import box_within, rationals, round_up
from lyapcert.core.result import Verdict
from lyapcert.core.sets import NO_AXES, Box, Directions
from lyapcert.core.units import Smooth
from lyapcert.encoders.conditions.lyapunov import Condition
from lyapcert.encoders.dynamics import Flow
from lyapcert.engines import search

_SLACK = 1.25
"""The factor on each remainder. It covers their rounding, and leaves a checker room to differ."""
_CORES = 0.5 ** np.arange(100, 5, -1)
"""The cores that are tried, as multiples of the shape."""
_ANGLE = 2.0**-12
"""By how much a mode's boundary is tilted outwards, where it misses x* by rounding."""
_SMALL = 2.0**-20
"""Below this scale, a box that keeps clear of the kinks gives way to one that takes them in."""
_NOISE = 1e-11
"""A leading term this small, next to its own terms, counts as zero."""
_TURNS = np.append(0.0, np.geomspace(1e-2, 1e-7, 16))
"""How far each direction that is tried for a witness lies from the worst one."""
NOT_EXPONENTIAL = "the loop does not converge exponentially"
_TOO_COARSE = "rounding makes the stored numbers miss x* by more than the margin there allows"
_JUMP = (
    "in continuous time a kink of V at x* must pass exactly through it, and follow no smooth unit"
)


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """What is known of one condition next to x*.

    Attributes:
        verdict: Refuted means that it fails however close to x*.
        box, reach, core: If proved, it holds in `box`, which lies within `reach` of x*, except
            within `core * reach`. The core is 0 unless rounding makes something miss x*.
        floor: V is no higher in the core or, in discrete time, one step after it.
        radius: The core's extent in the 1-norm.
        witness: If refuted, a point (x, w) of the condition's graph.
    """

    verdict: Verdict
    box: Box | None = None
    reach: Floats | None = None
    core: float = 0.0
    floor: float = 0.0
    radius: float = 0.0
    witness: Witness | None = None
    reason: str = ""
    nodes: int = 0


@dataclass(frozen=True)
class _Shell:
    """A condition holds where core <= r <= scale."""

    scale: float
    core: float = 0.0


@dataclass(frozen=True, eq=False)
class _Failure:
    """No box was proved. The leading term peaks at (y, w) = `peak`, and may be `positive`."""

    reason: str
    peak: Floats | None = None
    positive: bool = False


class LocalProver:
    """A loop and its V next to x*. It keeps what the proofs for different eps share.

    Args:
        lyapunov: V - V(x*).
        roundoff: The unit roundoff of the coarsest numbers that V stores.
    """

    def __init__(
        self, problem: Problem, lyapunov: Graph, flows: Sequence[Flow], roundoff: float
    ) -> None:
        self.problem, self.lyapunov = problem, lyapunov
        self.flows: dict[int | None, Flow] = {flow.mode: flow for flow in flows}
        self.frame = Frame.of(problem, roundoff)
        self.curvature = Curvature(lyapunov, self.frame)
        self._motions: dict[int | None, tuple[Expansion, Floats]] = {}

    @property
    def degree(self) -> int:
        """1 if V has a kink at x*, and otherwise 2: the power of |x - x*|_1 in positivity."""
        return 1 if self.curvature.kinked and not self.curvature.flat else 2

    def prove(
        self, condition: Condition, box: Box, budget: Budget, level: float = math.inf
    ) -> Neighbourhood:
        """Decide `condition` next to x*. A witness lies in `box`, and has V <= `level`."""
        attempt = _Attempt(self, condition, budget)
        if isinstance(found := attempt.run(), _Shell):
            return replace(self._proved(found, attempt.flow), nodes=attempt.nodes)
        if witness := self._witness(condition.graph, found, box, level):
            return Neighbourhood(Verdict.REFUTED, witness=witness, nodes=attempt.nodes)
        reason = budget.reason if budget.expired else found.reason
        return Neighbourhood(Verdict.UNKNOWN, reason=reason, nodes=attempt.nodes)

    def motion(self, mode: int | None) -> tuple[Expansion, Floats]:
        """Return the expansion of `Curvature.motion`, and bounds on its s at x*."""
        if mode not in self._motions:
            flow = self.flows.get(mode)
            graph = self.curvature.motion(flow, self.problem.discrete)
            motion = Expansion(graph, self.frame, flow.uncertainty if flow else NO_AXES)
            steps = np.split(graph.outputs, 2)[1]
            self._motions[mode] = motion, motion.point.miss(steps) if flow else np.zeros(len(steps))
        return self._motions[mode]

    def _proved(self, fit: _Shell, flow: Flow | None) -> Neighbourhood:
        if fit.core == math.inf:
            return Neighbourhood(Verdict.UNKNOWN, reason=_TOO_COARSE)
        scale = max(fit.scale, fit.core)
        x, reach = self.frame.x, scale * self.frame.shape
        if (box := box_within(x, rationals(reach))) is None:
            return Neighbourhood(Verdict.UNKNOWN, reason=_TOO_COARSE)
        proved = Neighbourhood(Verdict.PROVED, box, reach)
        if not fit.core:
            return proved
        core = round_up(rationals(fit.core).item() / rationals(scale).item())
        inner = image = core * reach * (1 + CLOSE)
        if flow is not None and self.problem.discrete:
            step = Derivatives(flow.field, Interval.exact(x), inner[None], flow.uncertainty)
            successors = step.range(step.values[flow.field.outputs])[:, 0]
            image = np.maximum(inner, (successors + Interval.exact(-x)).size)
        heights = Derivatives(self.lyapunov, Interval.exact(x), image[None])
        floor = float(heights.change(heights.values[self.lyapunov.outputs])[0, 0])
        if not math.isfinite(floor):
            return Neighbourhood(Verdict.UNKNOWN, reason=_TOO_COARSE)
        return replace(proved, core=core, floor=floor, radius=float(inner.sum()))

    def _witness(self, graph: Graph, failure: _Failure, box: Box, level: float) -> Witness | None:
        """Try the failure's direction and some nearby, as it may lie on a kink or a boundary."""
        if failure.peak is None:
            return None
        direction, w = np.split(failure.peak, [len(self.frame.x)])
        turns = _TURNS[: None if failure.positive else 1, None]
        rng = np.random.default_rng(0)
        rays = direction + turns * rng.normal(size=(len(turns), len(direction)))
        found = (self._along(graph, ray, w, failure.positive, box, level) for ray in rays)
        return next(filter(None, found), None)

    def _along(
        self, graph: Graph, direction: Floats, w: Floats, positive: bool, box: Box, level: float
    ) -> Witness | None:
        """Follow a direction out from x* while it fails, to its largest violation."""
        offsets = np.outer(SCALES, direction * self.frame.shape)
        points = np.hstack([self.frame.x + offsets, np.tile(w, (len(SCALES), 1))])
        states = points[:, : len(self.frame.x)]
        # A leading term of zero leaves the sign to higher ones, which only exact values show.
        if not positive and _replay(graph, points[np.searchsorted(-SCALES, -CLOSE)]) is None:
            return None
        with np.errstate(all="ignore"):
            rows = graph(points)
            allowed = box.contains(states) & (self.lyapunov(states)[:, 0] <= level * (1 - CLOSE))
        allowed &= (states != self.frame.x).any(1)
        failing = allowed & (rows[:, 0] > 0) & (rows[:, 1:] <= 0).all(1)
        gaps = np.flatnonzero(allowed & ~failing & np.greater_equal(SCALES, _SMALL))
        failing[: gaps.max(initial=0)] = False
        largest = np.flatnonzero(failing)[np.argsort(-rows[failing, 0])]
        starts = np.append(largest[:2], np.flatnonzero(allowed)[::-3])
        start = next((i for i in starts if _replay(graph, points[i])), None)
        if start is None:
            return None
        # Next to x* floats show only noise, so balls decide how far out the violation still grows.
        best = None
        for point in points[: start + 1][allowed[: start + 1]][::-1]:
            found = _replay(graph, point)
            if found is None or (best is not None and found.value <= best.value):
                break
            best = found
        return best


class _Attempt:
    """The proof of one condition."""

    def __init__(self, near: LocalProver, condition: Condition, budget: Budget) -> None:
        self.near, self.budget, self.nodes = near, budget, 0
        self.flow = flow = near.flows.get(condition.mode)
        self.guard = None
        if flow is not None and len(flow.guard.outputs):
            self.guard = Expansion(flow.guard, near.frame, NO_AXES)
        self.leading: QuadraticViolation | Expansion
        if near.curvature.flat:
            eps, half = condition.eps or 0.0, 0.5 * near.problem.discrete
            terms = (0.0, -1.0, eps) if flow is None else (half, eps, 0.0)
            self.leading = QuadraticViolation(near.curvature, *near.motion(condition.mode), *terms)
        else:
            self.leading = Expansion(condition.graph, near.frame, condition.uncertainty)

    @np.errstate(invalid="ignore")  # An infinite bound gives NaN, which fails every test.
    def run(self) -> _Shell | _Failure:
        if self.guard is not None and (clear := _clearance(self.guard)):
            return _Shell(clear)
        if isinstance(self.leading, Expansion):
            return self._on_faces(first_order_term(self.leading), self.leading)
        quadratic, found = self.leading, None
        if not quadratic.curvature.kinked:
            found = self._by_matrix(quadratic)
            if isinstance(found, _Shell) and found.scale > _SMALL:
                return found
            uncertain = quadratic.motion.uncertainty.radius.any()
            if not (quadratic.eps1 or self.guard or uncertain or quadratic.motion.kinks.any()):
                return found
        searched = self._on_faces(quadratic.term(), quadratic.motion)
        return found if isinstance(searched, _Failure) and isinstance(found, _Shell) else searched

    def _by_matrix(self, quadratic: QuadraticViolation) -> _Shell | _Failure:
        """Test one matrix inequality. It ignores the guard, and gives a kink both slopes."""
        ranges, shape = quadratic.motion.ranges, self.near.frame.shape
        lure = cache(lambda i: lure_form(ranges, i, quadratic.motion.varying))

        def holds(i: int, core: float, slack: float) -> bool:
            if self.budget.expired:
                return False
            return always_negative(*quadratic.form(lure(i), i, core), core * shape, slack)

        if found := _largest_shell(holds, quadratic.exact):
            return found
        matrix = quadratic.form(lure(-1), -1, math.inf)[0][: len(shape), : len(shape)]
        matrix *= Interval.exact(np.outer(shape, shape))
        if not np.isfinite(matrix.size).all():
            return _Failure(self._singularity(quadratic.motion))
        values, vectors = np.linalg.eigh(matrix.mid + matrix.mid.T)
        direction = vectors[:, -1] / np.abs(vectors[:, -1]).max()
        positive = values[-1] > 4 * matrix.rad.sum() + _NOISE * np.abs(values).max()
        peak = np.append(direction, quadratic.motion.uncertainty.centre)
        return _Failure(self._no_margin(), peak, bool(positive))

    def _on_faces(self, term: LeadingTerm, expansion: Expansion) -> _Shell | _Failure:
        """Find the margin of the leading term by a search over directions."""
        least = term.remainder(-1, math.inf)
        if not math.isfinite(least):
            return _Failure(self._singularity(expansion))
        graph, least_core = self._guarded(term.graph)
        faces = Directions(len(self.near.frame.x)).faces()
        faces = [face.times(expansion.uncertainty) for face in faces]
        size = np.abs(term.graph([face.centre for face in faces])).max()
        noise = least + _NOISE * size
        queries = [Query(graph, face) for face in faces]
        peak = search.maximize(queries, self.budget, absolute=noise, relative=0.5)
        self.nodes += peak.nodes

        def holds(i: int, core: float, slack: float) -> bool:
            return core >= least_core and slack * term.remainder(i, core) < -peak.upper

        if found := _largest_shell(holds, term.exact and not least_core):
            return found
        reason = _JUMP if least > CLOSE * size and expansion.graph.gated else None
        return _Failure(reason or self._no_margin(), peak.x, peak.lower > 2 * noise)

    def _guarded(self, term: Graph) -> tuple[Graph, float]:
        """Constrain `term` by the boundaries through x*. Return too the core that this needs."""
        if self.guard is None:
            return term, 0.0
        rows, model = self.guard.graph.outputs, self.guard.first_order
        misses, through = self.guard.point.miss(rows), self.guard.vanish(rows)
        tilts = np.where(misses > 0, _ANGLE * model.rate[:, -1], 0.0)
        builder = Builder(term.inputs)
        heights = builder.call(model.derivative, builder.input[: model.derivative.inputs])
        constraints = builder.combine((1.0, heights), bias=-tilts)[through]
        cores = _SLACK * misses[through & (misses > 0)] / tilts[through & (misses > 0)]
        graph = builder.finish(builder.call(term, builder.input), constraints)
        return graph, float(cores.max(initial=0.0))

    def _singularity(self, expansion: Expansion) -> str:
        """Name a unit that has no derivative at x*."""
        for source in (self.near.curvature.expansion, expansion):
            ranges = source.ranges.values.size[:, -1]
            for stage, span in zip(source.graph.stages, source.graph.spans, strict=True):
                if isinstance(stage.unit, Smooth) and not np.isfinite(ranges[span]).all():
                    return f"the {stage.unit} has no derivative at x*"
        return "a kink of V misses x* by too little, or a derivative overflows"

    def _no_margin(self) -> str:
        """Say why the leading term gives no box."""
        flow, problem = self.flow, self.near.problem
        if flow is None:
            power = "|x - x*|" if self.near.degree == 1 else "|x - x*|^2"
            return f"next to x*, V does not grow like {power} with a margin, in some direction"
        ranges = self.near.frame.derivatives(flow.at(flow.uncertainty.centre).field, NO_AXES)
        jacobian = ranges.jacobian[-1]
        if self.guard is None and (jacobian.rad <= _NOISE * (1 + np.abs(jacobian.mid))).all():
            poles = np.linalg.eigvals(jacobian.mid)
            slowest = np.abs(poles).max() if problem.discrete else poles.real.max()
            if slowest > problem.discrete - math.sqrt(_NOISE):
                size = "modulus" if problem.discrete else "real part"
                return (
                    f"{NOT_EXPONENTIAL}: its linearisation at x* has an "
                    f"eigenvalue of {size} {round(slowest, 6) + 0.0:g}"
                )
        return "next to x*, V does not fall at an exponential rate with a margin, in some direction"


def _largest_shell(holds: Callable[[int, float, float], bool], exact: bool) -> _Shell | None:
    """Bisect for the largest box, and then the smallest core, for which `holds(i, core, slack)`."""
    slack = _SLACK if exact else 2 * _SLACK
    i = bisect_left(range(len(SCALES)), True, key=lambda i: holds(i, math.inf, slack))
    if i == len(SCALES):
        return None
    if exact:
        return _Shell(SCALES[i])
    cores = _CORES[: np.searchsorted(_CORES, SCALES[i] / 2, "right")]
    if (j := bisect_left(cores, True, key=lambda core: holds(i, core, _SLACK))) < len(cores):
        return _Shell(SCALES[i], cores[j])
    # The miss reaches as far as the box. Claim nothing in it, and leave the rest to the search.
    j = bisect_left(_CORES, True, key=lambda core: holds(-1, core, _SLACK))
    return _Shell(0.0, 4 * _CORES[j] if j < len(_CORES) else math.inf)


def _clearance(guard: Expansion) -> float:
    """Return the largest scale at which a mode that is well apart from x* never acts, or 0."""
    ranges, rows = guard.ranges, guard.graph.outputs
    lower, _ = ranges.range(ranges.values[rows[~guard.vanish(rows)]]).ends
    return SCALES[(lower > 0).any(0)].max(initial=0.0)


def _replay(graph: Graph, point: Floats) -> Witness | None:
    """Return a witness if ball arithmetic shows that `point` is feasible, and violates."""
    violation, *rows = ball_trace(graph, point)[1][graph.outputs]
    if violation > 0 and all(row <= 0 for row in rows):
        return Witness(rationals(point), lower_end(violation))
    return None
