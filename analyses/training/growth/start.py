"""Where growth starts: a controller that holds x*, and the best ellipsoid of its linearisation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from lyapcert.analyses.system.basin import Basin, Membership, simulated_basin
from lyapcert.analyses.system.linearised import (
    LinearLoop,
    input_scale,
    regulators,
    resting_input,
)
from lyapcert.analyses.training.design import tensor_scales
from lyapcert.analyses.training.growth.networks import (
    Model,
    as_written,
    controller_model,
    corrected,
)
from lyapcert.analyses.training.growth.violations import BatchedLoop, Change, required_rate
from lyapcert.analyses.verification.sampling import draw
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.derivatives import jacobian_at
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box

_POINTS = 10_000
_SCALES, _ZOOMS = 1e-3, 4
"""An ellipsoid is sampled over this range of sizes, again and again if it fails at the low end."""
_SCOUTS = 2000
_CLEARLY_LARGER = 1.05
_FLOOR_ROOM = 1.2
"""The floor's ellipsoid is this much wider than that of the linearised loop."""


@dataclass(frozen=True, eq=False)
class Start:
    """A closed loop, and the ellipsoid (x - x*)' P (x - x*) <= 1 in which samples see V fall.

    Attributes:
        P: None if the linearised loop is not stable.
        floor: Under a disturbance, the P of an ellipsoid that the linearised loop ends in.
        gain: If the controller is u* - K (x - x*) and may be replaced by any network, K.
        runners_up: The next best ellipsoids, in case samples have overrated `P`.
    """

    problem: Problem
    region: Box
    linear: LinearLoop
    P: Floats | None
    floor: Floats | None
    gain: Floats | None = None
    runners_up: Sequence[Floats] = ()

    @classmethod
    def of(
        cls,
        problem: Problem,
        region: Box,
        gain: Floats | None = None,
        riccati: Iterable[Floats] = (),
    ) -> Start:
        """Choose among the solutions of Lyapunov's equation, and those of `riccati`."""
        linear = LinearLoop.of(problem, region)
        if linear.slowest_rate <= 1e-9 * linear.typical_rate:
            return cls(problem, region, linear, None, None, gain)
        least = linear.disturbed_ellipsoid()
        floor = None if least is None else least / _FLOOR_ROOM**2
        shapes = [*linear.ellipsoids(), *riccati, *([] if floor is None else [floor])]
        fitted = [_fitted(problem, region, P, floor) for P in shapes if linear.shrinks(P)]
        fitted.sort(key=lambda P: np.linalg.slogdet(P)[1])
        return cls(problem, region, linear, next(iter(fitted), None), floor, gain, fitted[1:4])

    @property
    def core(self) -> Membership:
        """A small set about x* whose states count as having arrived."""
        radius = self.region.radius
        P = np.diag((0.01 * radius) ** -2.0)
        # Where pieces meet at x*, the ellipsoid may hold at no size at all.
        if self.P is not None and (
            self.linear.differentiable or np.trace(self.P / P.diagonal()) < 1
        ):
            P = 4 * self.P
        P, x = P if self.floor is None else self.floor, self.problem.equilibrium
        return lambda states: ((states - x) @ P * (states - x)).sum(1) <= 1

    def basin(self, count: int, budget: Budget) -> Basin:
        return simulated_basin(self.problem, self.region, self.core, count, budget)

    def controller(self, frame: Floats, rng: np.random.Generator) -> Model | None:
        """Return the controller to train: the user's network, or one that starts as the gain."""
        if (controller := self.problem.controller) is None:
            return None
        network, x = controller.network, self.problem.equilibrium
        if self.gain is None:
            return Model(network, tensor_scales(network), x)
        resting = network.graph(x)
        room = input_scale(self.problem, self.region, resting)
        return controller_model(self.gain, resting, room, x, frame, rng)


def starting_loop(problem: Problem, region: Box, budget: Budget, tune_controller: bool) -> Start:
    """Start from the problem's own loop, unless its controller may change."""
    if tune_controller:
        return _with_free_controller(problem, region, budget)
    if problem.controller is None:
        return Start.of(problem, region)
    resting = problem.controller.network.graph(problem.equilibrium)
    return Start.of(problem, region, riccati=[P for _, P in regulators(problem, region, resting)])


def _with_free_controller(problem: Problem, region: Box, budget: Budget) -> Start:
    """Start from the user's controller, made to rest at x*, if that is stable; or else from LQR."""
    controller, limits, x = problem.controller, problem.control_limits, problem.equilibrium
    guess = np.zeros(problem.controls) if controller is None else controller.network.graph(x)
    if limits is not None:
        guess = np.where(
            np.isfinite(limits.radius), limits.centre, guess.clip(limits.lower, limits.upper)
        )
    resting = resting_input(problem, region, guess)
    designs = regulators(problem, region, resting)
    riccati = [P for _, P in designs]

    def from_gain(gain: Floats) -> Start:
        network = Network(compose(affine_graph(np.eye(len(x)), -x), affine_graph(-gain, resting)))
        return Start.of(problem.with_controller(as_written(network)), region, gain, riccati)

    if controller is not None:
        if controller.offset is None:
            network = corrected(controller.network, x, resting)
            start = Start.of(problem.with_controller(as_written(network)), region, riccati=riccati)
        else:
            start = from_gain(-jacobian_at(controller.network.graph, x))
        if start.P is not None:
            return start
    best, volume = None, -1.0
    for start in (from_gain(gain) for gain, _ in designs):
        # The first design has the most usual costs, and noise in the estimate should not oust it.
        if start.P is not None and (found := start.basin(_SCOUTS, budget).volume) > volume:
            best, volume = start, _CLEARLY_LARGER * found
    if best is None:
        raise InputError(
            f"{problem.name}: LQR finds no stabilising gain, since the inputs cannot steer every "
            "unstable mode of the plant linearised at x*. Check `inputs` and the dynamics."
        )
    return best


def _fitted(problem: Problem, region: Box, P: Floats, floor: Floats | None) -> Floats:
    """Return the multiple of `P` whose ellipsoid is the largest in which no sample fails."""
    top = float(region.radius @ np.abs(P) @ region.radius)
    for _ in range(_ZOOMS):
        if (level := _lowest_failure(problem, region, P, top, floor)) > _SCALES * top:
            break
        top = 10 * level
    return P / level


@np.errstate(all="ignore")
def _lowest_failure(
    problem: Problem, region: Box, P: Floats, top: float, floor: Floats | None
) -> float:
    """Return the lowest x'Px, up to `top`, of samples that leave or where it does not fall."""
    rng, x = np.random.default_rng(0), problem.equilibrium[:, None]
    loop = BatchedLoop(problem, region, np.linalg.cholesky(P / top).T, None)
    rays = rng.normal(size=(problem.states, _POINTS))
    # Half of the rays lead about to where the ellipsoid first meets a face, since exits lie there.
    extremes = np.linalg.inv(loop.frame).T[:, rng.integers(problem.states, size=_POINTS // 2)]
    extremes *= rng.choice([-1, 1], _POINTS // 2) / np.linalg.norm(extremes, axis=0)
    rays[:, ::2] = extremes + 0.2 * rays[:, ::2] / problem.states**0.5
    rays *= _SCALES ** rng.random(_POINTS) ** 2 / np.linalg.norm(rays, axis=0)
    points = draw(loop.points, rng, _POINTS).T
    points[: len(x)] = np.clip(
        (x + np.linalg.solve(loop.frame, rays)).T, region.lower, region.upper
    ).T
    motion = loop(points)
    change = Change(
        motion, *((P @ (end - x) * (end - x)).sum(0) for end in (motion.before, motion.after))
    )
    lowest = 0.0 if floor is None else eigh(P, floor, eigvals_only=True)[-1]
    fails = motion.barred | ((change.rate + required_rate(problem) >= 0) & (change.value > lowest))
    return float(change.value[fails].min(initial=top))
