"""Relaxing a graph stage by stage, each bounded through the stages before it, as CROWN does.

A two-slope unit keeps its shape. Any other becomes a linear unit with slack: a smooth function
lies between two parallel lines, and a product near its tangent plane at the centre of its ranges.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.budget import Budget, applied_budget
from lyapcert.core.folding import fold
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.intervals import (
    IntervalDomain,
    affine_range,
    as_pairs,
    extent,
    intersection,
    interval_bounds,
    output_range,
    part,
    two_slope_range,
)
from lyapcert.core.propagate import poll, propagate
from lyapcert.core.rounding import growth, magnitude, upward
from lyapcert.core.sets import Box
from lyapcert.core.units import Product, Secant, Smooth, TwoSlope, partners
from lyapcert.encoders.relaxation import (
    Layers,
    Relaxation,
    RelaxedLayer,
    input_layer,
    links,
    with_rounding,
)
from lyapcert.engines.bounds.crown import Bounder, crown, in_batches, selector

_MOST_POINT_OUTPUTS = 1024
_SHARP = 1e-5
"""The relative width below which an enclosure at a point needs no backward pass."""


@np.errstate(over="ignore", invalid="ignore")
def relax(graph: Graph, box: Box, budget: Budget, bounder: Bounder | None = crown) -> Relaxation:
    """Relax `graph` on `box`. Where intervals leave a unit nonlinear, `bounder` narrows its range.

    Once the budget ends, the remaining stages get interval bounds, or raise `OutOfTime` if large.
    If a unit may be undefined on the box, every bound on the outputs is infinite.
    """
    domain = _RelaxingDomain(graph, box, budget, bounder)
    propagate(domain.folded.graph, domain, as_pairs(box))
    *layers, outputs = domain.layers
    if not domain.defined:
        outputs = replace(outputs, slack=np.full(outputs.size, np.inf))
    return Relaxation((*layers, outputs), domain.known, domain.defined)


def tightened(layers: Layers, bounder: Bounder, budget: Budget) -> Layers:
    """Bound the z of every unstable unit again, from first to last, with `bounder`."""
    done = layers[:1]
    for layer in layers[1:-1]:
        budget.progress(f"tightening layer {len(done)} of {len(layers) - 2}")
        done = (*done, replace(layer, z=_narrowed((*done, layer), layer.unstable, bounder, budget)))
    return (*done, layers[-1])


def enclosed_outputs(graph: Graph, x: Floats) -> Box:
    """Enclose the true outputs at one input. If a unit may be undefined, the ends are infinite."""
    point, count = Box(x, x), len(graph.outputs)
    rough = output_range(graph, point)
    sharp = rough.radius.max() <= _SHARP * np.abs(rough.centre).max()
    if count > _MOST_POINT_OUTPUTS or (sharp and not graph.smooth):
        return rough
    # Intervals amplify rounding at every layer. A backward pass weighs it by its true effect.
    directions = np.vstack([np.eye(count), -np.eye(count)])
    relaxation = relax(graph, point, applied_budget())
    upper, against = np.split(crown(relaxation.layers, directions, Budget()), 2)
    sharper = Box(-against, upper)
    return intersection(rough, sharper) if relaxation.defined else sharper


class _RelaxingDomain(IntervalDomain):
    """Intervals on the folded graph, which leave one of `layers` behind for each stage.

    `affine` appends the layer as linear units, and the rule of the stage's units completes it.
    """

    def __init__(self, graph: Graph, box: Box, budget: Budget, bounder: Bounder | None) -> None:
        self.folded, self._budget, self._bounder = fold(graph), budget, bounder
        self.layers: list[RelaxedLayer] = [input_layer(box)]
        self.defined = True
        self.known = Box(np.full(graph.signals, -np.inf), np.full(graph.signals, np.inf))
        if graph.smooth:
            # Folding blurs the lower end of a sum of squares, on which its root's domain depends.
            self.known = interval_bounds(graph, box).before
        self._is_partner = np.zeros(self.folded.graph.signals, bool)
        for stage in self.folded.graph.stages:
            self._is_partner[partners(stage.unit)] = True

    def affine(self, stage: Stage, operand: Floats) -> Floats:
        folded, index = self.folded, len(self.layers) - 1
        self._budget.progress(f"bounding layer {index + 1} of {len(folded.graph.stages)}")
        self._stage, span, read = stage, folded.graph.spans[index], Box(*operand.T)
        error = folded.weight_errors[index] @ extent(read) + folded.bias_errors[index]
        error *= 1 + growth(len(stage.reads))
        z = affine_range(stage, read)
        z = Box(-upward(error - z.lower), upward(z.upper + error))
        poll(stage)
        ones, weights = np.ones(stage.size), links(stage.reads, stage.weight, self.layers)
        layer = RelaxedLayer(weights, stage.bias, ones, ones, z, z, error)
        layer = with_rounding(layer, self.layers, folded.graph.signals)
        if len(originals := folded.signals[span]):
            z = intersection(z, part(self.known, originals))
            if self._bounder is not None:
                crosses = (
                    (z.lower < 0) & (z.upper > 0) if isinstance(stage.unit, TwoSlope) else True
                )
                units = (stage.bends & crosses) | self._is_partner[span]
                z = _narrowed(
                    (*self.layers, replace(layer, z=z)), units, self._bounder, self._budget
                )
            self.known.lower[originals], self.known.upper[originals] = z.lower, z.upper
        self.layers.append(replace(layer, z=z, values=z))
        return as_pairs(z)

    def two_slope(self, unit: TwoSlope | Secant, z: Floats) -> Floats:
        values = two_slope_range(unit, Box(*z.T))
        self.layers[-1] = replace(self.layers[-1], left=unit.left, right=unit.right, values=values)
        return as_pairs(values)

    def smooth(self, unit: Smooth, z: Floats) -> Floats:
        self.defined &= bool(unit.function.defined(*z.T).all())
        slope, below, above = unit.function.relax(*z.T)
        return self._linear(slope, Box(below, above), super().smooth(unit, z))

    def product(self, z: Floats, factor: Floats) -> Floats:
        """With centres c and d, z w = d z + c w - c d + (z - c) (w - d).

        The slope of a gated or secant unit is a factor that is no signal, so its c is 0.
        """
        unit, values = self._stage.unit, super().product(z, factor)
        first, second = Box(*z.T), Box(*factor.T)
        c, d = first.centre * isinstance(unit, Product), second.centre
        doubt = _reach(first, c) * _reach(second, d) * (1 + growth(0))
        doubt += growth(0) * magnitude(c) * extent(second)
        self._linear(d, Box(-c * d - doubt, -c * d + doubt), values)
        if isinstance(unit, Product):
            *earlier, layer = self.layers
            reads, columns = np.unique(unit.factors, return_inverse=True)
            on_factors = csr_array(diags_array(c) @ selector(columns, len(reads)))
            weights = dict(layer.links)
            for source, weight in links(reads, on_factors, earlier).items():
                weights[source] = weights[source] + weight if source in weights else weight
            layer = replace(layer, links=weights)
            self.layers[-1] = with_rounding(layer, earlier, self.folded.graph.signals)
        return values

    def _linear(self, slope: Floats, offset: Box, values: Floats) -> Floats:
        """Replace the last layer's z by `slope * z` plus some `offset`, which lies in `values`."""
        *earlier, layer = self.layers
        # The slack that is scaled here already pays for one rounding of each of the terms.
        slack = magnitude(slope) * layer.slack + _reach(offset, offset.centre)
        layer = replace(
            layer,
            links={i: diags_array(slope, format="csr") @ w for i, w in layer.links.items()},
            bias=slope * layer.bias + offset.centre,
            z=Box(*values.T),
            values=Box(*values.T),
            slack=slack + growth(0) * extent(offset),
        )
        self.layers[-1] = with_rounding(layer, earlier, self.folded.graph.signals)
        return values


def _reach(box: Box, centre: Floats) -> Floats:
    """Bound the distance from `centre` to the ends of `box`."""
    return magnitude(upward(np.maximum(box.upper - centre, centre - box.lower)))


def _narrowed(layers: Layers, wanted: Bools, bounder: Bounder, budget: Budget) -> Box:
    """Return bounds on the z of the last layer. Intervals are exact if it reads only inputs."""
    layer = layers[-1]
    if not (layer.links.keys() - {0} and wanted.any()):
        return layer.z
    picks = selector(np.flatnonzero(wanted), layer.size)
    ends = np.full((2, layer.size), np.inf)
    objective = vstack([picks, -picks], format="csr")
    ends[:, wanted] = in_batches(bounder, layers, objective, budget).reshape(2, -1)
    return intersection(layer.z, Box(-ends[1], ends[0]))
