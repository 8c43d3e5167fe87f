"""The affine form of every signal on one linear piece, in integers."""

import math

import numpy as np

from lyapcert.core.arrays import Ints, Rationals
from lyapcert.core.graph import Graph
from lyapcert.core.rational import integer_product, integers
from lyapcert.core.units import Sloped


class Forms:
    """Row i of `values`, over `denominators[i]`, is signal i as a function of (x, 1).

    Stages are filled in order, and filled again for each new piece. `spare` columns between x and
    1 are for unknowns of the caller's.
    """

    def __init__(self, graph: Graph[Sloped], spare: int = 0) -> None:
        self._graph = graph
        self.values = np.zeros((graph.signals, graph.inputs + spare + 1), object)
        self.values[range(graph.inputs), range(graph.inputs)] = 1
        self.denominators = np.ones(graph.signals, object)
        self.sides = np.zeros(graph.signals, np.int64)
        self.slopes = [integers([stage.unit.left, stage.unit.right]) for stage in graph.stages]
        self._biases = [integers(stage.exact.get("bias", stage.bias)) for stage in graph.stages]

    def inputs_of(self, index: int) -> Rationals:
        """Return positive multiples of the forms of the inputs z of stage `index`."""
        stage, (bias, bias_scale) = self._graph.stages[index], self._biases[index]
        scales = self.denominators[stage.reads]
        common = math.lcm(*set(scales))
        operand = self.values[stage.reads] * (common // scales)[:, None]
        z, used = np.zeros((stage.size, operand.shape[1]), object), operand.any(0)
        z[:, used], weight_scale = integer_product(stage, operand[:, used])
        scale = math.lcm(common * weight_scale, bias_scale)
        z = z * (scale // (common * weight_scale))
        z[:, -1] += bias * (scale // bias_scale)
        self.denominators[self._graph.spans[index]] = scale * self.slopes[index][1]
        return z

    def activate(self, index: int, z: Rationals, sides: Ints) -> None:
        """Fill in stage `index` from `inputs_of`, given the sign of each unit's input."""
        span, gates = self._graph.spans[index], self._graph.stages[index].unit.gates
        self.sides[span] = sides
        left, right = self.slopes[index][0]
        chosen = sides if gates is None else self.sides[gates]
        self.values[span] = z * np.where(chosen < 0, left, right)[:, None]
