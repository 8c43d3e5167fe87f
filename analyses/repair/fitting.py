"""A leaky-ReLU network of given widths, trained from random starts."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from lyapcert.analyses.repair.imitation import imitate, round_frame
from lyapcert.analyses.repair.layers import random_bowl, trainable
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
        teacher: A V with V(x*) = 0, proved or not. A start that fails imitates it and tries again.
        best_rate: Try every slope, and keep the highest proved rate.
        attempts: The most starts; without it, only the budget ends a search that fails.
    """
    rng, best = np.random.default_rng(seed), None
    run = partial(train, problem, rng=rng, tune_controller=tune_controller, best_rate=best_rate)
    frame = np.eye(problem.states) if teacher is None else round_frame(problem, teacher, rng)
    for attempt in itertools.count(1):
        slope = _SLOPES[(attempt - 1) % len(_SLOPES)]
        start = trainable(random_bowl(problem, widths, slope, frame, rng))
        trained = run(start, budget)
        if teacher is not None and not (trained.proved or budget.expired):
            trained = better(trained, run(imitate(problem, start, teacher, rng, budget), budget))
        best = better(best or trained, trained)
        done = best.proved and (not best_rate or attempt >= len(_SLOPES))
        if done or budget.expired or attempt == attempts:
            break
    return best or trained
