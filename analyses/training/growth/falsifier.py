"""A population of near-counterexamples, each of which climbs by a (1+1) evolution strategy.

Uniform samples miss thin violations above two states. A climber finds one, and then follows it as
training moves V. Nothing here proves.
"""

import math
from collections.abc import Callable

import numpy as np

from lyapcert.analyses.system.basin import Envelope
from lyapcert.analyses.training.growth.violations import BatchedLoop, BatchedLyapunov, Change
from lyapcert.analyses.verification.counterexamples import Counterexample
from lyapcert.core.arrays import Floats

POPULATION = 416
CORE = 0.01
"""Nearer to x* than this share of the set, V is a quadratic or a cone, and float32 is coarse."""

_NEWCOMERS, _BORN, _YOUNG = 224, 3, 192
"""Each generation tries so many fresh points, and the best few join the young climbers."""
_STEP_DECADES = (-3.0, -0.5)
"""The range of a mutation's length, relative to the distance from x*."""
_KEEP_TO_FACE = 0.7
"""The chance that a point on a face of the region stays on it."""
_ARCHIVE, _ARCHIVED, _REVISITED = 4096, 2, 128
"""A mended violation comes back once its climbers have left. So each generation puts a few failing
points in an archive, and tries some of that again."""
_EXIT_CLIMBERS = 96
_RECALLED = 48
_STOCK = 100_000


class Falsifier:
    """The climbers on a `loop`, none of which has |core @ (x - x*)| < 1."""

    def __init__(
        self, loop: BatchedLoop, envelope: Envelope, core: Floats, rng: np.random.Generator
    ) -> None:
        self.loop, self.core, self._rng = loop, core, rng
        self._size, self._centre = loop.problem.states, loop.problem.equilibrium[:, None]
        self._axes = np.linalg.inv(loop.frame)
        self._remembered = np.empty((len(loop.points.lower), 0))
        self._generation = 0
        self.restock(envelope)
        self.population = drawn(self.stock, POPULATION, rng)
        self._archive = drawn(self.stock, _ARCHIVE, rng).copy()

    def add(self, found: Counterexample) -> None:
        """Remember a counterexample of the verifier. Every generation then tries points near it."""
        # Positivity and `avoid` fail whatever the uncertain values, so they name none.
        w = found.w if len(found.w) else self.loop.points.centre[self._size : -1]
        point = np.concatenate([found.x, w, [0.0]])
        self._remembered = np.column_stack([self._remembered, point])

    def climb(self, lyapunov: BatchedLyapunov, score: Callable[[Change], Floats]) -> Floats:
        """Run one generation, and return the scores of the new population."""
        rng, count = self._rng, POPULATION
        newcomers = np.hstack(
            [drawn(self.stock, _NEWCOMERS, rng), drawn(self._archive, _REVISITED, rng)]
        )
        points = np.hstack(
            [self.population, self._mutated(self.population), newcomers, self._recalled()]
        )
        motion = self.loop(points)
        scores = score(lyapunov.along(motion)[0])
        # An exit starts high up and far behind the others, so some climbers only follow exits.
        exits = np.where(motion.barred, scores, -np.inf)
        follows = (np.arange(count) < _EXIT_CLIMBERS) & motion.barred[:count]
        children = np.where(follows, exits[count : 2 * count], scores[count : 2 * count])
        chosen = np.arange(count) + count * (children > scores[:count])
        # A fresh point needs many generations to catch up, so it spends them out of competition.
        young = _EXIT_CLIMBERS + (self._generation * _BORN + np.arange(_BORN)) % _YOUNG
        old = _EXIT_CLIMBERS + _YOUNG
        worst = old + np.argsort(scores[chosen[old:]])[:_BORN]
        chosen[worst] = chosen[young]
        fresh, known = np.split(scores[2 * count :], [_NEWCOMERS])
        chosen[young] = 2 * count + np.argsort(-fresh)[:_BORN]
        chosen[rng.integers(old, count, _BORN)] = (
            2 * count + _NEWCOMERS + np.argsort(-known)[:_BORN]
        )
        self._generation += 1
        chosen[rng.integers(_EXIT_CLIMBERS)] = 2 * count + exits[2 * count :].argmax()
        self.population = points[:, chosen]
        failing = rng.permutation(chosen[scores[chosen] > 0])[:_ARCHIVED]
        self._archive[:, rng.integers(_ARCHIVE, size=len(failing))] = points[:, failing]
        return scores[chosen]

    def restock(self, envelope: Envelope) -> None:
        """Draw the fresh points: of `envelope` at all scales, on the faces, and far off."""
        rng, box, size, count = self._rng, self.loop.points, self._size, _STOCK
        points, kinds = box.sample(rng, count).T.copy(), rng.random(count)
        x, inside = points[:size], kinds < 7 / 8
        x[:, inside] = envelope.sample(rng, int(inside.sum()))[0].T
        shrink = np.where(kinds < 1 / 4, CORE ** rng.random(count) ** 2, 1.0)
        x[:] = self._centre + shrink * (x - self._centre)
        shares = (x - box.centre[:size, None]) / box.radius[:size, None]
        nearest_face = np.abs(shares) == np.abs(shares).max(0)
        x += (
            2
            * np.sign(shares)
            * box.radius[:size, None]
            * (nearest_face & (abs(kinds - 0.85) < 0.1))
        )
        # Two thirds of the values of the uncertainty lie at an end of their range.
        points[size:-1] += 2 * (points[size:-1] - box.centre[size:-1, None])
        self.stock = self._confined(points)

    def _recalled(self) -> Floats:
        """Return points at all distances from those remembered, under any mode that holds there."""
        rng, known = self._rng, self._remembered.shape[1]
        if not known:
            return self._remembered
        points = self._remembered[:, rng.integers(known, size=_RECALLED)]
        points += 10 ** rng.uniform(-4, 0, _RECALLED) * (self._mutated(points) - points)
        points[-1] = rng.random(_RECALLED)
        return self._confined(points)

    def _mutated(self, points: Floats) -> Floats:
        rng, size, box, count = self._rng, self._size, self.loop.points, points.shape[1]
        noise = rng.standard_normal(points.shape) * 10 ** rng.uniform(*_STEP_DECADES, count)
        distance = np.linalg.norm(self.loop.frame @ (points[:size] - self._centre), axis=0)
        noise[:size] = self._axes @ noise[:size] * distance / math.sqrt(size)
        # Violations next to x* fill cones, which a step along the ray stays in.
        noise[:size] += noise[-1] * (points[:size] - self._centre)
        noise[size:] *= 10 * box.radius[size:, None]
        on_face = (points == box.lower[:, None]) | (points == box.upper[:, None])
        noise[on_face & (rng.random(count) < _KEEP_TO_FACE)] = 0
        return self._confined(points + noise)

    def _confined(self, points: Floats) -> Floats:
        """Move the states out of the core and into the region."""
        offsets = points[: self._size] - self._centre
        reach = np.linalg.norm(self.core @ offsets, axis=0)
        near = reach < 1
        points[: self._size, near] = self._centre + offsets[:, near] / (reach[near] + 1e-300)
        return points.clip(self.loop.points.lower[:, None], self.loop.points.upper[:, None])


def drawn(columns: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` adjacent `columns`, which are in random order, or all if there are no more."""
    start = rng.integers(max(1, columns.shape[1] - count))
    return columns[:, start : start + count]
