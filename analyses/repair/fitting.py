"""A leaky-ReLU network of given widths, trained from random starts."""

import itertools
from collections.abc import Sequence

import numpy as np

from lyapcert.analyses.repair.layers import trainable
from lyapcert.analyses.repair.starts import random_start, teacher_frame
from lyapcert.analyses.repair.training import Trained, better, train
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem

_SLOPES = (-1.0, float(np.float32(0.1)), -0.5)
"""Taken in turn. A slope of -1 wastes no unit on a symmetric system, but suits no other."""


def fit(
    problem: Problem,
    widths: Sequence[int],
    budget: Budget,
    *,
    seed: int = 0,
    teacher: Graph | None = None,
    tune_controller: bool = False,
    best_rate: bool = False,
    attempts: int | None = None,
) -> Trained:
    """Train networks with these hidden `widths` until one is proved, or else return the best.

    Args:
        teacher: A V with V(x*) = 0, proved or not, whose shape the starts imitate.
        attempts: The most starts; without it, only the budget ends a search that fails.
    """
    rng, best = np.random.default_rng(seed), None
    frame = np.eye(problem.states) if teacher is None else teacher_frame(problem, teacher, rng)
    for attempt in itertools.count():
        graph = random_start(problem, widths, _SLOPES[attempt % len(_SLOPES)], frame, rng)
        trained = train(
            problem,
            trainable(graph),
            budget,
            seed=int(rng.integers(2**32)),
            tune_controller=tune_controller,
            best_rate=best_rate,
        )
        best = better(best or trained, trained)
        done = best.proved and (not best_rate or attempt + 1 >= len(_SLOPES))
        if done or budget.expired or attempt + 1 == attempts:
            break
    return best
