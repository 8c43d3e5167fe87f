"""Storing a case as a problem and a ReLU network, in awkward ways that keep its function."""

import numpy as np
from scipy.linalg import block_diag

from benchmarks.campaign.exact.generation import Case
from benchmarks.campaign.exact.truth import Candidate, Law, exact
from lyapcert.core.builder import Builder
from lyapcert.core.network import Network
from lyapcert.core.problem import Mode, Problem
from lyapcert.core.sets import Box, Polytope

type Layers = tuple[list[np.ndarray], list[np.ndarray]]
"""The weights and the biases of a perceptron."""

_ORDERS = 100
"""Weights range over 2**-100 to 2**100, which is 1e-30 to 1e30."""


def stored_problem(case: Case) -> Problem:
    """Return the problem, with each offset rounded once."""
    modes, dynamics = tuple(_mode(law, case) for law in case.laws), None
    if "learned dynamics" in case.features:
        modes, dynamics = (), perceptron(learned_dynamics(case))
    return Problem(
        time="discrete" if case.discrete else "continuous",
        equilibrium=case.equilibrium,
        modes=modes,
        dynamics=dynamics,
        region=None if case.region is None else Box(*case.region),
        eps1=case.eps1,
        eps2=case.eps2,
    )


def learned_dynamics(case: Case) -> Layers:
    """Return layers that compute the only law of `case`."""
    A, identity = case.laws[0].A.astype(float), np.eye(len(case.equilibrium))
    weights = [np.vstack([A, -A]), np.hstack([identity, -identity])]
    return weights, [_through(weights[0], case), case.equilibrium * case.discrete]


def stored_layers(case: Case, rng: np.random.Generator) -> Layers:
    """Return layers that compute the V of `case`."""
    weights = _plain_weights(case.V)
    for feature, disguise in _DISGUISES.items():
        if feature in case.features:
            weights[:2] = disguise(*weights[:2], rng)
    biases = [np.zeros(len(weight)) for weight in weights]
    biases[0] = _through(weights[0], case)
    if case.V.knee is not None:
        biases[1][1] = -case.V.knee
    if "region" in case.features:
        biases[-1][0] = rng.normal()
    if "rescaled units" in case.features:
        for layer in range(len(weights) - 1):
            factors = 2.0 ** rng.integers(-_ORDERS, _ORDERS + 1, len(weights[layer]))
            weights[layer] = weights[layer] * factors[:, None]
            biases[layer] = biases[layer] * factors
            weights[layer + 1] = weights[layer + 1] / factors
    return weights, biases


def perceptron(layers: Layers) -> Network:
    """Return the ReLU network of `layers`."""
    weights, biases = layers
    builder = Builder(weights[0].shape[1])
    signals = builder.input
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True), 1):
        signals = builder.affine(signals, weight, bias, left=float(index == len(weights)))
    return Network(builder.finish(signals))


def _mode(law: Law, case: Case) -> Mode:
    c, q = law.c, law.q
    if case.equilibrium.any():
        centre = exact(case.equilibrium)
        c, q = c + case.discrete * centre - law.A @ centre, q + law.P @ centre
    domain = Polytope(law.P.astype(float), q.astype(float))
    return Mode(law.A.astype(float), np.empty((len(c), 0)), c.astype(float), domain)


def _through(weight: np.ndarray, case: Case) -> np.ndarray:
    """Return the biases that put the kinks on the equilibrium, but for rounding."""
    return -(weight @ case.equilibrium)


def _plain_weights(V: Candidate) -> list[np.ndarray]:
    first, norm = np.vstack([V.T, -V.T]), np.concatenate([V.rising, V.falling])[None]
    weights = [first, norm]
    if V.knee is not None:
        weights = [first, np.vstack([norm, norm]), np.ones((1, 2))]
    elif dent := V.dent:
        sides = -np.ones(len(V.T) - 1)
        tent = np.concatenate([[dent.width], sides, [-dent.width], sides])
        first = np.vstack([first, dent.frame, -dent.frame])
        weights = [first, block_diag(norm, tent), np.array([[1, -dent.depth]])]
    return [weight.astype(float) for weight in weights]


def _cancelling(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> list:
    """Add a unit twice, with large outgoing weights of opposite signs."""
    row = rng.normal(size=first.shape[1]) * np.abs(first).max(0)
    column = rng.normal(size=(len(second), 1)) * 2.0 ** rng.integers(_ORDERS + 1)
    return [np.vstack([row, first, row]), np.hstack([column, second, -column])]


def _duplicated(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> list:
    """Replace a unit by two halves."""
    unit, second = rng.integers(len(first)), second.copy()
    second[:, unit] /= 2
    return [np.vstack([first, first[unit]]), np.hstack([second, second[:, [unit]]])]


def _with_dead(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> list:
    """Add a unit that reads nothing, and one that nothing reads."""
    row = rng.normal(size=first.shape[1]) * np.abs(first).max(0)
    column = rng.normal(size=(len(second), 1))
    return [np.vstack([first, 0 * row, row]), np.hstack([second, column, 0 * column])]


_DISGUISES = {"cancellation": _cancelling, "duplicate units": _duplicated, "dead units": _with_dead}
