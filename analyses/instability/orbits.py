"""Computer-assisted proofs of motion that repeats itself at another scale, by interval Newton.

A guessed orbit is not trusted. It becomes `Evidence` in exact arithmetic, or in ball arithmetic on
Arb, where every result encloses the true one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
from flint import arb, arb_mat, ctx, fmpq
from numpy.typing import ArrayLike

from lyapcert.analyses.system.cones import ConicPiece
from lyapcert.core.arrays import Bools, Floats, Rationals
from lyapcert.core.rational import rationals

_ROUNDING = 2.0**-50
_SQUARINGS = 40
_MOST_SLICES = 2000
PRECISION = 768
"""Bits. A product of hundreds of rotations may lose half a bit to each."""
type Equations = Callable[[list[arb]], tuple[arb_mat, arb_mat]]
"""Encloses a smooth F, as a column, and its Jacobian on a vector of balls."""
_NEWTON_STEPS = 14
_RADIUS = 2.0**-500


@dataclass(frozen=True, eq=False)
class Leg:
    """One step of a cone's map, or its flow for the time `amount`.

    Attributes:
        wall: The row of the cone's guard on which the leg ends. `amount` is then only a guess.
        partner: For sliding, the cone across the wall, whose share of the motion is `amount`.
    """

    cone: ConicPiece
    amount: float = 0.0
    wall: int | None = None
    partner: ConicPiece | None = None

    @property
    def cones(self) -> tuple[ConicPiece, ...]:
        return (self.cone,) if self.partner is None else (self.cone, self.partner)


@dataclass(frozen=True, eq=False)
class Orbit:
    """A guess that `legs` take the direction `start` to `factor` times itself.

    Attributes:
        kind: "steps" in discrete time, "arcs" in continuous time. A "ray" is one leg in continuous
            time whose *derivative* is `factor` times the state.
        exponent: The logarithm of the growth in one step or unit of time.
    """

    kind: Literal["steps", "arcs", "ray"]
    legs: tuple[Leg, ...]
    start: Floats
    factor: float
    exponent: float

    @property
    def free(self) -> bool:
        """Whether its modes may act anywhere."""
        return self.kind != "ray" and not any(len(leg.cone.guard) for leg in self.legs)


@dataclass(frozen=True, eq=False, kw_only=True)
class Evidence:
    """Motion next to x* that grows at least like exp(exponent * t), or decays no faster.

    Attributes:
        kind: "orbit": the modes in turn take the ray of the first state back onto itself.
            "sliding": a mixture of two modes keeps a ray on their common boundary.
            "switching": the modes may act anywhere, and their product has such an eigenvalue.
            "expansion": a positive function grows at that rate under every mode.
            "simulation": one trajectory did so, which proves nothing.
        states: Offsets from x*, one before each mode acts and one after the last, in float64.
        durations: In continuous time, how long each mode acts.
        shares: For sliding, each mode's share of the motion.
        rest: Where the stored loop rests, if rounding puts that beside x*. It then stands for x*.
    """

    kind: Literal["orbit", "sliding", "switching", "expansion", "simulation"]
    exponent: float
    states: Floats
    modes: tuple[int, ...]
    arithmetic: Literal["exact", "interval", "float64"]
    durations: tuple[float, ...] | None = None
    shares: tuple[float, ...] | None = None
    rest: Floats | None = None

    def rate(self, discrete: bool) -> float:
        """Return the eps2 that no Lyapunov function can exceed, given this motion."""
        rate = -math.expm1(self.exponent) if discrete else -self.exponent
        return rate + _ROUNDING * abs(rate)

    def describe(self, discrete: bool) -> str:
        """Say in words what was found."""
        ray = "(" + ", ".join(f"{value + 0.0:.4g}" for value in self.states[0]) + ")"
        shown = ", ".join(map(str, self.modes[:8])) + (", ..." if len(self.modes) > 8 else "")
        modes = f"modes {shown} in turn" if len(self.modes) > 1 else f"mode {shown}"
        subject = {
            "orbit": f"under {modes}, the states in the direction {ray} grow",
            "sliding": f"sliding between modes {shown}, the states in the direction {ray} grow",
            "switching": f"under {modes}, some states grow",
            "expansion": "every state near the equilibrium moves away from it",
            "simulation": f"a simulated trajectory from the direction {ray} grew",
        }[self.kind]
        if discrete:
            return f"{subject} by a factor of {math.exp(self.exponent):.6g} a step"
        return f"{subject} like exp({self.exponent:.4g} t)"


def check(orbit: Orbit) -> Evidence | None:
    """Return evidence with a proved exponent if there is a true orbit near the guess."""
    with ctx.workprec(PRECISION):
        if orbit.free:
            return _switching(orbit)
        return _rational(orbit) or _enclosed(orbit)


def _switching(orbit: Orbit) -> Evidence | None:
    """Bound the spectral radius of the product M from below by (|trace M^k| / n)^(1/k)."""
    states = [balls(orbit.start[:, None])]
    power = balls(np.eye(len(orbit.start)))
    for leg in orbit.legs:
        matrix, _ = _map(orbit, leg, arb(leg.amount))
        power = matrix * power
        states.append(matrix * states[-1])
    amounts, bounds = [arb(leg.amount) for leg in orbit.legs], []
    for squarings in range(_SQUARINGS):
        mean = abs(power.trace()) / power.nrows()
        if mean > 0:
            bounds.append(floor(mean.log() / 2**squarings / _duration(orbit, amounts)))
        power = power * power
    return _evidence(orbit, max(bounds), states, amounts) if bounds else None


def _rational(orbit: Orbit) -> Evidence | None:
    """Try the nearest simple fractions, which also settles orbits that run along a boundary."""
    if orbit.kind == "arcs" or orbit.legs[0].partner is not None:
        return None
    scaled = orbit.start / np.abs(orbit.start).max()
    states = [np.array([Fraction(value).limit_denominator(10**6) for value in scaled])]
    for leg in orbit.legs:
        if (leg.cone.guard @ states[-1] > 0).any():
            return None
        states.append(leg.cone.matrix @ states[-1])
    factor = (states[-1] @ states[0]) / (states[0] @ states[0])
    if (states[-1] != factor * states[0]).any() or (orbit.kind == "steps" and factor <= 0):
        return None
    exponent = _exponent(orbit, balls([[factor]])[0, 0], [])
    return _evidence(orbit, exponent, [balls(state[:, None]) for state in states], [], exact=True)


@dataclass(frozen=True, eq=False)
class _Path:
    """Enclosures of an orbit's states and amounts, and of the equations that close it."""

    states: list[arb_mat]
    amounts: list[arb]
    residual: arb_mat
    jacobian: arb_mat


def _enclosed(orbit: Orbit) -> Evidence | None:
    """Prove that the orbit closes, and then that each leg stays in its cone."""
    amounts = [leg.amount for leg in orbit.legs if leg.wall is not None]

    def equations(unknowns: list[arb]) -> tuple[arb_mat, arb_mat]:
        path = _follow(orbit, unknowns)
        return path.residual, path.jacobian

    root = enclose_root(equations, np.array([*orbit.start, orbit.factor, *amounts]))
    if root is None:
        return None
    factor, path = root[len(orbit.start)], _follow(orbit, root)
    # The last state is `factor` times the first, which is thus on the last leg's wall too.
    if not (factor > 0 or (orbit.kind == "ray" and factor < 0)):
        return None
    for index, (leg, amount) in enumerate(zip(orbit.legs, path.amounts, strict=True)):
        state, previous = path.states[index], orbit.legs[index - 1]
        if orbit.kind == "arcs":
            valid = amount > 0 and _stays(leg, previous, state, amount)
        else:
            valid = all(_inside(cone, leg, state) for cone in leg.cones) and 0 <= amount <= 1
        if not valid:
            return None
    return _evidence(orbit, _exponent(orbit, factor, path.amounts), path.states, path.amounts)


def _follow(orbit: Orbit, unknowns: list[arb]) -> _Path:
    """Follow the legs. The unknowns are the start, the factor, and the amounts of legs with walls.

    The equations: each such leg ends on its wall, the end is the factor times the start, and the
    start has a fixed component along the guess.
    """
    size, selector = len(orbit.start), np.eye(len(unknowns))
    start, factor = arb_mat(size, 1, unknowns[:size]), unknowns[size]
    states, amounts = [start], []
    equations: list[tuple[arb_mat, arb_mat]] = []
    slope = by_start = balls(selector[:size])
    for leg in orbit.legs:
        column = size + 1 + len(equations)
        amounts.append(arb(leg.amount) if leg.wall is None else unknowns[column])
        matrix, derivative = _map(orbit, leg, amounts[-1])
        slope = matrix * slope
        states.append(matrix * states[-1])
        if leg.wall is not None:
            slope += derivative * states[-2] * balls(selector[[column]])
            wall = balls(leg.cone.guard[[leg.wall]])
            equations.append((wall * states[-1], wall * slope))
    closing = slope - by_start * factor - start * balls(selector[[size]])
    equations.append((states[-1] - start * factor, closing))
    guess = balls(orbit.start[None])
    equations.append((guess * (start - guess.transpose()), guess * by_start))
    residual, jacobian = (
        arb_mat([row for part in parts for row in part.tolist()])
        for parts in zip(*equations, strict=True)
    )
    return _Path(states, amounts, residual, jacobian)


def _map(orbit: Orbit, leg: Leg, amount: arb) -> tuple[arb_mat, arb_mat]:
    """Return the matrix of a leg, and its derivative in the amount."""
    matrix = balls(leg.cone.matrix)
    if orbit.kind == "arcs":
        flow = (matrix * amount).exp()
        return flow, matrix * flow
    difference = matrix * 0 if leg.partner is None else balls(leg.partner.matrix) - matrix
    return matrix + difference * amount, difference


def _inside(cone: ConicPiece, leg: Leg, state: arb_mat) -> bool:
    """Test a state that lies exactly on the leg's wall, if it has one."""
    rows = cone.guard[~_on_wall(cone.guard, leg)]
    return all(value <= 0 for value in (balls(rows) * state).entries())


def _on_wall(guard: Rationals, leg: Leg) -> Bools:
    """Return which rows are multiples of the wall on which `leg` ends."""
    if leg.wall is None:
        return np.zeros(len(guard), bool)
    wall = leg.cone.guard[leg.wall]
    return np.asarray((guard * (wall @ wall) == np.outer(guard @ wall, wall)).all(1))


def _stays(leg: Leg, previous: Leg, start: arb_mat, duration: arb) -> bool:
    """Prove that an arc keeps every row of its guard at or below zero, by slicing its time.

    A row that is zero at an end must instead fall throughout the first slice, or rise throughout
    the last.
    """
    guard = leg.cone.guard
    matrix, rows = balls(leg.cone.matrix), balls(guard)
    enters, leaves = _on_wall(guard, previous), _on_wall(guard, leg)
    slices = [(0.0, 1.0)]
    for _ in range(_MOST_SLICES):
        a, b = slices.pop()
        during = (matrix * (duration * arb(0).union(arb(b) - a))).exp()
        states = during * ((matrix * (duration * a)).exp() * start)
        values, slopes = (rows * states).entries(), (rows * matrix * states).entries()
        if not all(
            value <= 0 or (a == 0 and first and slope < 0) or (b == 1 and last and slope > 0)
            for value, slope, first, last in zip(values, slopes, enters, leaves, strict=True)
        ):
            if b - a < 2.0**-24:
                return False
            slices += [(a, (a + b) / 2), ((a + b) / 2, b)]
        if not slices:
            return True
    return False


def _duration(orbit: Orbit, amounts: list[arb]) -> arb:
    return sum(amounts, arb(0)) if orbit.kind == "arcs" else arb(len(orbit.legs))


def _exponent(orbit: Orbit, factor: arb, amounts: list[arb]) -> float:
    return floor(factor if orbit.kind == "ray" else factor.log() / _duration(orbit, amounts))


def _evidence(
    orbit: Orbit, exponent: float, states: list[arb_mat], amounts: list[arb], exact: bool = False
) -> Evidence:
    sliding = orbit.legs[0].partner is not None
    numbers = tuple(float(amount.mid()) for amount in amounts)
    points = np.array([midpoints(state) for state in states[: 1 if orbit.kind == "ray" else None]])
    return Evidence(
        kind="switching" if orbit.free else "sliding" if sliding else "orbit",
        exponent=exponent,
        states=points / np.abs(points[0]).max(),
        modes=tuple(cone.mode for leg in orbit.legs for cone in leg.cones),
        arithmetic="exact" if exact else "interval",
        durations=numbers if orbit.kind == "arcs" else None,
        shares=(1 - numbers[0], numbers[0]) if sliding else None,
    )


def balls(values: ArrayLike) -> arb_mat:
    """Enclose a matrix of floats or fractions."""
    exact = rationals(values)
    entries = [arb(fmpq(value.numerator, value.denominator)) for value in exact.ravel()]
    return arb_mat(exact.shape[0], exact.shape[1], entries)


def midpoints(matrix: arb_mat) -> Floats:
    """Return the entries in float64, row by row."""
    return np.array([float(entry.mid()) for entry in matrix.entries()])


def floor(value: arb) -> float:
    """Return a float64 that is not above anything in `value`."""
    nearest = float(value.lower())
    return nearest if value >= nearest else float(np.nextafter(nearest, -np.inf))


def enclose_root(equations: Equations, guess: Floats) -> list[arb] | None:
    """Return tiny balls that hold a root of `equations` near `guess`, or None.

    Newton's method finds the centre c. If c - J^-1 F(c) lies inside the balls for every J that the
    Jacobian takes on them, then by the mean value theorem and Brouwer's they hold a root.
    """
    centre = balls(guess[:, None])
    radius = _RADIUS * np.abs(guess).max()
    try:
        for _ in range(_NEWTON_STEPS):
            residual, jacobian = equations(centre.entries())
            step = jacobian.mid().solve(residual.mid())
            size = np.abs(midpoints(step)).max()
            if not size < 1e3 * np.abs(guess).max():
                return None
            centre = (centre - step).mid()
            if size < radius:
                break
        around = [entry + arb(0, radius) for entry in centre.entries()]
        step = equations(around)[1].solve(equations(centre.entries())[0])
    except ZeroDivisionError:
        return None
    return around if all(abs(entry) < radius for entry in step.entries()) else None
