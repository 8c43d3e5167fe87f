"""What the families of candidates share: the system as cones, and the best weights by bisection.

Nothing here is trusted: a candidate's rate is a float64 estimate that only decides what to verify.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import matrix_balance, solve_continuous_lyapunov
from scipy.sparse import csr_array

from lyapcert.adapters.highs import solve_lp
from lyapcert.analyses.system.cones import ConicPiece
from lyapcert.core.arrays import Floats, Matrix
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.milp.program import Status

_MOST_CORNER_STATES = 8
_HEAVIEST = 1e6
_ROUGHLY = 0.3


@dataclass(frozen=True)
class RateGoal:
    """The rates that are sought.

    Attributes:
        needed: What a candidate must beat.
        enough: What there is no use in going past.
        precision: The relative gain that is not worth looking for.
    """

    needed: float
    enough: float
    precision: float


@dataclass(frozen=True, eq=False)
class Candidate:
    """A positively homogeneous V with V(y) >= |y|_inf, in the coordinates y = basis @ (x - x*)."""

    graph: Graph
    basis: Floats
    rate: float

    def lyapunov(self, problem: Problem) -> Graph:
        """Return V as a function of x, scaled to at least twice eps1 |x - x*|_1 and |x - x*|_1."""
        scale = max(1.0, 2 * (problem.eps1 or 0.0)) * np.abs(np.linalg.inv(self.basis)).sum()
        states = problem.states
        builder = Builder(states)
        d = builder.input
        if problem.equilibrium.any():
            d = builder.combine((1.0, d), bias=-problem.equilibrium)
        stages = []
        for stage in self.graph.stages:
            weight, direct = np.array(stage.weight), stage.reads < states
            if direct.any():
                weight[:, direct] = weight[:, direct] @ (scale * self.basis)
            stages.append(replace(stage, weight=weight))
        return builder.finish(builder.call(replace(self.graph, stages=tuple(stages)), d))


@dataclass(frozen=True, eq=False)
class ConicSystem:
    """A system in the coordinates y = basis @ (x - x*).

    Attributes:
        cones: The motion next to x*.
        flows: The flows in x, where the cones do not describe the whole region; else empty.
    """

    problem: Problem
    cones: tuple[ConicPiece, ...]
    flows: tuple[Flow, ...]
    basis: Floats

    @property
    def states(self) -> int:
        return self.problem.states

    @property
    def discrete(self) -> bool:
        return self.problem.discrete

    @property
    def matrices(self) -> Floats:
        return np.array([cone.A for cone in self.cones])

    @property
    def generators(self) -> Floats:
        """The matrices that give the change of the state: A - I in discrete time, else A."""
        return self.matrices - self.discrete * np.eye(self.states)

    @property
    def pace(self) -> float:
        """The size of a typical rate."""
        sizes = np.abs(np.linalg.eigvals(self.generators))
        pace = float(np.median(sizes) or sizes.max() or 1.0)
        return min(pace, 1.0) if self.discrete else pace

    def transformed(self, basis: Floats) -> ConicSystem:
        """Return the system in the coordinates basis @ y."""
        cones = tuple(cone.transformed(basis) for cone in self.cones)
        return replace(self, cones=cones, basis=basis @ self.basis)

    def along(self, axes: Floats) -> ConicSystem:
        """Return the system in the coordinates whose axes are the columns of `axes`."""
        return self.transformed(np.linalg.inv(axes).astype(float))

    def near(self, directions: Floats) -> tuple[Floats, Floats]:
        """Return the states and motions of every cone at each of the `directions` that it holds."""
        states = [directions[cone.holds(directions)] for cone in self.cones]
        motions = [y @ cone.A.T for y, cone in zip(states, self.cones, strict=True)]
        return np.vstack(states), np.vstack(motions)

    def far(self, directions: Floats, shares: Floats) -> tuple[Floats, Floats]:
        """Return states and motions along `directions`, at `shares` of the way to the boundary.

        Each pair is scaled to a unit state, which no homogeneous V can tell from the true one.
        """
        region, centre = self.problem.region, self.problem.equilibrium
        if region is None or not self.flows:
            return directions[:0], directions[:0]
        d = np.linalg.solve(self.basis, directions.T).T
        d /= np.maximum(d / (region.upper - centre), d / (region.lower - centre)).max(1)[:, None]
        x = centre + np.multiply.outer(shares, d).reshape(-1, self.states)
        inside = [x[(flow.guard(x) <= 0).all(1)] for flow in self.flows]
        motions = np.vstack([f.field(x) for f, x in zip(self.flows, inside, strict=True)])
        states = (np.vstack(inside) - centre) @ self.basis.T
        sizes = np.linalg.norm(states, axis=1, keepdims=True)
        return states / sizes, (motions - self.discrete * centre) @ self.basis.T / sizes

    def corners(self) -> Floats:
        """Return the directions of the region's corners, if they matter and are few."""
        region = self.problem.region
        if region is None or not self.flows or self.states > _MOST_CORNER_STATES:
            return np.empty((0, self.states))
        grid = np.meshgrid(*np.column_stack([region.lower, region.upper]))
        return (np.reshape(grid, (self.states, -1)).T - self.problem.equilibrium) @ self.basis.T


def whitened(system: ConicSystem) -> ConicSystem:
    """Return `system` in coordinates whose 2-norm averages the modes' quadratic Lyapunov norms."""
    _, (scales, _) = matrix_balance(np.abs(system.generators).sum(0), permute=False, separate=True)
    system = system.transformed(np.diag(1 / scales))
    identity = np.eye(system.states)
    total = np.zeros_like(identity)
    for matrix in system.matrices:
        if system.discrete:
            # The Cayley transform has the same quadratic Lyapunov functions.
            matrix = matrix / max(1.0, 1.001 * np.abs(np.linalg.eigvals(matrix)).max())
            matrix = np.linalg.solve(matrix + identity, matrix - identity)
        values = np.linalg.eigvals(matrix)
        shift = max(0.0, values.real.max() + 1e-6 * (np.abs(values).max() or system.pace))
        form = solve_continuous_lyapunov((matrix - 2 * shift * identity).T, -identity)
        total += form / np.trace(form)
    return system.transformed(square_root(total))


def square_root(form: Floats) -> Floats:
    """Return the symmetric root of a quadratic form, scaled to norm 1 and kept invertible."""
    values, vectors = np.linalg.eigh(form)
    return (vectors * np.sqrt(np.maximum(values / values[-1], 1e-12))) @ vectors.T


def best_weights(
    change: Matrix, value: Matrix, goal: RateGoal, budget: Budget, guess: float = -math.inf
) -> tuple[Floats, float]:
    """Return weights w >= 1 and the greatest rate found with change @ w <= -rate * value @ w.

    Each row is a state, with dV = change @ w and V = value @ w. Of the weights that reach a rate,
    the lightest are taken, which keeps V tame where the conditions leave it free. Rates are
    bisected, from the goal and the `guess`, on a scale that is logarithmic on both sides of zero.
    """
    change, value = csr_array(change), csr_array(value)
    weights = np.ones(value.shape[1])
    unit = goal.needed or goal.enough / 64
    rates = _rate(change, value, weights), goal.needed, goal.enough, guess
    low, needed, high, hint = (math.asinh(rate / unit) for rate in rates)
    probe = high
    while high - low > (goal.precision if high > needed else _ROUGHLY) and not budget.expired:
        target = unit * math.sinh(probe)
        rows = (change + target * value) / max(unit, abs(target))
        solution = solve_lp(-1.0, rows, 0.0, lower=1.0, upper=_HEAVIEST, budget=budget)
        if solution.status == Status.OPTIMAL and solution.x is not None:
            weights, low = solution.x, probe
        else:
            high = probe
        probe = hint if low < hint < high else (low + high) / 2
    return weights, _rate(change, value, weights)


def _rate(change: csr_array, value: csr_array, weights: Floats) -> float:
    return float(-((change @ weights) / (value @ weights)).max())
