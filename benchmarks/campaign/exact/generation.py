"""Drawing a system, a V and two eps whose answer is known."""

import itertools
import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from benchmarks.campaign.exact.truth import Candidate, Dent, Law, exact, inverse_columns

# Each feature, and the share of the problems that draw it.
_FEATURES = {
    "continuous": 0.5,
    "short numbers": 0.35,
    "stretched states": 0.15,
    "rays through corners": 0.25,
    "small steps": 0.3,
    "singular dynamics": 0.15,
    "marginal": 0.1,
    "flat V": 0.02,
    "kinks on mode boundaries": 0.25,
    "redundant mode": 0.1,
    "empty mode": 0.1,
    "shifted equilibrium": 0.12,
    "region": 0.15,
    "rescaled units": 0.3,
    "cancellation": 0.15,
    "duplicate units": 0.15,
    "dead units": 0.15,
    "learned dynamics": 0.1,
}
_PLANTS = {"plain": 0.55, "needle": 0.15, "island": 0.12, "dent": 0.12, "knee": 0.06}
_STATES = {1: 0.1, 2: 0.3, 3: 0.45, 4: 0.12, 5: 0.03}
_POSITIVITY = {"margin": 0.7, "omitted": 0.1, "tie": 0.06, "one ulp over": 0.06, "hair": 0.08}
_DECREASE = {"margin": 0.2, "omitted": 0.15, "tie": 0.2, "one ulp over": 0.2, "hair": 0.25}


@dataclass(frozen=True, eq=False)
class Case:
    """A problem in offsets from `equilibrium`, with the largest constants that hold.

    Attributes:
        region: Its lower and upper corner, as states.
        features: The names of what makes it hard.
    """

    V: Candidate
    laws: tuple[Law, ...]
    discrete: bool
    equilibrium: np.ndarray
    region: np.ndarray | None
    eps1: float | None
    eps2: float | None
    best_eps1: Fraction
    best_eps2: Fraction
    features: frozenset[str]

    @property
    def holds(self) -> bool:
        pairs = (self.eps1, self.best_eps1), (self.eps2, self.best_eps2)
        return all(best > 0 and (eps or 0) <= best for eps, best in pairs)


def generate(rng: np.random.Generator) -> Case:
    """Return one random case."""
    return _Draw(rng).case()


class _Draw:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.size, self.plant = self.pick(_STATES), self.pick(_PLANTS)
        self.features = {name for name, share in _FEATURES.items() if rng.random() < share}
        self.drop_conflicts()
        self.discrete, self.short = not self.has("continuous"), self.has("short numbers")
        self.units = 2.0 ** (rng.integers(-50, 51, self.size) * self.has("stretched states"))
        self.equilibrium = self.numbers(self.size) * self.units * self.has("shifted equilibrium")
        self.rate = 0.0 if self.has("marginal") else 2.0 ** -rng.integers(1, 8)
        self.V = self.norm()
        self.T = self.V.T.astype(float)
        self.inverse = self.V.rays[: self.size].T.astype(float)
        extents = rng.uniform(1, 2, (2, self.size)) * [[-1], [1]] * self.units
        self.region = self.equilibrium + extents if self.has("region") else None

    def drop_conflicts(self) -> None:
        if self.size == 1 and self.plant in ("needle", "dent"):
            self.plant = "plain"
        if self.size >= 4 and self.plant == "knee":  # These take seconds each.
            self.plant = "plain"
        if self.plant in ("island", "knee"):
            self.features.add("region")
        if self.plant != "plain":
            self.features.discard("flat V")
        if self.plant == "knee" and self.has("cancellation"):
            # Rounding at x* would then explain the knee, and recentring would move it.
            self.features.discard("shifted equilibrium")
        if self.plant == "dent":
            self.features -= {"small steps", "singular dynamics"}
        if self.has("continuous"):
            self.features.discard("small steps")

    def has(self, feature: str) -> bool:
        return feature in self.features

    def pick(self, shares: dict):
        return list(shares)[self.rng.choice(len(shares), p=list(shares.values()))]

    def numbers(self, *shape: int) -> np.ndarray:
        """Return numbers in [-1, 1]. Short ones multiply exactly, which makes true ties."""
        values = self.rng.uniform(-1, 1, shape)
        return np.round(4 * values) / 4 if self.short else values

    def tiny(self) -> float:
        """Return a relative width or depth."""
        return 10.0 ** -self.rng.integers(2, 13)

    def norm(self) -> Candidate:
        size, rng = self.size, self.rng
        lower, upper = np.tril(self.numbers(size, size), -1), np.triu(self.numbers(size, size), 1)
        T = (np.eye(size) + lower) @ (np.eye(size) + upper)
        if self.has("rays through corners"):
            # The worst states are then corners of the search's boxes, where chords have no slack.
            T = np.linalg.inv(2 * np.tri(size) - 1) * rng.choice([-1, 1], size)
        T = rng.permutation(T) / self.units
        weights = 2.0 ** (
            rng.integers(-1, 2, (2, size)) if self.short else rng.uniform(-1, 1, (2, size))
        )
        return Candidate(exact(T), *exact(weights))

    def matrix(self) -> np.ndarray:
        """Return dynamics under which V falls at about `rate` along several of its rays."""
        size, rng = self.size, self.rng
        rates = self.rate * rng.choice([1, 1, 1.5], size)
        if self.plant == "dent":
            return np.eye(size) * (self.discrete - rates[0])
        M = self.numbers(size, size)
        if self.has("singular dynamics"):
            M[:, rng.integers(size)] = rates[0] = 0.0 if self.discrete else self.rate
            M[rng.integers(size)] = 0.0
        if self.discrete and not self.has("small steps"):
            M = M * (1 - rates) / np.maximum(self.gains(M), 2.0**-10)
            M = np.trunc(64 * M) / 64 if self.short else M
        else:
            np.fill_diagonal(M, 0.0)
            M -= np.diag(self.gains(M) + rates)
            M = np.eye(size) + M * 2.0 ** -rng.integers(5, 12) if self.discrete else M
        return self.inverse @ M @ self.T

    def gains(self, M: np.ndarray) -> np.ndarray:
        """Return, for each axis of y, how much `M` can multiply V along it."""
        a, b = self.V.rising.astype(float), self.V.falling.astype(float)
        up, down = np.maximum(M, 0), np.maximum(-M, 0)
        return np.maximum((a @ up + b @ down) / a, (b @ up + a @ down) / b)

    def law(self, A: np.ndarray, barred: list[int]) -> Law:
        """Return a law on the faces of the orthants that have none of the `barred` rays."""
        P, zeros = np.vstack([self.V.T, -self.V.T])[barred], exact(np.zeros(2 * self.size))
        corners = np.delete(self.V.rays, barred, 0)
        return Law(exact(A), zeros[: self.size], P, zeros[: len(P)], corners)

    def laws(self) -> list[Law]:
        size, rng = self.size, self.rng
        axis = int(rng.integers(size))
        halves = [[axis], [axis + size]] if self.has("kinks on mode boundaries") else [[]]
        laws = [self.law(self.matrix(), barred) for barred in halves]
        if self.has("redundant mode"):
            laws.append(self.law(self.matrix(), [axis, axis + size]) if axis else laws[0])
        if self.has("empty mode"):
            laws.append(self.law(3 * np.eye(size), list(range(2 * size))))
        if self.plant in ("needle", "island"):
            laws.append(self.needle() if self.plant == "needle" else self.island())
        return [laws[i] for i in rng.permutation(len(laws))]

    def frame(self) -> np.ndarray:
        """Return coordinates whose first axis runs through the middle of a random orthant."""
        signs, frame = self.rng.choice([-1.0, 1.0], self.size), np.eye(self.size)
        frame[1:, 0] = -self.rng.uniform(0.5, 1.5, self.size - 1)
        return frame * signs @ self.T

    def needle(self) -> Law:
        """Return a slow law on a thin cone."""
        frame = self.frame()
        P = exact(np.vstack([frame[1:].sum(0) - self.tiny() * frame[0], -frame[1:]]))
        zeros = exact(np.zeros(self.size))
        return self.slowest(Law(exact(self.matrix()), zeros, P, zeros, -inverse_columns(P)))

    def island(self) -> Law:
        """Return a slow law on a small box: in the region, touching it, or one ulp beyond it."""
        low, high = self.region
        while True:
            lower = self.rng.uniform(low, high)
            lower[0] = self.rng.choice([lower[0], lower[0], high[0], np.nextafter(high[0], np.inf)])
            upper = lower + self.tiny() * self.units
            box = exact([lower, np.minimum(upper, high)]) - exact(self.equilibrium)
            corners = np.array(list(itertools.product(*box.T)))
            signs = corners @ self.V.T.T > 0
            if (signs == signs[0]).all():
                break
        P = exact(np.vstack([np.eye(self.size), -np.eye(self.size)]))
        q = exact(np.concatenate([upper, -lower])) - P @ exact(self.equilibrium)
        law = self.slowest(Law(exact(self.matrix()), 0 * q[: self.size], P, q, corners))
        # Recentring leaves a law alone if it does not hold x*, so its offset must be a float.
        drift = law.A @ exact(self.equilibrium) - self.discrete * exact(self.equilibrium)
        law = replace(law, c=drift - exact(drift.astype(float)))
        return law if lower[0] <= high[0] else replace(law, corners=corners[:0])

    def slowest(self, law: Law) -> Law:
        """Return `law` with about half of the others' rate, so that it alone sets eps2."""
        A, rate = law.A.astype(float), float(min(law.rates(self.V, self.discrete)))
        target = self.rate * (2.0**-12 if self.has("small steps") else 0.5)
        if not self.discrete:
            return replace(law, A=exact(A + (rate - target) * np.eye(self.size)))
        A = A / (1 - rate) if rate < 0.999 else np.eye(self.size)
        return replace(law, A=exact(A * (1 - target)))

    def dented(self) -> Candidate:
        """Return V with a thin dent that sets eps1, and that sometimes reaches below zero."""
        frame, width = exact(self.frame()), self.tiny()
        ridge = inverse_columns(frame)[0]
        floor = self.rng.choice([0.9, 0.5, 0.0]) * self.V.best_eps1() * abs(ridge).sum()
        depth = Fraction(float(self.V(ridge) - floor) / width)
        return replace(self.V, dent=Dent(frame, Fraction(width), depth))

    def eps(self, name: str, best: Fraction, shares: dict[str, float]) -> float | None:
        """Return an eps well below `best`, next to it on either side, or none."""
        kind = self.pick(shares)
        if kind == "omitted":
            self.features.add(f"{name} omitted")
            return None
        if best <= 0:
            return self.tiny()
        self.features.add(f"{name} {kind}")
        below = float(best) if float(best) <= best else math.nextafter(float(best), 0)
        if kind == "margin":
            return below * self.rng.uniform(0.3, 0.99)
        if kind == "hair":
            return below * (1 + self.rng.choice([-1, 1]) * self.tiny())
        if kind == "tie" and below == best:
            self.features.add("exact tie")
        return below if kind == "tie" else math.nextafter(below, math.inf)

    def case(self) -> Case:
        laws, V = self.laws(), self.V
        if self.has("flat V"):
            V = replace(V, rising=V.rising * (np.arange(self.size) > 0))
        best_eps2 = min(rate for law in laws for rate in law.rates(self.V, self.discrete))
        if self.plant == "dent":
            V = self.dented()
        elif self.plant == "knee":
            V = replace(V, knee=Fraction(self.rng.uniform(0.05, 1)))
        if len(laws) > 1:
            self.features.discard("learned dynamics")
        best_eps1 = V.best_eps1()
        eps1 = self.eps("eps1", best_eps1, _DECREASE if V.dent else _POSITIVITY)
        eps2 = self.eps("eps2", best_eps2, _DECREASE)
        features = frozenset({*self.features, self.plant, f"{self.size} states"})
        where = self.equilibrium, self.region
        return Case(
            V, tuple(laws), self.discrete, *where, eps1, eps2, best_eps1, best_eps2, features
        )
