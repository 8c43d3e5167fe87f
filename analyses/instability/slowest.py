"""The least stable motion next to x*: a beam search over the switching, and then a proof of it.

The orbits worth checking are short sequences of modes, invariant rays, and the near returns of the
fastest-growing run. Growth with no repeating orbit is proved by Chetaev's theorem: see `expands`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, pairwise, product

import numpy as np
from flint import fmpq, fmpq_mat
from scipy.linalg import expm

from lyapcert.analyses.instability.orbits import Evidence, Leg, Orbit, check
from lyapcert.analyses.system.cones import ConicPiece, LocalSystem, local_system
from lyapcert.core.arrays import Floats, Ints, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query
from lyapcert.core.rational import evaluate_exactly, rationals
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Directions
from lyapcert.encoders.conditions.lyapunov import decrease, positivity
from lyapcert.encoders.dynamics import Flow
from lyapcert.engines.search import decide

_STEPS = 600
_BEAM = 192
_SHOWN = 12
_MOST_CHECKS = 48
_FINEST_STEP = 0.05
_EXACT_NEWTON_STEPS = 8
_BESIDE = 0.01
"""How far from x* the stored loop may rest, as a share of the region or of x* itself."""
_MOST_SEQUENCES = 100
_SHORT = 16
_SHARES = np.linspace(0, 1, 33)


@dataclass(frozen=True, eq=False)
class _Run:
    """A trajectory of the cones. Sliding shows in it as chatter.

    Attributes:
        choices: (steps,) the cone of each step.
        directions: (steps + 1, n), and `logs` (steps + 1,): the state is exp(log) * direction.
        dt: The length of a step; 1 in discrete time.
    """

    choices: Ints
    directions: Floats
    logs: Floats
    dt: float

    @property
    def exponent(self) -> float:
        """The growth from the peak of the second quarter to that of the last, past transients."""
        _, second, _, last = np.array_split(self.logs, 4)
        return float(last.max() - second.max()) / (self.dt * len(self.choices) / 2)

    def evidence(self, cones: Sequence[ConicPiece]) -> Evidence:
        """Return its first steps, unchecked."""
        states = np.exp(self.logs[: _SHOWN + 1, None]) * self.directions[: _SHOWN + 1]
        modes = tuple(cones[choice].mode for choice in self.choices[:_SHOWN])
        return Evidence(
            kind="simulation",
            exponent=self.exponent,
            states=states,
            modes=modes,
            arithmetic="float64",
        )


def _worst_run(
    cones: Sequence[ConicPiece], dt: float | None, starts: Floats, basis: Floats, budget: Budget
) -> _Run | None:
    """Return the run from `starts` that ends largest, or None if all die out.

    Of the states with about one direction in the coordinates `basis`, only the largest lives on,
    so that a switch which pays off late is not crowded out by those that pay at once.
    """
    matrices = np.array([cone.A for cone in cones])
    maps = (matrices if dt is None else expm(dt * matrices)).swapaxes(1, 2)
    states = len(basis)
    cell = 0.03 * (states - 1) if states > 1 else 1.0
    mixer = np.random.default_rng(0).integers(1, 2**40, states)
    d = starts / np.linalg.norm(starts @ basis.T, axis=1, keepdims=True)
    logs = np.zeros(len(d))
    history = [(np.empty(0, int), np.empty(0, int), d, logs)]
    for _ in range(_STEPS):
        choices, parents = np.argwhere(np.array([cone.holds(d) for cone in cones])).T
        d = (d @ maps)[choices, parents]
        y = d @ basis.T
        sizes = np.linalg.norm(y, axis=1)
        alive = np.flatnonzero(sizes > 0)
        if not len(alive) or budget.expired:
            return None
        logs = logs[parents[alive]] + np.log(sizes[alive])
        order = np.argsort(-logs, kind="stable")
        cells = np.rint(y[alive] / (cell * sizes[alive, None])).astype(int) @ mixer
        best = order[np.sort(np.unique(cells[order], return_index=True)[1])[:_BEAM]]
        kept = alive[best]
        d, logs = d[kept] / sizes[kept, None], logs[best]
        history.append((choices[kept], parents[kept], d, logs))
    at, path = 0, []
    for choices, parents, d, logs in history[:0:-1]:
        path.append((choices[at], d[at], logs[at]))
        at = parents[at]
    chosen, directions, sizes = (np.array(column) for column in zip(*path[::-1], strict=True))
    return _Run(chosen, np.vstack([history[0][2][at], directions]), np.append(0, sizes), dt or 1.0)


@dataclass(frozen=True, eq=False)
class Slowest:
    """The motion with the greatest exponent that was `checked`, and that was `simulated`."""

    checked: Evidence | None
    simulated: Evidence | None


def slowest_motion(
    local: LocalSystem, discrete: bool, starts: Floats, basis: Floats, budget: Budget
) -> Slowest:
    """Search from the directions `starts`, measuring sizes in the coordinates `basis`."""
    cones = local.cones
    orbits = list(_short_sequences(cones) if discrete else _ray_orbits(cones))
    simulated = None
    for dt in [None] if discrete else _time_steps(local):
        budget.progress("looking for motion that grows")
        run = _worst_run(cones, dt, starts, basis, budget)
        if run is not None:
            orbits += _near_returns(run, cones, discrete)
            simulated = simulated or run.evidence(cones)
    # Of equal guesses the shortest goes first, since the others are its repetitions.
    orbits.sort(key=lambda orbit: (-float(f"{orbit.exponent:.9g}"), len(orbit.legs)))
    # A stored square root is not the true one, so no statement about it would be exact.
    exact = not any(flow.field.irrational for flow in local.flows)
    best = None
    for orbit in orbits[: _MOST_CHECKS * exact]:
        if budget.expired or (best and orbit.exponent <= best.exponent + 1e-3 * abs(best.exponent)):
            break
        found = check(orbit)
        if found and (best is None or found.exponent > best.exponent):
            best = found
    return Slowest(best, simulated)


def _time_steps(local: LocalSystem) -> list[float]:
    """Return a step that resolves the fastest motion, and longer ones that reach the slowest."""
    speeds = np.abs(np.linalg.eigvals([cone.A for cone in local.cones]))
    fastest = speeds.max() or 1.0
    spread = fastest / speeds[speeds > 1e-4 * fastest].min(initial=fastest)
    return [_FINEST_STEP * k / fastest for k in (1, 8, 64) if k == 1 or k < 4 * spread]


def _short_sequences(cones: Sequence[ConicPiece]) -> Iterator[Orbit]:
    """Yield the discrete-time orbits of the shortest sequences, which may repel a simulation."""
    for length in range(1, 5):
        if length == 1 or len(cones) ** length <= _MOST_SEQUENCES:
            for sequence in product(cones, repeat=length):
                yield from _eigenrays(tuple(Leg(cone) for cone in sequence))


def _ray_orbits(cones: Sequence[ConicPiece]) -> Iterator[Orbit]:
    """Yield the continuous-time orbits of single modes, and of sliding between two."""
    for cone in cones:
        if not len(cone.guard):
            duration = 1 / (np.abs(np.linalg.eigvals(cone.A)).max() or 1.0)
            yield from _eigenrays((Leg(cone, duration),))
        for value, ray in _real_pairs(cone.A):
            if len(cone.guard) and cone.holds(ray):
                yield Orbit("ray", (Leg(cone),), ray, value, value)
    for first, second in combinations(cones, 2):
        if first.mode != second.mode:
            for wall in np.flatnonzero((first.P @ second.P.T < 1e-12 - 1).any(1)):
                yield from _sliding(first, second, int(wall))


def _sliding(first: ConicPiece, second: ConicPiece, wall: int) -> Iterator[Orbit]:
    """Yield the eigenvectors of the modes' mixtures that come nearest to lying on the wall."""
    normal, found = first.P[wall], []
    for share in _SHARES:
        for value, ray in _real_pairs((1 - share) * first.A + share * second.A):
            ray, miss = ray - (normal @ ray) * normal, abs(normal @ ray)
            if miss < 0.3 and first.holds(ray) and second.holds(ray):
                legs = (Leg(first, float(share), wall, second),)
                found.append((value <= 0, miss, Orbit("ray", legs, ray, value, value)))
    found.sort(key=lambda entry: entry[:2])
    yield from (orbit for *_, orbit in found[:4])


def _near_returns(run: _Run, cones: Sequence[ConicPiece], discrete: bool) -> Iterator[Orbit]:
    """Yield the stretches of `run` that are short, or end nearer their start than shorter ones."""
    cuts = np.arange(len(run.choices)) if discrete else np.flatnonzero(np.diff(run.choices)) + 1
    legs = [_leg(run, cones, a, b, discrete) for a, b in pairwise(cuts.tolist())]
    last = math.ceil(0.9 * len(legs))
    nearest = np.inf
    for first in range(last - 1, -1 if discrete else max(-1, last - _SHORT), -1):
        a, b = cuts[first], cuts[last]
        sequence = tuple(legs[first:last])
        distance = np.linalg.norm(run.directions[a] - run.directions[b])
        if len(sequence) > _SHORT and distance >= 0.9 * nearest:
            continue
        nearest = min(nearest, float(distance))
        if all(leg.wall is None for leg in sequence):
            yield from _eigenrays(sequence)
        elif sequence[0].cone is cones[run.choices[b]]:
            growth = run.logs[b] - run.logs[a]
            exponent = growth / ((b - a) * run.dt)
            yield Orbit("arcs", sequence, run.directions[a], math.exp(min(growth, 700)), exponent)


def _leg(run: _Run, cones: Sequence[ConicPiece], start: int, end: int, discrete: bool) -> Leg:
    cone = cones[run.choices[start]]
    if discrete:
        return Leg(cone)
    left = not cone.holds(run.directions[end])
    wall = int((cone.P @ run.directions[end]).argmax()) if left else None
    return Leg(cone, float((end - start) * run.dt), wall)


def _eigenrays(legs: tuple[Leg, ...]) -> Iterator[Orbit]:
    """Yield the orbits of legs that end on no wall: the eigenvectors of their product."""
    duration = sum(leg.amount for leg in legs)
    maps = [expm(leg.amount * leg.cone.A) if duration else leg.cone.A for leg in legs]
    products = [np.eye(len(maps[0]))]
    with np.errstate(over="ignore", invalid="ignore"):
        for matrix in maps:
            products.append(matrix @ products[-1])
    if not np.abs(products).max() < 1e150:
        return
    if any(len(leg.cone.guard) for leg in legs):
        pairs = [
            (value, ray)
            for value, ray in _real_pairs(products[-1])
            if all(leg.cone.holds(m @ ray) for leg, m in zip(legs, products, strict=False))
        ]
    else:
        values, vectors = np.linalg.eig(products[-1])
        top = np.abs(values).argmax()
        pairs = [(float(abs(values[top])), vectors[:, top].real)]
    for value, ray in pairs:
        if value > 0:
            exponent = math.log(value) / (duration or len(legs))
            yield Orbit("arcs" if duration else "steps", legs, ray, value, exponent)


def _real_pairs(matrix: Floats) -> list[tuple[float, Floats]]:
    """Return the real eigenvalues, each with both of its unit eigenvectors."""
    values, vectors = np.linalg.eig(matrix)
    real = np.flatnonzero(values.imag == 0)
    return [(float(values[i].real), sign * vectors[:, i].real) for i in real for sign in (1, -1)]


def expands(local: LocalSystem, discrete: bool, size: Graph, growth: float, budget: Budget) -> bool:
    """Prove that the homogeneous function `size` is positive, with d(size) >= growth * size."""
    directions = Directions(size.inputs)
    negated = compose(size, affine_graph(-np.ones((1, 1))))
    queries = [Query(positivity(size, np.zeros(size.inputs), 0.0), directions, strict=True)]
    queries += [Query(decrease(negated, f, discrete, -growth), directions) for f in local.flows]
    return decide(queries, budget).verdict == Verdict.PROVED


def exact_equilibrium(problem: Problem, flows: tuple[Flow, ...]) -> Rationals | None:
    """Return a state beside x* that the stored `flows` fix exactly, by Newton's method."""
    centre, region = problem.equilibrium, problem.region
    size = np.abs(centre).max() or 1.0 if region is None else region.upper - region.lower
    x, identity = rationals(centre), np.eye(problem.states, dtype=int)
    for _ in range(_EXACT_NEWTON_STEPS):
        acting = [flow for flow in flows if (evaluate_exactly(flow.guard, x) <= 0).all()]
        if not acting or (np.abs(x - centre) > _BESIDE * size).any():
            return None
        motions = [evaluate_exactly(flow.field, x) - problem.discrete * x for flow in acting]
        moving = [(f, motion) for f, motion in zip(acting, motions, strict=True) if motion.any()]
        if not moving:
            return x
        flow, motion = moving[0]
        jacobian = local_system((flow,), x).cones[0].matrix - problem.discrete * identity
        try:
            step = _exact_matrix(jacobian).solve(_exact_matrix(motion[:, None]))
        except ZeroDivisionError:
            return None
        x = x - [Fraction(int(entry.p), int(entry.q)) for entry in step.entries()]
    return None


def _exact_matrix(values: Rationals) -> fmpq_mat:
    return fmpq_mat([[fmpq(v.numerator, v.denominator) for v in row] for row in values])
