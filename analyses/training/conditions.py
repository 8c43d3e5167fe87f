"""The Lyapunov conditions as graphs of the design variables, whose output 0 is the violation.

On a sublevel set, the violation is that of Yang et al. (2024): the lesser of how much a condition
fails and how deep the state lies in the set. Training may then mend a state, or move it out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.analyses.system.linearised import LinearLoop
from lyapcert.analyses.training.design import Design, sample
from lyapcert.analyses.verification.obligations import exit_conditions, landing, required_region
from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.conditions.lyapunov import (
    Condition,
    Name,
    decay_ratio,
    decrease,
    height_ratio,
    positivity,
)
from lyapcert.encoders.conditions.sublevel import confined, walls

_EPS1 = 0.01
"""Stands in for an omitted eps1: with none at all, V = 0 would have no violation."""
_NEAREST = 1e-3
"""Samples come no closer to x* than this share of the region, and no state weighs as if it did."""
_MARGIN = 0.05
"""A proof needs room, so training asks this share more of eps1, the level, the floor and so on."""


@dataclass(frozen=True)
class Target:
    """What to train for, beyond both conditions on the whole of a piecewise linear problem.

    Attributes:
        level: No trajectory may leave the set V <= level. Infinite if any may.
        throughout: The conditions must hold on the whole region, and not only on that set.
        floor: Under a disturbance, V need not fall below this. Otherwise 0.
        degree: The power of |x - x*|_1 with which V grows from x*.
        rate: The loop's typical speed, which is the share of V that a typical dV is.
        spare: A decay rate that the loop can easily afford on top of eps2.
    """

    level: float
    throughout: bool
    floor: float
    degree: int
    rate: float
    spare: float

    @classmethod
    def of(cls, loop: Centred, degree: int, level: float | None, floor: float | None) -> Target:
        """Choose what is left open. The floor is by default half of the level."""
        region = required_region(loop.problem, loop.problem.region)
        highest = level or math.inf
        if loop.disturbed and level is None:
            rng = np.random.default_rng(0)
            edge = np.vstack([wall.sample(rng, 64) for wall in walls(region)])
            highest = float(np.quantile(np.abs(loop.lyapunov(edge)), 0.1)) or 1.0
        floor = (floor or highest / 2) if loop.disturbed else 0.0
        linear = LinearLoop.of(loop.problem, region)
        rate = linear.typical_rate
        spare = max(min(_MARGIN * rate, 0.3 * linear.slowest_rate), 1e-3 * rate)
        return cls(highest, level is None, floor, degree, rate, spare)


@dataclass(frozen=True, eq=False)
class Conditions:
    """Positivity, decrease in each mode and, with a level, invariance at each wall.

    Attributes:
        margins: With a `target`, ask for more than the problem states, in a form fit for descent.
    """

    design: Design
    target: Target | None = None
    margins: bool = True

    @property
    def problem(self) -> Problem:
        return self.design.problem

    @cached_property
    def stated(self) -> Conditions:
        """The same conditions with no margin, and with the sublevel set as a constraint."""
        return self if self.target is None else replace(self, margins=False)

    @property
    def eps1(self) -> float:
        eps1, target = self.problem.eps1, self.target
        if target is None or self.problem.region is None:
            return eps1 or _EPS1
        if eps1 or not self.margins:
            return (eps1 or 0.0) * (1 + _MARGIN * self.margins)
        size = float(self.problem.region.radius.sum())
        return _EPS1 * (size if target.level == math.inf else target.level) / size**target.degree

    @cached_property
    def terms(self) -> tuple[Condition, ...]:
        """The conditions, whose graphs read a state and then the values of any uncertainty."""
        lyapunov, region = self.design.lyapunov, self.problem.region
        degree = self.target.degree if self.target else 1
        graph = positivity(lyapunov, self.problem.equilibrium, self.eps1, degree)
        if self.target and not (self.margins or self.target.throughout):
            graph = confined(graph, lyapunov, self.target.level)
        first = Condition("positivity", "Positivity", graph, region, degree=degree)
        return first, *self._decreases(degree), *self._exits()

    @cached_property
    def smooth(self) -> bool:
        return any(term.graph.smooth for term in self.terms)

    def ratios(self, floor: float) -> list[Graph]:
        """Return -V / |x - x*|_1, then dV / max(V, `floor` |x - x*|_1) in each mode."""
        lyapunov, x = self.design.lyapunov, self.problem.equilibrium
        flows, discrete = self.design.flows, self.problem.discrete
        decays = [decay_ratio(lyapunov, flow, discrete, x, floor) for flow in flows]
        return [height_ratio(lyapunov, x), *decays]

    @cached_property
    def boxes(self) -> tuple[list[Box], ...]:
        """Where each term is maximised. Without a region, on faces of the unit box about x*."""
        x = self.problem.equilibrium
        faces = [Box(x + face.lower, x + face.upper) for face in Directions(len(x)).faces()]
        return tuple(
            [
                box.times(term.uncertainty)
                for box in (faces if term.domain is None else [term.domain])
                if term.mode is None or self.design.flows[term.mode].may_act_in(box)
            ]
            for term in self.terms
        )

    @property
    def scale(self) -> float:
        """The order of the least value that V may take on the edge of the boxes."""
        region = self.problem.region
        if self.target and self.target.level < math.inf:
            return _EPS1 * self.target.level
        eps1 = self.problem.eps1 or _EPS1
        return eps1 * (1.0 if region is None else float((region.upper - region.lower).min()))

    def numbers(self, name: Name) -> list[int]:
        """Return the positions in `terms` of one condition."""
        return [number for number, term in enumerate(self.terms) if term.name == name]

    def sample(self, rng: np.random.Generator, count: int) -> Floats:
        """Return random states. In a region, half of them are spread over the scales about x*."""
        return sample(self.problem, rng, count, _NEAREST)

    def points(self, number: int, states: Floats, rng: np.random.Generator) -> Floats:
        """Turn states into inputs of one term: onto its wall, and with an extreme uncertainty."""
        term = self.terms[number]
        if term.domain is not None:
            states = states.clip(term.domain.lower, term.domain.upper)
        if term.mode is not None:
            states = states[(self.design.flows[term.mode].guard(states) <= 0).all(1)]
        return np.hstack([states, term.uncertainty.corners(rng, len(states))])

    def emphasis(self, states: Floats, degree: int = 1) -> Floats:
        """Return 1 for a state on the edge of the boxes, and more for one closer to x*.

        Violations shrink with the distance from x* to the power `degree`, but matter as much there.
        """
        x, region = self.problem.equilibrium, self.problem.region
        if region is None:
            return np.ones(len(states))
        shares = np.maximum((states - x) / (region.upper - x), (states - x) / (region.lower - x))
        return np.maximum(shares.max(1), _NEAREST) ** -degree

    @cached_property
    def _loop(self) -> Centred:
        design = self.design
        return Centred(self.problem, design.parts[0].network, design.lyapunov, design.flows, True)

    def _decreases(self, degree: int) -> Iterator[Condition]:
        problem, lyapunov, target = self.problem, self.design.lyapunov, self.target
        spare = target.spare if target and self.margins else 0.0
        for flow in self.design.flows:
            graph = decrease(lyapunov, flow, problem.discrete, (problem.eps2 or 0.0) + spare)
            if target is not None:
                level = math.inf if target.throughout else target.level
                if self.margins:
                    graph = _capped(graph, 1 / target.rate, lyapunov, (1 + _MARGIN) * level)
                else:
                    graph = confined(graph, lyapunov, level)
                floor = (1 - _MARGIN * self.margins) * target.floor
                graph = confined(graph, landing(self._loop, flow), above=floor)
            power = 0 if target and target.floor else degree
            place = problem.region, flow.uncertainty, flow.mode
            yield Condition("decrease", "Decrease", graph, *place, degree=power)

    def _exits(self) -> Iterator[Condition]:
        """Yield for each wall how deep in the set the states lie that x' takes out through it."""
        target, region, margin = self.target, self.problem.region, _MARGIN * self.margins
        if target is None or region is None or target.level == math.inf:
            return
        for term in exit_conditions(self._loop, region):
            builder = Builder(term.graph.inputs)
            outflow, guard = np.split(builder.call(term.graph, builder.input), [1])
            value = builder.call(self.design.lyapunov, builder.input[: self.problem.states])
            depth = builder.combine((-1.0, value), bias=(1 + margin) * target.level)
            nearly = 0.1 * margin * min(target.rate, 1.0) * region.radius[(term.wall or 0) // 2]
            staying = builder.combine((-1.0, outflow), bias=-nearly)
            yield replace(term, graph=builder.finish(depth, staying, guard))


def _capped(graph: Graph, factor: float, lyapunov: Graph, level: float) -> Graph:
    """Replace output 0 by the lesser of `factor` times itself and level - V."""
    builder = Builder(graph.inputs)
    violation, guard = np.split(builder.call(graph, builder.input), [1])
    violation = builder.combine((factor, violation))
    if level < math.inf:
        value = builder.call(lyapunov, builder.input[: lyapunov.inputs])
        # min(a, b) = a - relu(a - b)
        excess = builder.combine((1.0, violation), (1.0, value), bias=-level, left=0.0)
        violation = builder.combine((1.0, violation), (-1.0, excess))
    return builder.finish(violation, guard)
