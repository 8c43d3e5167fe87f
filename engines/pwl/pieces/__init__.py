"""Maxima over single linear pieces of a graph, and their gradients. Float64, and never a proof."""

from lyapcert.engines.pwl.pieces.gradients import output_gradients, parameter_gradients
from lyapcert.engines.pwl.pieces.vertices import Vertices, climb, held, linearise

__all__ = [
    "Vertices",
    "climb",
    "held",
    "linearise",
    "output_gradients",
    "parameter_gradients",
]
