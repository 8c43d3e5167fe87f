"""The fastest-growing trajectory that a beam search over the switching finds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm

from lyapcert.analyses.instability.orbit import Evidence
from lyapcert.analyses.system.cones import Cone
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget

_STEPS = 600
_BEAM = 192
_SHOWN = 12


@dataclass(frozen=True, eq=False)
class Run:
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

    def evidence(self, cones: Sequence[Cone]) -> Evidence:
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


def worst_run(
    cones: Sequence[Cone], dt: float | None, starts: Floats, basis: Floats, budget: Budget
) -> Run | None:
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
        choices, parents = np.nonzero([cone.holds(d) for cone in cones])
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
    return Run(chosen, np.vstack([history[0][2][at], directions]), np.append(0, sizes), dt or 1.0)
