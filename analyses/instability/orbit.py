"""Guesses at motion that repeats itself at another scale, and the evidence that they become."""

import math
from dataclasses import dataclass
from typing import Literal

from lyapcert.analyses.system.cones import Cone
from lyapcert.core.arrays import Floats

_ROUNDING = 2.0**-50


@dataclass(frozen=True, eq=False)
class Leg:
    """One step of a cone's map, or its flow for the time `amount`.

    Attributes:
        wall: The row of the cone's guard on which the leg ends. `amount` is then only a guess.
        partner: For sliding, the cone across the wall, whose share of the motion is `amount`.
    """

    cone: Cone
    amount: float = 0.0
    wall: int | None = None
    partner: Cone | None = None

    @property
    def cones(self) -> tuple[Cone, ...]:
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
    """

    kind: Literal["orbit", "sliding", "switching", "expansion", "simulation"]
    exponent: float
    states: Floats
    modes: tuple[int, ...]
    arithmetic: Literal["exact", "interval", "float64"]
    durations: tuple[float, ...] | None = None
    shares: tuple[float, ...] | None = None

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
