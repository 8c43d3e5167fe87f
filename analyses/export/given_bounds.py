"""Big-M constants for V that a caller supplies, checked on samples before they are trusted."""

from typing import Any

import numpy as np

from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.conditions import KinkBounder

_SAMPLES = 256
_SLACK = 1e-5
"""How far a sample may lie outside, relative to the bounds: they may have come from float32."""


def given_bounds(source: Any, network: Network, states: Box) -> KinkBounder:
    """Return bounds on the inputs of V's bending units, from one of three kinds of `source`.

    It is a list of (lower, upper), one for each layer, that holds over `states`; a function from
    the two ends of any box to such a list; or an auto_LiRPA `BoundedModule` of V.
    """

    def bound(box: Box) -> Box | None:
        if hasattr(source, "compute_bounds"):
            from lyapcert.adapters.lirpa import module_bounds

            layers = module_bounds(source, box)
        elif callable(source):
            layers = source(box.lower.copy(), box.upper.copy())
        elif states.contains(np.array([box.lower, box.upper])).all():
            layers = source
        else:
            return None
        return _checked(_joined(layers), network, box)

    return bound


def _joined(layers: Any) -> Box:
    try:
        ends = [np.array([np.ravel(lower), np.ravel(upper)], float) for lower, upper in layers]
        return Box(*np.hstack(ends))
    except (TypeError, ValueError) as error:
        raise InputError(
            "bounds must be the name of a method, a list with a pair of arrays (lower, upper) for "
            "each layer, a function that returns such a list, or an auto_LiRPA BoundedModule."
        ) from error


def _checked(bounds: Box, network: Network, box: Box) -> Box:
    graph = network.graph
    if len(bounds.lower) != graph.kinks:
        raise InputError(
            f"bounds has {len(bounds.lower)} entries, but {network.name} has {graph.kinks} units "
            "that bend. Give bounds on the input of each, layer by layer."
        )
    x = box.sample(np.random.default_rng(0), _SAMPLES)
    z = graph.trace(x)[0][graph.kink_signals].T
    slack = _SLACK * np.abs(z).max(0)
    outside = ~((bounds.lower - slack <= z) & (z <= bounds.upper + slack))
    if outside.any():
        sample, unit = np.argwhere(outside)[0]
        raise InputError(
            f"bounds gives [{bounds.lower[unit]:.6g}, {bounds.upper[unit]:.6g}] for unit {unit} of "
            f"{network.name}, whose input is {z[sample, unit]:.6g} at {x[sample].tolist()}. The "
            "bounds must hold on the whole box."
        )
    return bounds
