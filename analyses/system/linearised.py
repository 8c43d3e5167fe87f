"""What the linearised loop says: the input that holds x*, LQR gains, and Lyapunov ellipsoids.

States are scaled by the region and inputs by their limits, so no result depends on their units.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from lyapcert.core.arrays import Floats
from lyapcert.core.derivatives import jacobian_at
from lyapcert.core.errors import InputError
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import Flow, closed_loop, open_loop

_NEARBY = 1e-6
"""Jacobians are averaged over states this share of the region from x*, which may lie on a kink."""
_SAME = 1e-4
"""Jacobians that differ by less than this share belong to one smooth piece."""
_NEWTON_STEPS = 30
_AT_REST = 1e-6
_INPUT_COSTS = (1.0, 0.1, 10.0, 0.01)
_EXTRA_DECAY = (0.0, 0.5, 0.8)
"""Shares of the slowest mode's rate at which the Lyapunov ellipsoids are made to shrink."""


@dataclass(frozen=True, eq=False)
class LinearLoop:
    """x' = A (x - x*) + E w for w in the unit box, which stands for all uncertainty.

    Attributes:
        differentiable: If not, pieces or modes meet at x*, and A is the mean of theirs.
    """

    A: Floats
    E: Floats
    discrete: bool
    scale: Floats
    differentiable: bool

    @classmethod
    def of(cls, problem: Problem, region: Box) -> LinearLoop:
        flows = closed_loop(problem)
        uncertainty = flows[0].uncertainty
        jacobians = _jacobians(problem, region, flows, uncertainty.centre)
        A, E = np.split(jacobians.mean(0), [problem.states], 1)
        scaled = jacobians[..., : len(A)] * region.radius / region.radius[:, None]
        differentiable = bool(np.ptp(scaled, axis=0).max() <= _SAME * np.abs(scaled).max())
        # A disturbance need not be centred on zero, which is where x* rests.
        offsets = np.abs(uncertainty.centre) * (np.arange(E.shape[1]) >= len(problem.range_names))
        return cls(
            A, E * (uncertainty.radius + offsets), problem.discrete, region.radius, differentiable
        )

    @property
    def exponents(self) -> np.ndarray:
        """The eigenvalues in continuous time, or else their logarithms: growth in unit time."""
        values = np.linalg.eigvals(self.A).astype(complex)
        return np.log(np.where(np.abs(values) < 0.1, 0.1, values)) if self.discrete else values

    @property
    def slowest_rate(self) -> float:
        """The decay rate of the slowest mode; negative if the loop is unstable."""
        return -float(self.exponents.real.max())

    @property
    def typical_rate(self) -> float:
        """The geometric mean of the modes' speeds."""
        return float(np.exp(np.log(np.abs(self.exponents) + 1e-300).mean()))

    def ellipsoids(self) -> Iterator[Floats]:
        """Yield solutions P of Lyapunov's equation for several weights. The loop must be stable."""
        for share in _EXTRA_DECAY:
            A = self._slowed(share * self.slowest_rate)
            for weights in (self.scale**-2.0, np.ones(len(A))):
                yield self._gramian(A.T, np.diag(weights))
            yield np.linalg.inv(self._gramian(A, np.diag(self.scale**2)))

    def shrinks(self, P: Floats) -> bool:
        """Whether x'Px is a Lyapunov function of the loop, in float64."""
        change = self.A.T @ P @ self.A - P if self.discrete else self.A.T @ P + P @ self.A
        try:
            return bool(linalg.eigh(change, P, eigvals_only=True)[-1] < 0)
        except np.linalg.LinAlgError, ValueError:
            return False

    def disturbed_ellipsoid(self) -> Floats | None:
        """Return the P of a small set x'Px <= 1 that no disturbance can leave, if there is any.

        It is the ellipsoid of least volume among those of Schweppe's outer bound.
        """
        if not (pushes := np.count_nonzero(np.abs(self.E / self.scale[:, None]).max(0) > 1e-5)):
            return None
        spread = pushes * self.E @ self.E.T
        spread += 1e-4 * (spread.diagonal() / self.scale**2).max() * np.diag(self.scale**2)
        shapes = []
        for rate in self.slowest_rate * np.linspace(0.1, 0.9, 17):
            share = -np.expm1(-2 * rate) if self.discrete else 2 * rate
            shapes.append(self._gramian(self._slowed(rate), spread / share))
        return np.linalg.inv(min(shapes, key=lambda shape: np.linalg.slogdet(shape)[1]))

    def _slowed(self, rate: float) -> Floats:
        return self.A * np.exp(rate) if self.discrete else self.A + rate * np.eye(len(self.A))

    def _gramian(self, A: Floats, weights: Floats) -> Floats:
        # The solvers lose all accuracy unless the states' units are evened out.
        A, (units, _) = linalg.matrix_balance(A, permute=False, separate=True)
        weights = weights / np.outer(units, units)
        if self.discrete:
            solution = linalg.solve_discrete_lyapunov(A, weights)
        else:
            solution = linalg.solve_continuous_lyapunov(A, -weights)
        return (solution + solution.T) / 2 * np.outer(units, units)


def resting_input(problem: Problem, region: Box, guess: Floats) -> Floats:
    """Return the input nearest to `guess` under which the plant rests at x*, by Gauss-Newton."""
    x, u, flows = problem.equilibrium, guess, open_loop(problem.nominal)
    field = next((flow for flow in flows if (flow.guard(x) <= 0).all()), flows[0]).field
    for _ in range(_NEWTON_STEPS):
        point = np.append(x, u)
        motion = (field(point) - problem.discrete * x) / region.radius
        jacobian = jacobian_at(field, point) / region.radius[:, None]
        if not motion.any() or not np.isfinite(jacobian).all():
            break
        u = u - np.linalg.lstsq(jacobian[:, len(x) :], motion)[0]
    limits = problem.controller or problem.control_limits
    speed = np.abs(jacobian[:, : len(x)] * region.radius).max()
    within = limits is not None and ((limits.lower < u) & (u < limits.upper)).all()
    if not (np.abs(motion).max() <= _AT_REST * speed and within):
        raise InputError(
            f"{problem.name}: no input strictly within the controller's limits holds the plant at "
            f"{x.tolist()}. The nearest is u = {u.tolist()}. Change `equilibrium` or the limits."
        )
    # An input that is zero but for the rounding of these steps is exactly zero.
    return np.where(np.abs(u) < 1e-14 * (1 + np.abs(guess)), 0.0, u)


def input_scale(problem: Problem, region: Box, resting: Floats) -> Floats:
    """Return each input's room within its limits or, without any, a size that suits the plant."""
    limits = problem.controller or problem.control_limits or Box(resting - np.inf, resting + np.inf)
    A, B = _plant(problem, region, resting)
    drift = np.linalg.norm((A - problem.discrete * np.eye(len(A))), 2) or 1.0
    natural = drift / np.maximum(np.linalg.norm(B, axis=0), 1e-300)
    room = np.minimum(limits.upper - resting, resting - limits.lower)
    return np.where(np.isfinite(room), room, natural)


def regulators(problem: Problem, region: Box, resting: Floats) -> list[tuple[Floats, Floats]]:
    """Return the gain K and the Riccati matrix P of LQR, for several costs of the input."""
    A, B = _plant(problem, region, resting)
    room, found = input_scale(problem, region, resting), []
    B, states, inputs = B * room, np.eye(len(A)), np.eye(len(room))
    for cost in _INPUT_COSTS:
        try:
            if problem.discrete:
                P = linalg.solve_discrete_are(A, B, states, cost * inputs)
                K = np.linalg.solve(cost * inputs + B.T @ P @ B, B.T @ P @ A)
            else:
                P = linalg.solve_continuous_are(A, B, states, cost * inputs)
                K = B.T @ P / cost
        except np.linalg.LinAlgError, ValueError:
            continue
        found.append(
            (room[:, None] * K / region.radius, P / np.outer(region.radius, region.radius))
        )
    return found


def _plant(problem: Problem, region: Box, resting: Floats) -> tuple[Floats, Floats]:
    """Return A and B of the open loop, with the states in units of the region."""
    jacobian = _jacobians(problem, region, open_loop(problem.nominal), resting).mean(0)
    A, B = np.split(jacobian / region.radius[:, None], [problem.states], 1)
    return A * region.radius, B


def _jacobians(problem: Problem, region: Box, flows: tuple[Flow, ...], rest: Floats) -> Floats:
    """Return the Jacobians of the fields that act next to x*, given their other inputs."""
    offsets = np.random.default_rng(0).normal(size=(8, problem.states)) * _NEARBY * region.radius
    jacobians = [
        jacobian_at(flow.field, np.append(x, rest))
        for x in problem.equilibrium + np.vstack([offsets, -offsets])
        for flow in flows
        if (flow.guard(x) <= 0).all()
    ]
    if not jacobians or not np.isfinite(jacobians).all():
        raise InputError(
            f"{problem.name}: the dynamics have no derivative next to the equilibrium."
        )
    return np.array(jacobians)
