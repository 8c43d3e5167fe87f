"""The first-order expansion of a graph about x*, kinks included, with a bound on the remainder.

With d = x - x* and r = max |d_i| / shape_i, every signal is

    its value at x*  +  h(d)  +  e,      |e| <= slope_error * r + offset.

h is the directional derivative: it is piecewise linear in d, and only the kinks through x* still
bend. `slope_error` shrinks with the box, and `offset` is zero unless rounding makes a kink miss x*.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lyapcert.analyses.local.derivatives import Derivatives, Interval, curvature, weight_sizes
from lyapcert.analyses.local.point import Point, varying
from lyapcert.core.arrays import ROUNDOFF, Bools, Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.expressions import Expression, functions
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.problem import Problem
from lyapcert.core.rounding import magnitude
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Product, Smooth, TwoSlope, Unit, partners, renumbered

SCALES = np.concatenate(
    [
        4.0 ** np.arange(3, 0, -1),
        np.outer(0.5 ** np.arange(-1, 12), [1, 0.75]).ravel(),
        0.5 ** np.arange(12, 18),
        0.25 ** np.arange(9, 25),
    ]
)
"""The boxes that are tried, as multiples of the shape. Few bits keep each product exact."""

_ROUNDINGS = 8
"""How many roundings of each stored number may explain a miss."""
CLOSE = 2.0**-16
"""The share of the shape beyond which rounding explains no miss of a kink."""


@dataclass(frozen=True, eq=False)
class Frame:
    """The boxes |x - x*| <= scale * shape, for each of the `SCALES`.

    Attributes:
        roundoff: The unit roundoff of the coarsest stored numbers.
    """

    x: Floats
    shape: Floats
    roundoff: float

    @classmethod
    def of(cls, problem: Problem, roundoff: float = ROUNDOFF) -> Frame:
        """Take the shape from the region, rounded up to a few bits."""
        x, region = problem.equilibrium, problem.region
        shape = np.full(len(x), max(1.0, np.abs(x).max()))
        if region is not None:
            shape = np.maximum(x - region.lower, region.upper - x)
        fractions, exponents = np.frexp(shape)
        coarsest = max([roundoff, *(network.roundoff for network in problem.networks)])
        return cls(x, np.ldexp(np.ceil(256 * fractions) / 256, exponents), coarsest)

    def derivatives(self, graph: Graph, uncertainty: Box) -> Derivatives:
        """Enclose the signals of `graph`, and their gradients, on every box."""
        return Derivatives(graph, Interval.exact(self.x), np.outer(SCALES, self.shape), uncertainty)

    def blurred(self, graph: Graph, centre: Interval, uncertainty: Box) -> Derivatives:
        """Enclose what the signals would be at `centre` if each stored number were rounded anew."""
        reach = np.zeros((1, len(centre.mid)))
        return Derivatives(graph, centre, reach, uncertainty, doubt=_ROUNDINGS * self.roundoff)


@dataclass(frozen=True, eq=False)
class FirstOrder:
    """The expansion of a graph's outputs. The arrays are (outputs, scales).

    Attributes:
        derivative: h, as a function of (d / shape, w).
        rate: Each output is within `rate * r + offset` of its value at x*.
    """

    derivative: Graph
    slope_error: Floats
    offset: Floats
    rate: Floats


class Expansion:
    """A graph of (x, w) next to x*, for w in `uncertainty`."""

    def __init__(self, graph: Graph, frame: Frame, uncertainty: Box) -> None:
        self.graph, self.frame, self.uncertainty = graph, frame, uncertainty

    @cached_property
    def point(self) -> Point:
        return Point(self.graph, self.frame.x, self.uncertainty)

    @cached_property
    def varying(self) -> Bools:
        return varying(self.graph, slice(len(self.frame.x)))

    @cached_property
    def ranges(self) -> Derivatives:
        return self.frame.derivatives(self.graph, self.uncertainty)

    @cached_property
    def kinks(self) -> Bools:
        """Which signals are kinks through x*, or kinks that miss it by rounding alone."""
        found = np.zeros(self.graph.signals, bool)
        signals = self.graph.kink_signals[self.varying[self.graph.kink_signals]]
        if len(signals):
            found[signals] = self.vanish(signals)
        return found

    def vanish(self, signals: Ints) -> Bools:
        """Test whether the inputs z of `signals` are zero at x*, up to rounding."""
        z = self.ranges.before[signals]
        rates = self.ranges.change(z)[:, -1] / SCALES[-1]
        found = z[:, -1, 0].widened(CLOSE * rates).holds_zero
        if not found.any():
            return found
        missed = self.point.input_miss(signals[found])
        close = missed <= CLOSE * rates[found]
        if missed[close].any():
            blurred = self.frame.blurred(self.graph, Interval.exact(self.frame.x), self.uncertainty)
            close &= blurred.before[signals[found], 0, 0].holds_zero
        found[found] = close | (missed == 0)
        return found

    @cached_property
    @np.errstate(all="ignore")
    def first_order(self) -> FirstOrder:
        return _Pass(self).run()


class _Pass:
    """Builds h stage by stage, and beside it the two bounds on each signal's remainder.

    A slope at x* is rounded to a float. If it depends on w, h computes it from w instead. Sums of
    positive numbers round by far less than the slack that callers leave.

    Attributes:
        twins, resting: For each signal, those of h that hold its change and its value at x*.
        errors, input_errors: (signals, 2, scales), the slope error and offset of values and inputs.
    """

    def __init__(self, expansion: Expansion) -> None:
        graph, frame, states = expansion.graph, expansion.frame, len(expansion.frame.x)
        self.expansion, self.ranges = expansion, expansion.ranges
        self.builder = builder = Builder(graph.inputs)
        self.twins = np.empty(graph.signals, np.int64)
        directions = np.eye(graph.inputs, states) * frame.shape
        self.twins[: graph.inputs] = builder.affine(builder.input[:states], directions)
        self.errors, self.input_errors = np.zeros((2, graph.signals, 2, len(SCALES)))
        self.uncertain = np.zeros(graph.signals, bool)
        if graph.inputs > states:
            self.uncertain = varying(graph, slice(states, graph.inputs), values=True)
            point = np.append(builder.constant(frame.x), builder.input[states:])
            self.resting = builder.inline(graph, point)

    def run(self) -> FirstOrder:
        graph, ranges = self.expansion.graph, self.ranges
        for stage, span, slopes in zip(graph.stages, graph.spans, ranges.slopes, strict=True):
            passed = magnitude(self.errors[stage.reads]).reshape(len(stage.reads), 2 * len(SCALES))
            inherited = weight_sizes(stage) @ passed
            self.input_errors[span] = inherited.reshape(stage.size, 2, len(SCALES))
            match unit := stage.unit:
                case TwoSlope() | Gated():
                    self._two_slope(stage, unit, span, slopes)
                case Smooth():
                    self._smooth(stage, unit, span, slopes)
                case Product():
                    self._product(stage, unit, span, slopes)
        errors, rates = self.errors[graph.outputs], self._rate(ranges.values[graph.outputs])
        derivative = self.builder.finish(self.twins[graph.outputs])
        return FirstOrder(derivative, errors[:, 0], errors[:, 1], rates)

    def _smooth(self, stage: Stage, unit: Smooth, span: slice, slopes: Interval) -> None:
        z = self.ranges.before[span]
        if not self.uncertain[span].any():
            slope = np.nan_to_num(unit.function.slope(z.mid[:, -1, 0]))
            self._line(span, *_rounded_to(slope, slopes))
            self.twins[span] = self._twin(stage, TwoSlope(slope, slope))
        elif self.expansion.varying[span].any():
            steps = self.ranges.change(z) + self.input_errors[span, 1]
            bends = curvature(unit.function, self.ranges.range(z)).size
            self._line(span, slopes.size, bends * steps)
            value, f = Expression.of(self.builder, self.resting[span]), functions(unit.label)
            derivative = unit.function.derivative(f, self._at_rest(stage), value)
            self.twins[span] = self._twin(stage, Product(derivative.signals))
        else:
            self.twins[span] = self.builder.constant(np.zeros(stage.size))

    def _two_slope(
        self, stage: Stage, unit: TwoSlope | Gated, span: slice, slopes: Interval
    ) -> None:
        """A kink through x* stays in h. Any other unit takes its slope at x*."""
        if not unit.bends.any():
            self.errors[span] = self.input_errors[span] * magnitude(unit.right)[:, None, None]
            self.twins[span] = self._twin(stage, TwoSlope(unit.right, unit.right))
            return
        units = np.arange(span.start, span.stop)
        gates = units if unit.gates is None else unit.gates
        stays = self.expansion.kinks[gates]
        if unit.gates is not None:
            # The gate of h must flip exactly where the true one does.
            stays &= ~self.input_errors[gates, :, -1].any(1) & self._hits(gates, stays)
        slope = np.where(self.ranges.before.mid[gates, -1, 0] < 0, unit.left, unit.right)
        self._line(span, *_rounded_to(slope, slopes))
        kept = self.input_errors[span] * magnitude(unit.steepest)[:, None, None]
        self.errors[span] = np.where(stays[:, None, None], kept, self.errors[span])
        jumps = np.broadcast_to(stays[:, None], slopes.rad.shape)
        if unit.gates is not None:
            jumps = jumps | (slopes.rad > 0)
            inexact = self.input_errors[gates[stays]].any(1)
            self.errors[units[stays], 0] += np.where(inexact, np.inf, 0)
        # Where a unit may switch slopes, an input that is not zero at x* leaves an offset.
        moved = jumps.any(1)
        misses = self.expansion.point.input_miss(units[moved])
        heights = np.abs(unit.right - unit.left)[moved] * misses
        self.errors[units[moved], 1] += np.where(jumps[moved], heights[:, None], 0.0)
        left, right = (np.where(stays, side, slope) for side in (unit.left, unit.right))
        if unit.gates is None:
            self.twins[span] = self._twin(stage, TwoSlope(left, right))
        else:
            self.twins[span] = self._twin(stage, Gated(left, right, self.twins[gates]))

    def _hits(self, signals: Ints, asked: Bools) -> Bools:
        """Which of the `asked` signals have an input of exactly zero at x*."""
        hits = asked.copy()
        hits[asked] = self.expansion.point.input_miss(signals[asked]) == 0
        return hits

    def _product(self, stage: Stage, unit: Product, span: slice, slopes: Interval) -> None:
        """The change of z f is (the change of z) f + z* (the change of f)."""
        ranges, factors = self.ranges, unit.factors
        z, factor = ranges.before[span], ranges.values[factors]
        if self.uncertain[span].any():
            self._line(span, slopes.size, ranges.change(factor) + self.errors[factors, 1])
            self.errors[span] += magnitude(self.errors[factors]) * z[:, None, :, 0].size
            first = Expression.of(self.builder, self._twin(stage, Product(self.resting[factors])))
            second = self._at_rest(stage) * Expression.of(self.builder, self.twins[factors])
            self.twins[span] = (first + second).signals
            return
        left, right = (np.nan_to_num(side.mid[:, -1, 0]) for side in (factor, z))
        self._line(span, *_rounded_to(left, slopes))
        sizes, gaps = _rounded_to(right, z[..., 0])
        self.errors[span] += _times(self.errors[factors], self._rate(factor), sizes, gaps)
        change = self._twin(stage, TwoSlope.identity(stage.size))
        self.twins[span] = self.builder.combine((left, change), (right, self.twins[factors]))

    def _line(self, span: slice, sizes: Floats, gaps: Floats) -> None:
        """Bound the remainder of the units `span`, given their slopes as in `_times`."""
        rates = self._rate(self.ranges.before[span]) * self.expansion.varying[span, None]
        self.errors[span] = _times(self.input_errors[span], rates, sizes, gaps)

    def _at_rest(self, stage: Stage) -> Expression:
        """Add the z of `stage` at x*."""
        linear = replace(stage, reads=self.resting[stage.reads], unit=TwoSlope.identity(stage.size))
        return Expression.of(self.builder, self.builder.add(linear))

    def _rate(self, signals: Interval) -> Floats:
        return self.ranges.change(signals) / SCALES

    def _twin(self, stage: Stage, unit: Unit) -> Ints:
        """Add to h the stage of `unit` whose z is the change of the z of `stage`."""
        twin = replace(stage.unbiased, reads=self.twins[stage.reads], unit=unit, origin={})
        return self.builder.add(twin)


def _times(errors: Floats, rates: Floats, sizes: Floats, gaps: Floats) -> Floats:
    """Return the `errors` of a change, at `rates`, once it is multiplied by a slope.

    The slope that h takes is at most `sizes`, and within `gaps` of the true one.
    """
    errors, sizes, gaps = magnitude(errors), magnitude(sizes), magnitude(gaps)
    return np.stack([sizes * errors[:, 0] + gaps * rates, (sizes + gaps) * errors[:, 1]], 1)


def _rounded_to(slope: Floats, slopes: Interval) -> tuple[Floats, Floats]:
    """Return the sizes and the gaps where h takes `slope` for the true `slopes` on each box."""
    return slope[:, None], np.abs(slopes.mid - slope[:, None]) + slopes.rad


def cut_at(graph: Graph, kinks: Bools, zeros: Bools) -> tuple[Graph, Graph]:
    """Split a graph into v(x) and a graph U of v without the `kinks`, so that it is U(v(x)).

    v is x, followed by the values of those kinks that U reads. The units `zeros` are always zero.
    """
    cut = np.flatnonzero(kinks)
    used = np.zeros(graph.signals, bool)
    used[graph.outputs] = True
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        if (live := used[span] & ~kinks[span]).any():
            used[stage.reads[live @ weight_sizes(stage) > 0]] = True
            used[partners(stage.unit)] = True
    cut = cut[used[cut]]
    builder = Builder(graph.inputs + len(cut))
    numbers = np.empty(graph.signals, np.int64)
    numbers[: graph.inputs] = builder.input[: graph.inputs]
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        unit = renumbered(stage.unit, numbers)
        if isinstance(unit, TwoSlope):
            kept = (used & ~kinks & ~zeros)[span]
            unit = TwoSlope(unit.left * kept, unit.right * kept)
        numbers[span] = builder.add(replace(stage, reads=numbers[stage.reads], unit=unit))
        here = (span.start <= cut) & (cut < span.stop)
        numbers[cut[here]] = builder.input[graph.inputs :][here]
    inner = replace(graph, outputs=np.append(np.arange(graph.inputs), cut))
    return inner, builder.finish(numbers[graph.outputs])
