"""Trajectories of a closed loop in float64. They suggest and illustrate; they prove nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.encoders.dynamics import Flow


@dataclass(frozen=True, eq=False)
class Trajectories:
    """A batch of runs. One that overflows, or meets a state with no mode, is NaN from there on.

    Attributes:
        states: (steps + 1, batch, n), the starts first.
        modes: (steps, batch), the mode of each step; -1 once a run has ended.
        w: (steps, batch, k), the ranged parameters and the disturbance of each step.
    """

    states: Floats
    modes: Ints
    w: Floats


def simulate(
    flows: Sequence[Flow],
    starts: Floats,
    steps: int,
    *,
    dt: float | None = None,
    w: Floats | None = None,
    wishes: Ints | None = None,
    seed: int | np.random.Generator = 0,
) -> Trajectories:
    """Run `flows` from the rows of `starts`.

    Args:
        dt: The time step of continuous dynamics; None for discrete ones. The mode is held during
            a step, so sliding motion shows as chatter along the boundary.
        w: (steps, batch, k) points of the flows' `uncertainty`. By default they are random.
        wishes: (steps, batch) modes that act wherever they hold. Elsewhere a random one does.
    """
    rng = np.random.default_rng(seed)
    batch = np.arange(len(starts))
    states = np.empty((steps + 1, *starts.shape))
    modes = np.empty((steps, len(starts)), np.int64)
    if w is None:
        box = flows[0].uncertainty
        w = box.sample(rng, steps * len(starts)).reshape(steps, len(starts), len(box.lower))
    labels = np.array([flow.mode for flow in flows])
    states[0] = starts
    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(steps):
            x = states[step]
            successors = np.stack([_advance(flow, x, w[step], dt) for flow in flows])
            usable = np.stack([(flow.guard(x) <= 0).all(-1) for flow in flows])
            usable &= np.isfinite(successors).all(-1)
            merit = rng.random(usable.shape)
            if wishes is not None:
                merit = np.where(labels[:, None] == wishes[step], np.inf, merit)
            choice = np.where(usable, merit, -np.inf).argmax(0)
            alive = usable[choice, batch]
            states[step + 1] = np.where(alive[:, None], successors[choice, batch], np.nan)
            modes[step] = np.where(alive, labels[choice], -1)
    return Trajectories(states, modes, w)


def time_step(flows: Sequence[Flow], states: Floats, equilibrium: Floats) -> float:
    """Return a `dt` that moves each of `states` by at most 5% of its distance from rest."""
    distance = np.linalg.norm(states - equilibrium, axis=-1)
    away = distance > 0
    fields = [flow.at(flow.uncertainty.centre).field for flow in flows]
    rates = [np.linalg.norm(field(states[away]), axis=-1) / distance[away] for field in fields]
    return 0.05 / (float(np.max(rates, initial=0.0)) or 1.0)


def _advance(flow: Flow, x: Floats, w: Floats, dt: float | None) -> Floats:
    """One step of the map, or of the classical Runge-Kutta method with w held."""

    def field(states: Floats) -> Floats:
        return flow.field(np.hstack([states, w]))

    first = field(x)
    if dt is None:
        return first
    second = field(x + dt / 2 * first)
    third = field(x + dt / 2 * second)
    return x + dt / 6 * (first + 2 * second + 2 * third + field(x + dt * third))
