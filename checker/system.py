"""V and the closed loop as circuits, read from the problem and the network as they are stored.

A piecewise linear proof may be about the *recentred* loop, in which kinks and faces that miss x* by
rounding are moved onto it, and x* is an exact equilibrium. Any such move is sound, since the drift
that it leaves between the two loops is bounded here and has to fit the certificate's radius.
"""

from dataclasses import dataclass, replace

import numpy as np
from flint import fmpq

from lyapcert.checker.circuits import (
    Affine,
    Circuit,
    Kink,
    Numbers,
    Reals,
    each,
    layer_values,
)
from lyapcert.checker.exact import contradictory, whole
from lyapcert.checker.outcomes import require, require_time
from lyapcert.checker.reals import ONE, ZERO, Real, Symbolic, ball, exact, magnitude, sign
from lyapcert.core.arrays import Ints
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Controller, Problem
from lyapcert.core.sets import NO_AXES, Box


@dataclass(frozen=True, eq=False)
class Flow:
    """x' may be field(x, w) wherever P x - q <= angles |x - x*|_1. `rows` holds [-q, P] exactly."""

    field: Circuit
    rows: Reals
    angles: Reals

    def holds(self, centre: Reals, within: fmpq = ZERO) -> bool:
        """Whether no one row keeps the mode out of the cube that reaches `within` of x*."""
        slopes = self.rows[:, 1:]
        return bool((self.rows[:, 0] + slopes @ centre <= abs(slopes).sum(1) * within).all())


class System:
    """A problem and its V, with V(x*) = 0.

    Attributes:
        uncertainty: The box of w, which holds the ranged parameters and then the disturbances.
        flows, stored: For each mode, the flow that the proof is about, and the one as stored.
        residual: The largest miss that was set to zero.
        shift: Bounds the difference between the stored V and `lyapunov`.
        push: Bounds what a stored field adds to the dV of a recentred one.
    """

    def __init__(
        self, problem: Problem, network: Network, misses: frozenset[float] | None, widening: float
    ) -> None:
        """`misses` holds the sizes of those to set to zero. With None nothing is moved at all."""
        shape = network.graph.inputs, len(network.graph.outputs)
        require(shape == (problem.states, 1), "the network is not a scalar function of the state")
        self.problem, self.centre, self._misses = (
            problem,
            Numbers(problem.equilibrium).exact,
            misses,
        )
        self.residual = self.shift = self.push = ZERO
        pushes = problem.disturbance or NO_AXES
        disturbed = np.flatnonzero((pushes.lower != 0) | (pushes.upper != 0))
        self.uncertainty = problem.ranges.times(
            Box(pushes.lower[disturbed], pushes.upper[disturbed])
        )
        self.flows = self.stored = _closed_loop(problem, disturbed)
        lyapunov = Circuit(problem.states)
        lyapunov.outputs = lyapunov.call_graph(network.graph, lyapunov.inputs, network.name)
        if misses is None:
            value = self._stored_value(lyapunov)
        else:
            smooth = any(circuit.smooth for circuit in (lyapunov, *(f.field for f in self.flows)))
            require(not (smooth or problem.uncertain), "only a piecewise linear loop is recentred")
            stored, (lyapunov, value, shifts) = lyapunov, self._moved(lyapunov)
            if shifts.any():
                self.shift = shifts[0] + magnitude((value - self._stored_value(stored))[0])
            self.flows = [self._recentred(flow, lyapunov) for flow in self.stored]
        lyapunov.outputs = lyapunov.sum((1.0, lyapunov.outputs), bias=-value)
        self.lyapunov, self.widening = lyapunov, exact(widening)
        self.flows = [
            replace(flow, angles=self.widening * abs(flow.rows[:, 1:]).max(1))
            for flow in self.flows
        ]

    def _stored_value(self, function: Circuit) -> Reals:
        """Return the outputs at x*."""
        values = np.resize(self.centre, function.signals)
        for layer, span in function:
            values[span] = layer_values(layer, values)
        finite = all(ball(value).is_finite() for value in values[function.outputs])
        require(finite, "V is undefined at the equilibrium")
        return values[function.outputs]

    def _moved(self, function: Circuit) -> tuple[Circuit, Reals, Reals]:
        """Move kinks onto x*. Return the circuit, its outputs there, and how far they moved."""
        moved = Circuit(len(self.centre))
        values, signals = np.resize(self.centre, function.signals), np.arange(function.signals)
        shifts = np.full(function.signals, ZERO)
        for layer, span in function:
            reads = signals[layer.reads]
            if isinstance(layer, Kink) and any(misses := each(self._miss, values[layer.reads[0]])):
                reads = moved.sum((1.0, reads[0]), bias=-misses)[None]
                values[layer.reads[0]] -= misses
                shifts[span] = each(magnitude, misses)
                values[span] = layer_values(layer, values)
                values[layer.reads[0]] += misses
            else:
                values[span] = layer_values(layer, values)
            signals[span] = moved.add(replace(layer, reads=reads))
        moved.outputs = signals[function.outputs]
        return moved, values[function.outputs], spread(function, shifts)

    def _miss(self, value: Real) -> Real:
        """Return `value` if it is to be set to zero, else 0."""
        in_doubt = isinstance(value, Symbolic) and not sign(value)
        if in_doubt or (self._misses and abs(float(ball(value).mid())) in self._misses):
            self.residual = max(self.residual, magnitude(value))
            return value
        return ZERO

    def _recentred(self, flow: Flow, lyapunov: Circuit) -> Flow:
        """Move the mode's faces onto x*, and if it then holds x*, make it rest there."""
        rows, point = flow.rows.copy(), np.array([ONE, *self.centre])
        rows[:, 0] -= each(self._miss, rows @ point)
        field, successor, drift = self._moved(flow.field)
        motion = successor - self.centre if self.problem.discrete else successor
        if replace(flow, rows=rows).holds(self.centre) and any(motion):
            field.outputs = field.sum((1.0, field.outputs), bias=-motion)
            drift = drift + each(magnitude, motion)
            self.residual = max(self.residual, *map(magnitude, motion))
        if any(drift):
            changes = np.append(drift, np.full(lyapunov.signals - len(drift), ZERO))
            self.push = max(self.push, spread(lyapunov, changes)[0])
        return replace(flow, field=field if any(drift) else flow.field, rows=rows)


def spread(function: Circuit, shifts: Reals) -> Reals:
    """Bound the change of the outputs, if each input or kink's argument is moved by its shift."""
    changes = shifts.copy()
    for layer, span in function if any(shifts) else ():
        if isinstance(layer, Affine):
            changes[span] = layer.sums(each(magnitude, layer.weight.exact), changes)
        elif isinstance(layer, Kink):
            steepest = abs(Numbers(layer.slopes).exact).max(0)
            changes[span] = steepest * (changes[layer.reads[0]] + shifts[span])
        else:
            raise TypeError("Only a piecewise linear network has a constant slope bound.")
    return changes[function.outputs]


def output_ranges(function: Circuit, lower: Reals, upper: Reals) -> tuple[Reals, Reals]:
    """Bound the outputs of a piecewise linear network on a box, by exact interval arithmetic."""
    middle, radius = (np.resize(v / 2, function.signals) for v in (upper + lower, upper - lower))
    for layer, span in function:
        if isinstance(layer, Affine):
            middle[span] = layer_values(layer, middle)
            radius[span] = layer.sums(each(magnitude, layer.weight.exact), radius)
        elif isinstance(layer, Kink):
            low, high = _ends(middle[layer.reads[0]], radius[layer.reads[0]])
            points = np.array([low, high, np.minimum(np.maximum(low, 0 * low), high)])
            values = points * np.where(points < 0, *Numbers(layer.slopes).exact)
            low, high = values.min(0), values.max(0)
            middle[span], radius[span] = (high + low) / 2, (high - low) / 2
        else:
            raise TypeError("Exact intervals need a piecewise linear network.")
    return _ends(middle[function.outputs], radius[function.outputs])


def _ends(middle: Reals, radius: Reals) -> tuple[Reals, Reals]:
    """Return the rational ends of intervals whose middles may be irrational."""
    near = each(lambda x: ball(x).mid().fmpq() if isinstance(x, Symbolic) else x, middle)
    radius = radius + each(magnitude, middle - near)
    return near - radius, near + radius


def _closed_loop(problem: Problem, disturbed: Ints) -> list[Flow]:
    flows, sizes = [], [problem.states, len(problem.range_names), len(disturbed)]
    require(problem.controller is not None or not problem.controls, "the loop is open")
    for plant, domain in problem.plants:
        field = Circuit(sum(sizes))
        x, parameters, pushes = np.split(field.inputs, np.cumsum(sizes[:-1]))
        u = x[:0] if problem.controller is None else _control(field, problem.controller, x)
        field.outputs = field.call_graph(plant, np.concatenate([x, u, parameters]), problem.name)
        field.outputs[disturbed] = field.sum((1.0, field.outputs[disturbed]), (1.0, pushes))
        rows = Numbers(np.column_stack([-domain.q, domain.P]).astype(float)).exact
        flows.append(Flow(field, rows, np.full(len(rows), ZERO)))
    return flows


def _control(field: Circuit, controller: Controller, x: Ints) -> Ints:
    """Add u, less whatever lies beyond its limits."""
    u = field.call_graph(controller.network.graph, x, controller.network.name)
    clipped = u.copy()
    for limit, slopes in ((controller.lower, [[1.0], [0.0]]), (controller.upper, [[0.0], [1.0]])):
        finite = np.isfinite(limit)
        beyond = field.sum((1.0, u[finite]), bias=-limit[finite])
        excess = field.add(Kink(beyond[None], np.repeat(slopes, len(beyond), 1)))
        clipped[finite] = field.sum((1.0, clipped[finite]), (-1.0, excess))
    return clipped


def require_coverage(system: System, region: Box | None, budget: Budget) -> None:
    """Show that every state of `region` lies in a mode.

    Modes are closed and the region has an interior, so a gap would hold an open cell: a list of
    rows over (1, x) that are > 0. Widened modes are tested on each pyramid in which one entry of
    x - x* or of its negative is the largest. That entry is linear, and is at most |x - x*|_1.
    """
    if any(not len(flow.rows) for flow in system.flows):
        return
    one, *axes = np.eye(1 + len(system.centre), dtype=object) * ONE
    walls = [one]
    if region is not None:
        require(bool((region.lower < region.upper).all()), "the region has no interior")
        walls += [axis - exact(low) * one for axis, low in zip(axes, region.lower, strict=True)]
        walls += [exact(high) * one - axis for axis, high in zip(axes, region.upper, strict=True)]
    offsets = [
        s * (axis - x * one) for axis, x in zip(axes, system.centre, strict=True) for s in (1, -1)
    ]
    for largest in offsets if system.widening else [0 * one]:
        pyramid = [largest - other for other in offsets if system.widening and other is not largest]
        guards = (flow.rows - np.outer(flow.angles, largest) for flow in system.flows)
        domains = sorted(([whole(row) for row in guard if any(row)] for guard in guards), key=len)
        cells = [([*map(whole, walls + pyramid)], 0)]
        while cells:
            require_time(budget)
            cell, index = cells.pop()
            require(index < len(domains), "the modes do not cover the states")
            if contradictory((), [*cell, *(-row for row in domains[index])]):
                cells.append((cell, index + 1))
                continue
            for row in domains[index]:
                if not contradictory((), [*cell, row]):
                    cells.append(([*cell, row], index + 1))
                    cell = [*cell, -row]
