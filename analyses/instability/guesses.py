"""Orbits worth checking: short words of modes, rays, and the near returns of a simulated run."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise, product

import numpy as np
from scipy.linalg import expm

from lyapcert.analyses.instability.adversary import Run
from lyapcert.analyses.instability.orbit import Leg, Orbit
from lyapcert.analyses.system.cones import Cone
from lyapcert.core.arrays import Floats

_MOST_WORDS = 100
_SHORT = 16
_SHARES = np.linspace(0, 1, 33)


def short_words(cones: Sequence[Cone]) -> Iterator[Orbit]:
    """Yield the discrete-time orbits of the shortest sequences, which may repel a simulation."""
    for length in range(1, 5):
        if length == 1 or len(cones) ** length <= _MOST_WORDS:
            for word in product(cones, repeat=length):
                yield from _eigenrays(tuple(Leg(cone) for cone in word))


def rays(cones: Sequence[Cone]) -> Iterator[Orbit]:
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


def _sliding(first: Cone, second: Cone, wall: int) -> Iterator[Orbit]:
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


def returns(run: Run, cones: Sequence[Cone], discrete: bool) -> Iterator[Orbit]:
    """Yield the stretches of `run` that are short, or end nearer their start than shorter ones."""
    cuts = np.arange(len(run.choices)) if discrete else np.flatnonzero(np.diff(run.choices)) + 1
    legs = [_leg(run, cones, a, b, discrete) for a, b in pairwise(cuts.tolist())]
    last = math.ceil(0.9 * len(legs))
    nearest = np.inf
    for first in range(last - 1, -1 if discrete else max(-1, last - _SHORT), -1):
        a, b = cuts[first], cuts[last]
        word = tuple(legs[first:last])
        distance = np.linalg.norm(run.directions[a] - run.directions[b])
        if len(word) > _SHORT and distance >= 0.9 * nearest:
            continue
        nearest = min(nearest, float(distance))
        if all(leg.wall is None for leg in word):
            yield from _eigenrays(word)
        elif word[0].cone is cones[run.choices[b]]:
            growth = run.logs[b] - run.logs[a]
            exponent = growth / ((b - a) * run.dt)
            yield Orbit("arcs", word, run.directions[a], math.exp(min(growth, 700)), exponent)


def _leg(run: Run, cones: Sequence[Cone], start: int, end: int, discrete: bool) -> Leg:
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
