"""Instability without a repeating orbit: a positive function that every mode increases."""

import numpy as np

from lyapcert.analyses.system.cones import LocalSystem
from lyapcert.core.budget import Budget
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Directions
from lyapcert.encoders.conditions.lyapunov import decrease, positivity
from lyapcert.engines.search import decide


def expands(local: LocalSystem, discrete: bool, size: Graph, growth: float, budget: Budget) -> bool:
    """Prove that the homogeneous function `size` is positive, with d(size) >= growth * size."""
    directions = Directions(size.inputs)
    negated = compose(size, affine_graph(-np.ones((1, 1))))
    queries = [Query(positivity(size, np.zeros(size.inputs), 0.0), directions, strict=True)]
    queries += [Query(decrease(negated, f, discrete, -growth), directions) for f in local.flows]
    return decide(queries, budget).verdict == Verdict.PROVED
