"""The leading term of a Lyapunov condition at x*, and the remainder that it must outweigh.

If V has a first-order term, that is the expansion of the violation itself. Otherwise V is a smooth
function U(v), where v is x followed by V's kinks through x*, if any. With s the step of v (k = 1)
or its velocity (k = 0), Taylor's theorem gives

    V = v' H v / 2      and      dV = s' H v + k s' H s / 2,

where v is measured from x*, and each H lies in the interval Hessian of U between the two states.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lyapcert.analyses.local.derivatives import Derivatives, Interval, hessians
from lyapcert.analyses.local.expansion import CLOSE, SCALES, Expansion, Frame, cut_at
from lyapcert.analyses.local.point import Point
from lyapcert.analyses.local.sectors import Lure
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.expressions import Expression
from lyapcert.core.graph import Graph
from lyapcert.core.sets import NO_AXES, Box
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.transforms.tangent import call_with_tangent

_BESIDE = 2.0**-10
"""The share of the shape by which rounding may move the minimum of V, at most."""


@dataclass(frozen=True, eq=False)
class LeadingTerm:
    """The violation is at most r^k (graph(y, w) + remainder(i, core)), if core <= r <= SCALES[i].

    y = (x - x*) / (r * shape) lies on the boundary of the unit box. If the term is `exact`, nothing
    misses x*, and that holds down to r = 0 with an infinite `core`.
    """

    graph: Graph
    remainder: Callable[[int, float], float]
    exact: bool


def first_order_term(violation: Expansion) -> LeadingTerm:
    """Return the leading term of output 0 of a graph."""
    model = violation.first_order
    offset = model.offset[0] + violation.point.miss(violation.graph.outputs[:1])
    return LeadingTerm(
        replace(model.derivative, outputs=model.derivative.outputs[:1]),
        lambda i, core: model.slope_error[0, i] + (offset[i] / core if offset[i] else 0.0),
        not (offset > 0).any(),
    )


class Curvature:
    """V next to x*, as a smooth function U of v.

    Attributes:
        lift, outer: v(x) and U(v).
        kinked: Whether v holds more than x.
    """

    def __init__(self, lyapunov: Graph, frame: Frame) -> None:
        self.frame, self.expansion = frame, (near := Expansion(lyapunov, frame, NO_AXES))
        zeros = np.zeros(lyapunov.signals, bool)
        if len(constant := lyapunov.kink_signals[~near.varying[lyapunov.kink_signals]]):
            zeros[constant] = near.point.input_miss(constant) == 0
        self.lift, self.outer = cut_at(lyapunov, near.kinks, zeros)
        cut = self.lift.outputs[len(frame.x) :]
        self.kinked = bool(len(cut))
        self._centre, self._shape = Interval.exact(frame.x), frame.shape
        if self.kinked:
            ranges = near.ranges
            rates = ranges.change(ranges.values[cut])[:, -1] / SCALES[-1]
            misses = np.append(np.zeros(len(frame.x)), near.point.miss(cut))
            self._centre = Interval(np.append(frame.x, np.zeros(len(cut))), misses)
            self._shape = np.append(frame.shape, rates)

    @cached_property
    def flat(self) -> bool:
        """Whether the gradient of U is zero at x*, up to rounding."""
        if self._gradient.holds_zero.all():
            return True
        blurred = self.frame.blurred(self.outer, self._centre, NO_AXES).jacobian[0, 0]
        if not blurred.holds_zero.all():
            return False
        return bool((self._gradient.size <= _BESIDE * self.hessians[-1].size @ self._shape).all())

    @cached_property
    def _gradient(self) -> Interval:
        reach = np.zeros((1, self.outer.inputs))
        return Derivatives(self.outer, self._centre, reach).jacobian[0, 0]

    @cached_property
    def tilt(self) -> Floats:
        """Bounds on the entries of that gradient. They are 0 if it is exactly zero."""
        size = self.outer.inputs
        if self._gradient.holds_zero.all() and not self._centre.rad.any():
            builder = Builder(2 * size)
            _, slope = call_with_tangent(builder, self.outer, *np.split(builder.input, 2))
            slopes, directions = builder.finish(slope), Box(-np.ones(size), np.ones(size))
            if not Point(slopes, self._centre.mid, directions).miss(slopes.outputs)[0]:
                return np.zeros(size)
        return self._gradient.size

    @cached_property
    def hessians(self) -> Interval:
        """The Hessian of U on each of the boxes."""
        return hessians(self.outer, self._centre, np.outer(SCALES, self._shape))

    def hessian_within(self, reach: Floats) -> Interval:
        """Enclose the Hessian of U wherever v is within `reach` of x*."""
        fitting = (reach <= np.outer(SCALES, self._shape)).all(1).sum()
        return self.hessians[fitting - 1].widened(0.0 if fitting else np.nan)

    def motion(self, flow: Flow | None, discrete: bool) -> Graph:
        """Return the graph from (x, w) to v and s. Without a flow, s is zero."""
        states = self.lift.inputs
        builder = Builder(flow.field.inputs if flow else states)
        x = builder.input[:states]
        v = builder.call(self.lift, x)
        if flow is None:
            return builder.finish(v, builder.constant(np.zeros(len(v))))
        field = builder.call(flow.field, builder.input)
        if discrete:
            return builder.finish(v, builder.combine((1, builder.call(self.lift, field)), (-1, v)))
        return builder.finish(*call_with_tangent(builder, self.lift, x, field))


@dataclass(frozen=True, eq=False)
class QuadraticViolation:
    """The violation dV + weight * V + eps1 * |x - x*|_1^2, for a V that is flat at x*.

    Attributes:
        motion: The expansion of `Curvature.motion`.
        half: k / 2.
        misses: Bounds on s at x*.
    """

    curvature: Curvature
    motion: Expansion
    misses: Floats
    half: float
    weight: float
    eps1: float

    @property
    def exact(self) -> bool:
        return not (self.misses.any() or self.curvature.tilt.any())

    @np.errstate(all="ignore")
    def form(self, lure: Lure, i: int, core: float) -> tuple[Interval, Interval]:
        """Bound the violation on box `i` by a quadratic form in d = x - x* and some channels.

        Return it and the channels' inputs, as `always_negative` takes them. V must have no kink at
        x*. A miss is its bound times a number of size at most 1, which outside the core is a
        channel too.
        """
        curvature, shape = self.curvature, self.curvature.frame.shape
        states, reach = len(shape), SCALES[i] * shape
        misses, tilts = (
            np.diag(v)[:, (v > 0) & (core < np.inf)] for v in (self.misses, curvature.tilt)
        )
        step = lure.outputs[states:].beside(misses).beside(0 * tilts)
        size = step.mid.shape[1]
        state = Interval.exact(np.eye(states, size))
        gradient = Interval.exact(np.zeros((states, size - tilts.shape[1]))).beside(tilts)
        if self.half:
            jacobian = lure.jacobian[states:] + state[:, :states]
            reach = np.maximum(reach, jacobian.size @ reach + self.misses) * (1 + CLOSE)
        hessian, weight = curvature.hessian_within(reach), Interval.exact(self.weight)
        pull = step.T @ hessian
        form = pull @ state + pull @ step * Interval.exact(self.half)
        form += state.T @ (hessian * Interval.exact(self.weight / 2)) @ state
        form += gradient.T @ (step + state * weight)
        # By the Cauchy-Schwarz inequality, |d|_1^2 <= sum(shape) * sum(d^2 / shape).
        norm = self.eps1 * shape.sum() / shape * (1 + 2.0**-40)
        form[:states, :states] += Interval.exact(np.diag(norm))
        unread = np.zeros((len(lure.inputs.mid), misses.shape[1] + tilts.shape[1]))
        return form, lure.inputs.beside(unread)

    def term(self) -> LeadingTerm:
        """Return the leading term, which keeps the kinks through x* that `form` cannot."""
        model, curvature = self.motion.first_order, self.curvature
        central, size = np.nan_to_num(curvature.hessians.mid[-1]), curvature.outer.inputs
        offsets = model.offset + np.append(np.zeros(size), self.misses)[:, None]

        @np.errstate(all="ignore")
        def remainder(i: int, core: float) -> float:
            v, s = np.split(model.rate[:, i] + offsets[:, i] / core, 2)
            v_error, s_error = np.split(model.slope_error[:, i] + offsets[:, i] / core, 2)
            reach = SCALES[i] * (model.rate[:, i] + offsets[:, i] / SCALES[i]) * (1 + CLOSE)
            hessian = curvature.hessian_within(reach[:size] + 2 * self.half * reach[size:])
            spread, steep = np.abs(hessian.mid - central) + hessian.rad, np.abs(central)

            def error(a: Floats, a_error: Floats, b: Floats, b_error: Floats) -> float:
                """Bound the distance of a' H b from its leading term."""
                return float(a @ spread @ b + a_error @ steep @ b + (a + a_error) @ steep @ b_error)

            change = error(s, s_error, v + self.half * s, v_error + self.half * s_error)
            tilt = curvature.tilt @ (s + abs(self.weight) * v) / core
            return change + abs(self.weight) / 2 * error(v, v_error, v, v_error) + float(tilt)

        exact = self.exact and not (offsets > 0).any()
        return LeadingTerm(self._form(model.derivative, central), remainder, exact)

    def _form(self, derivative: Graph, hessian: Floats) -> Graph:
        """Return the violation with the first-order terms of v and s, and a constant Hessian."""
        builder, states = Builder(derivative.inputs), len(self.curvature.frame.x)
        v, s = np.split(builder.call(derivative, builder.input), 2)

        def form(first: Ints, second: Ints) -> Expression:
            products = Expression.of(builder, builder.affine(second, hessian))
            products *= Expression.of(builder, first)
            return Expression.of(builder, builder.affine(products.signals, np.ones((1, len(v)))))

        total = form(s, builder.combine((1, v), (self.half, s))) + self.weight * form(v, v) / 2
        if self.eps1:
            distances = builder.combine((1.0, v[:states]), left=-1.0)
            norm = Expression.of(builder, builder.affine(distances, np.ones((1, states))))
            total += self.eps1 * norm**2
        return builder.finish(total.signals)
