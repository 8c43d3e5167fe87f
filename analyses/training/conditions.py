"""Both Lyapunov conditions as graphs of the design variables: as differences, and as ratios."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lyapcert.analyses.training.design import Design, sample
from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.conditions.lyapunov import Name, decrease, positivity
from lyapcert.encoders.conditions.ratios import decay_ratio, height_ratio
from lyapcert.encoders.dynamics import Flow

_EPS1 = 0.01
"""Stands in for an omitted eps1: with none at all, V = 0 would have no violation."""
_NEAREST = 1e-3
"""Samples come no closer to x* than this share of the region, and no state weighs as if it did."""


@dataclass(frozen=True, eq=False)
class Conditions:
    """Positivity, and then decrease in each mode, for the V and the loop of a `design`."""

    design: Design

    @property
    def problem(self) -> Problem:
        return self.design.problem

    @property
    def eps1(self) -> float:
        return self.problem.eps1 or _EPS1

    @cached_property
    def graphs(self) -> tuple[Graph, ...]:
        """The query graph of positivity, and then that of decrease in each mode."""
        falls = (self._decrease(self.design.lyapunov, flow) for flow in self.design.flows)
        return positivity(self.design.lyapunov, self.problem.equilibrium, self.eps1), *falls

    def ratios(self, floor: float) -> list[Graph]:
        """Return -V / |x - x*|_1, then dV / max(V, `floor` |x - x*|_1) in each mode."""
        lyapunov, x, discrete = (
            self.design.lyapunov,
            self.problem.equilibrium,
            self.problem.discrete,
        )
        decays = [decay_ratio(lyapunov, flow, discrete, x, floor) for flow in self.design.flows]
        return [height_ratio(lyapunov, x), *decays]

    @cached_property
    def paired(self) -> Graph:
        """The violation of decrease as a function of (x, x'), whichever mode gave x'."""
        size = self.problem.states
        builder = Builder(2 * size)
        x, successor = builder.input[:size], builder.input[size:]
        lyapunov = builder.finish(builder.call(self.design.lyapunov, x))
        field, guard = builder.finish(successor, successor), builder.finish(x[:0])
        return self._decrease(lyapunov, Flow(0, field, guard))

    @cached_property
    def tunes_flows(self) -> bool:
        """Whether x' depends on the parameters."""
        stages = (stage for flow in self.design.flows for stage in flow.field.stages)
        return any((origin >= 0).any() for stage in stages for origin in stage.origin.values())

    @cached_property
    def boxes(self) -> tuple[list[Box], ...]:
        """Where each of `graphs` is maximised: the region, or faces of the unit box about x*."""
        x, region = self.problem.equilibrium, self.problem.region
        faces = [Box(x + face.lower, x + face.upper) for face in Directions(len(x)).faces()]
        whole = faces if region is None else [region]
        return whole, *(
            [box for box in whole if flow.may_act_in(box)] for flow in self.design.flows
        )

    @property
    def scale(self) -> float:
        """The order of the least value that V may take on the edge of the boxes."""
        region = self.problem.region
        return self.eps1 * (1.0 if region is None else float((region.upper - region.lower).min()))

    def numbers(self, condition: Name) -> range:
        """Return the positions in `graphs` of one condition."""
        return range(1) if condition == "positivity" else range(1, len(self.graphs))

    def sample(self, rng: np.random.Generator, count: int) -> Floats:
        """Return random states. In a region, half of them are spread over the scales about x*."""
        return sample(self.problem, rng, count, _NEAREST)

    def emphasis(self, states: Floats) -> Floats:
        """Return 1 for a state on the edge of the boxes, and more for one closer to x*.

        Violations shrink in step with the distance from x*, but matter as much there.
        """
        x, region = self.problem.equilibrium, self.problem.region
        if region is None:
            return np.ones(len(states))
        shares = np.maximum((states - x) / (region.upper - x), (states - x) / (region.lower - x))
        return 1 / np.maximum(shares.max(1), _NEAREST)

    def _decrease(self, lyapunov: Graph, flow: Flow) -> Graph:
        return decrease(lyapunov, flow, self.problem.discrete, self.problem.eps2 or 0.0)
