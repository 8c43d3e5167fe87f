"""Holding what an answer states against the stored files. It uses nothing of lyapcert.

A proved statement is attacked by a random search in float64, which also starts from the planted
needles. Only a violation that Arb confirms counts. A counterexample is replayed in Arb.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.campaign.loops.generation import Loop
from benchmarks.campaign.loops.stored import Rows, Stored, balls, corners
from benchmarks.campaign.runs import Wrong, require

_SAMPLES, _ROUNDS, _PROPOSALS, _STEPS = 1024, 16, 40, 150
_NOISE = 1e-100
"""A violation under this is the error of a difference quotient."""
_NEAREST = 1e-5
"""Closer to x* than this share of a unit, float64 is too noisy to guide the search."""
_RESTING = 1e-9
"""A state rests if it moves by less than this share of its distance. No needle is that slow."""
_ROUNDINGS = 64
"""A recentred V may differ from the stored one by so many roundings of x*, in the loop's units."""


@dataclass(frozen=True, eq=False)
class Statement:
    """A proved `result` of `verify` or `attraction`, or of what builds on them.

    Attributes:
        throughout: The inequalities are claimed on the whole box, and not only under the level.
    """

    loop: Loop
    stored: Stored
    result: Any
    throughout: bool = False

    def __getattr__(self, name: str) -> Any:
        """A field of the result, or None if its verb has none."""
        return getattr(self.result, name, None)

    @property
    def limits(self) -> Rows:
        """The corners of the box. A wide one stands for the whole space."""
        if self.box is None:
            return self.stored.centre + 100 * self.loop.units * [[-1], [1]]
        return np.array([self.box.lower, self.box.upper])

    @property
    def core(self) -> float:
        """The distance from x* within which the inequalities are not claimed."""
        stated = re.findall(r"(?:leaves out the states|not claimed) within (\S+)", self.summary)
        return max([self.radius or 0.0, *map(float, stated)])

    @property
    def slack(self) -> float:
        """How far the stored V may be from the one that the inequalities are about."""
        if not re.search("recentred|rounding at x.*set to zero", self.summary):
            return 0.0
        roundoff = np.finfo(np.float32 if "float32" in self.loop.features else float).eps
        rounding = _ROUNDINGS * roundoff * (1 + np.abs(self.loop.centre / self.loop.units).max())
        return min(float(rounding), 0.02 * (self.level or np.inf))

    def violations(self, points: Rows) -> dict[str, Rows]:
        """Return by how much each part of the statement fails at `points`, over a scale."""
        stored, found = self.stored, {}
        x, slack = points[:, : stored.size], self.slack
        V, distance = stored.V(x), np.abs(x - stored.centre).sum(1)
        level = 1e300 if self.box is None else min(self.level or 0.0, 1e300)
        floor = self.floor or self.inner_level or 0.0
        inside = (_depth(x, self.limits) >= 0) & (_floats(V - level) <= 0)
        claimed = (inside | self.throughout) & (_floats(distance - self.core) > 0)

        def part(name: str, applies: Rows, excess: Rows, scale: Any = 1.0) -> None:
            excess = np.nan_to_num(_floats(excess), nan=1.0) / (np.abs(_floats(scale)) + 1e-300)
            found[name] = np.fmax(found.get(name, -np.inf), np.where(applies, excess, -np.inf))

        if self.eps1:
            least = self.eps1 * distance ** (self.degree or 1)
            above = _floats(V - floor) >= 0 if self.inner_level else True
            part("positivity", claimed & above, least - V - slack, least)
        for mode in range(len(stored.modes)):
            after, acts = stored.field(points, mode), stored.acts(x, mode)
            change = stored.V(after) - V if stored.discrete else stored.slope(x, after)
            landing = V + change if stored.discrete else V
            above = ~(_floats(landing - floor) < 0) if floor else True
            part("decrease", claimed & acts & above, change + self.eps2 * V - slack, V)
            if self.box is None:
                continue
            if stored.discrete:
                part("invariance", inside & acts, -_depth(after, self.limits, self.loop.units))
                part("staying under the level", inside & acts, landing - level - slack)
            for end, sign in zip(self.limits, (-1, 1), strict=True) if not stored.discrete else ():
                outwards = np.where(_floats(x - end) == 0, sign * _floats(after), -np.inf)
                part("invariance", inside & acts, (outwards / self.loop.units).max(1))
        if self.floor_extent:
            extent = np.array([[span.lower, span.upper] for span in self.floor_extent.values()]).T
            under = inside & (_floats(V - floor) <= 0)
            part("the floor's extent", under, -_depth(x, extent, self.loop.units))
        for key, box in self.boxes.items():
            within = _depth(x, box) >= 0
            if key == "avoid":
                part(key, within & (_depth(x, self.limits) >= 0), level - V)
            else:
                part(key, within, V - level)
        return found

    @property
    def boxes(self) -> dict[str, Rows]:
        """The boxes that the set is said to avoid, and to cover."""
        keys, size, boxes = self.stored.keys, self.stored.size, {}
        if re.search("avoided for all time|never enter", self.summary):
            boxes["avoid"] = corners(keys["avoid"][0], size)
        if self.covers_initial or "include all of `initial`" in self.summary:
            boxes["initial"] = corners(keys["initial"], size)
        return boxes


def _floats(values: Any) -> Rows:
    return np.asarray(values).astype(float)


def _depth(x: Rows, box: Rows, units: Any = 1.0) -> Rows:
    """Return how far inside `box` each state is; it is negative outside."""
    return (np.minimum(_floats(x - box[0]), _floats(box[1] - x)) / units).min(1)


@np.errstate(all="ignore")
def judge_proof(statement: Statement, rng: np.random.Generator) -> None:
    """Raise `Wrong` if a part of `statement` is found to fail."""
    stored, limits, size = statement.stored, statement.limits, statement.stored.size
    shrunk = 10 ** (np.log10(_NEAREST) * rng.random((_SAMPLES, 1)) ** 3)
    x = stored.centre + shrunk * (rng.uniform(*limits, (_SAMPLES, size)) - stored.centre)
    x = [x, *(rng.uniform(*box, (_PROPOSALS, size)) for box in statement.boxes.values())]
    points = np.vstack([statement.loop.needles, stored.points(np.vstack(x), rng)])
    bounds = np.hstack([limits, stored.uncertainty])
    points = points.clip(*bounds)
    worst = _climbed(statement, points, bounds, rng)
    # What fails in some direction next to x* fails arbitrarily close to it.
    close = balls(worst[:2])
    close[:, :size] = stored.centre + (close[:, :size] - stored.centre) * 2.0**-30
    suspects = np.vstack([balls(points[: len(statement.loop.needles)]), balls(worst), close])
    for name, excess in statement.violations(suspects).items():
        if excess.max() > _NOISE:
            place = _floats(suspects[excess.argmax()]).tolist()
            raise Wrong(f"{name} fails at {place}, by {excess.max():.3g}")
    if statement.verdict == "proved" and not statement.floor:
        _judge_fate(statement, points, rng)


def _climbed(statement: Statement, points: Rows, bounds: Rows, rng: np.random.Generator) -> Rows:
    """Return the worst point that a random search finds for each part of the statement."""
    stored, units = statement.stored, statement.loop.units
    for _ in range(_ROUNDS):
        sizes = np.abs((points[:, : stored.size] - stored.centre) / units).max(1)
        scores = np.array([*statement.violations(points).values()])
        best = np.where(sizes > _NEAREST, scores, -np.inf).argmax(1)
        worst, parents = points[best], best.repeat(_PROPOSALS)
        reach = np.tile(np.abs(bounds[1] - bounds[0]), (len(parents), 1))
        reach[:, : stored.size] = sizes[parents, None] * units
        reach *= 10 ** rng.uniform(-3, 0.3, (len(parents), 1)) * (rng.random(reach.shape) < 0.7)
        points = np.vstack([worst, rng.normal(points[parents], reach).clip(*bounds)])
    return worst


def _judge_fate(statement: Statement, points: Rows, rng: np.random.Generator) -> None:
    """Trajectories must end within the radius, which must be small; without one, at x*."""
    stored, radius, limits = statement.stored, statement.radius or 0.0, statement.limits
    size, centre = stored.size, stored.centre
    if not radius:
        motion = _floats(stored.motion(balls(stored.points(np.tile(centre, (2, 1)), rng))))
        require(np.abs(motion).max() < _NOISE, f"there is no radius, but x* moves by {motion[0]}")
    widths = [span.upper - span.lower for span in (statement.extent or {}).values()]
    require(radius < 0.01 * min([*widths, *(limits[1] - limits[0])]), "the radius is over 1%")
    if not radius and not statement.inner_level:
        return
    level = statement.inner_level or statement.level or np.inf
    points = points[stored.V(points[:, :size]) <= level][:_PROPOSALS]
    points = np.vstack([points, stored.points(centre[None], rng)])
    noise = 1e-10 * statement.loop.units.sum() + 16 * np.spacing(np.abs(centre)).sum()
    for _ in range(_STEPS):  # In continuous time these are Euler's steps, which rest where it does.
        motion = stored.motion(points)
        beyond = np.abs(points[:, :size] - centre).sum(1) - radius - noise
        resting = points[np.abs(motion).sum(1) < _RESTING * beyond]
        require(not len(resting), f"a trajectory rests at {resting[:1].tolist()}")
        points[:, :size] += motion * (1 if stored.discrete else 0.5)


@np.errstate(all="ignore")
def judge_counterexample(stored: Stored, found: Any, level: float | None, box: Any = None) -> None:
    """Raise `Wrong` unless a condition fails at `found` as it says, with V at most `level`."""
    keys, x, size = stored.keys, balls(found.x_exact[None]), stored.size
    limits = stored.region if box is None else np.array([box.lower, box.upper])
    pushes = np.zeros(size) if found.disturbance is None else found.disturbance
    w = np.array([*(found.parameters or {}).values(), *pushes])
    V, distance = stored.V(x), np.abs(x - stored.centre).sum(1)
    require(limits is None or _depth(x, limits) > -_NOISE, "the counterexample is outside the box")
    require(level is None or _floats(V - level) < _NOISE, "the counterexample is above the level")
    if found.condition == "avoid":
        require(
            _depth(x, corners(keys["avoid"][0], size)) > -_NOISE, "the state is not to be avoided"
        )
        return
    if found.condition == "positivity":
        degree = 2 if "^2" in str(found) else 1
        excess = _floats(keys.get("eps1", 0) * distance**degree - V)[0]
    else:
        require(_depth(w[None], stored.uncertainty) >= 0, f"the values {w} are out of range")
        require(stored.acts(x, found.mode), f"mode {found.mode} does not act at the counterexample")
        after = stored.field(np.hstack([x, balls(w[None])]), found.mode)
        excess = _excess(stored, found, x, after, limits)
    require(_floats(distance) > 0 or excess > 0, "the counterexample is x*")
    claimed = max(found.violation, 0) * (1 - 1e-9) - _NOISE
    require(excess >= claimed, f"the violation is {excess:.3g}, but it says: {found}")


def _excess(stored: Stored, found: Any, x: Rows, after: Rows, limits: Rows) -> float:
    """Return by how much the step from `x` breaks invariance or decrease."""
    if found.condition == "invariance" and stored.discrete:
        return float(-_depth(after, limits)[0])
    if found.condition == "invariance":
        outwards = _floats(after) * [[-1], [1]]
        return float(outwards[_floats(x - limits) == 0].max(initial=-np.inf))
    asked = stored.keys.get("eps2", 0) * stored.V(x)
    if stored.discrete:
        return float((stored.V(after) - stored.V(x) + asked)[0])
    excess, rng = -np.inf, np.random.default_rng(0)
    for _ in range(500):  # On a kink, the gradient of any piece that touches it counts.
        nudged = x + 2.0**-360 * rng.normal(size=x.shape)
        excess = max(excess, float((stored.slope(nudged, after) + asked)[0]))
        if excess >= found.violation * (1 - 1e-9):
            break
    return excess


def judge_equilibrium(stored: Stored, result: Any) -> None:
    """The box must hold the root that Newton's method finds from `result.x`, in Arb."""
    size = stored.size

    def motion(x: Rows) -> Rows:
        return stored.motion(np.hstack([x, 0 * x]))

    x = balls(result.x[None])
    miss = np.abs(_floats(motion(x))).max()
    require(miss <= (result.residual or 0) * (1 + 1e-9) + _NOISE, f"x moves by {miss:.3g}")
    for _ in range(12 * (result.box is not None)):
        jacobian = _floats((motion(x + 2.0**-400 * np.eye(size)) - motion(x)) * 2.0**400)
        step = _floats(motion(x))[0] @ np.linalg.pinv(jacobian)
        x = x - step
        if np.abs(step).max() < _NOISE:
            box = np.array([result.box.lower, result.box.upper])
            require(_depth(x, box) > -_NOISE, f"the root {_floats(x)} is outside the box")
            return


@np.errstate(all="ignore")
def judge_reach(loop: Loop, stored: Stored, result: Any, rng: np.random.Generator) -> None:
    """Simulated trajectories must stay in the sets, and a counterexample must meet `avoid`."""
    size, keys = stored.size, stored.keys
    initial, obstacle = corners(keys["initial"], size), corners(keys["avoid"][0], size)
    x = initial[0] + rng.uniform(-1, 2, (_SAMPLES, size)) * (initial[1] - initial[0])
    points = np.vstack([loop.needles, stored.points(x, rng)])
    points[:, :size] = points[:, :size].clip(*initial)
    for step, enclosure in enumerate(result.sets, 1):
        x = stored.step(points)
        noise = 1e-12 * (np.abs(x) + loop.units) @ np.abs(enclosure.P).T
        require((x @ enclosure.P.T - enclosure.q <= noise).all(), f"a state leaves set {step}")
        require(result.avoid != "proved" or (_depth(x, obstacle) < 0).all(), "`avoid` is met")
        points = stored.points(x, rng)
    if (found := result.counterexample) is not None:
        x = balls(found.x_exact[None])
        require(_depth(x, initial) > -_NOISE, "the trajectory starts outside `initial`")
        for step, mode in enumerate(found.modes):
            pushes = [0] * size if found.disturbances is None else found.disturbances_exact[step]
            w = balls([[*(values[step] for values in (found.parameters or {}).values()), *pushes]])
            require(_depth(w, stored.uncertainty) > -_NOISE, "a value is out of range")
            require(stored.acts(x, mode), f"mode {mode} does not act at step {step}")
            x = stored.field(np.hstack([x, w]), mode)
        require(_depth(x, obstacle) > -_NOISE, "the trajectory misses the obstacle")
