"""The ADMM iteration, in Peaceman-Rachford form with Halpern's anchoring and restarts."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from lyapcert.core.arrays import Floats, Matrix, dense
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.encoders.relaxation import Layers, hidden_spans
from lyapcert.engines.bounds.dual import dual_bound
from lyapcert.engines.bounds.propagation import crown
from lyapcert.engines.pwl.admm.splitting import Splitting

_ROUND = 40
"""Iterations between restarts."""


def usable_device(name: str) -> torch.device:
    """Return the torch device called `name`, or raise `InputError` if it cannot hold a tensor."""
    try:
        torch.zeros(1, device=name).cpu()
    except (AssertionError, ImportError, NotImplementedError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"device {name!r} cannot be used ({cause}). Try 'cpu'.") from None
    return torch.device(name)


@np.errstate(over="ignore", invalid="ignore")
def admm(
    layers: Layers,
    objective: Matrix,
    budget: Budget,
    *,
    device: str | torch.device = "cpu",
    tolerance: float = 5e-4,
    rounds: int = 100,
) -> Floats:
    """Bound each row of `objective` times the outputs, by the optimum of the linear relaxation.

    The iterates are float32 and prove nothing. After each round their multipliers go through
    `dual_bound`, so the result is valid whenever the iteration stops, and no looser than CROWN's.
    It stops once every bound is within a relative `tolerance` of a feasible point's objective.
    """
    objective = dense(objective)
    upper = crown(layers, objective, budget)
    if not np.isfinite(upper).all() or not any(layer.unstable.any() for layer in layers):
        return upper
    lower = np.full(len(upper), -np.inf)
    with _threads(budget.threads):
        iterates = _iterates(Splitting(layers, torch.device(device)), objective, budget)
        for count, (values, multipliers) in zip(range(rounds), iterates, strict=False):
            upper = np.minimum(upper, _proved(layers, objective, multipliers))
            lower = np.fmax(lower, _attained(layers, objective, values))
            closed = upper - lower <= tolerance * np.abs(upper)
            budget.progress(
                f"ADMM round {count + 1}: {closed.sum()} of {len(upper)} bounds converged"
            )
            if closed.all():
                break
    return upper


@contextmanager
def _threads(most: int) -> Iterator[None]:
    """Limit torch, which may have been imported only after the caller limited other libraries."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, most))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _iterates(
    splitting: Splitting, objective: Floats, budget: Budget
) -> Iterator[tuple[Floats, Floats]]:
    """Yield the values and the multipliers after each round, until the budget ends."""
    cost = splitting.cost(objective)
    # With this scaling of the cost, and that of the variables, a penalty of 1 needs no tuning.
    sizes = np.linalg.norm(cost, axis=0) + np.finfo(float).tiny
    units = splitting.signals - splitting.inputs
    pull = splitting.tensor(np.vstack([cost / sizes, np.zeros((units, len(sizes)))]))
    anchor, move = torch.zeros_like(pull), torch.zeros_like(pull[:units])
    while not budget.expired:
        state = anchor
        for step in range(_ROUND):
            point = splitting.onto_hulls(state + pull)
            projected, move = splitting.onto_equations(2 * point - state, move)
            if step == _ROUND - 1 or budget.expired:
                break
            state = torch.lerp(state.add(projected - point, alpha=2), anchor, 1 / (step + 2))
        anchor = state + projected - point
        yield splitting.values(point), splitting.multipliers(-move) * sizes[:, None]


def _proved(layers: Layers, objective: Floats, multipliers: Floats) -> Floats:
    """Bound with the `multipliers`, each moved to the nearest that is best for its own unit."""
    spans = hidden_spans(layers)

    def rule(index: int, a: Matrix) -> Floats:
        layer = layers[index]
        free = (a * layer.bend < 0) & layer.unstable
        nearest = multipliers[:, spans[index]].clip(a * layer.right, a * layer.left)
        return np.where(free, nearest, a * layer.chord)

    return dual_bound(layers, objective, rule).upper


def _attained(layers: Layers, objective: Floats, iterate: Floats) -> Floats:
    """Return the objectives at feasible points of the relaxation, near the rows of `iterate`."""
    x, hidden = np.split(iterate, [layers[0].size], axis=1)
    values = [x.clip(layers[0].z.lower, layers[0].z.upper)]
    for index, span in hidden_spans(layers).items():
        layer = layers[index]
        z = layer.inputs(values)
        exact, chord = layer.activation(z), layer.chord * z + layer.intercept
        values.append(hidden[:, span].clip(np.minimum(exact, chord), np.maximum(exact, chord)))
    return (objective * layers[-1].inputs(values)).sum(1)
