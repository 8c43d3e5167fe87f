from dataclasses import replace

import numpy as np
import pytest

from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth
from lyapcert.encoders.milp.builder import ProgramBuilder
from lyapcert.encoders.milp.graph import add_graph
from lyapcert.encoders.transforms.tangent import call_with_tangent
from tests.support.programs import SQUARE, extremes, norm_network
from tests.support.tangles import random_box, tangle


@pytest.mark.parametrize("seed", range(12))
def test_a_fixed_input_leaves_only_the_value_of_the_graph(seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.choice([-9, 0, 9])
    graph, box = tangle(rng, scale=scale), random_box(rng, 3, scale)
    builder = ProgramBuilder()
    x = builder.variables(box)
    outputs = add_graph(builder, graph, x).outputs
    state = box.sample(rng, 1)[0]
    for output, value in zip(outputs, graph(state), strict=True):
        assert extremes(builder, x, state, output) == pytest.approx([value] * 2, abs=1e-6 * scale)


@pytest.mark.parametrize(("lower", "binaries"), [([-1, -1], 2), ([0, -1], 1), ([0.5, 0], 0)])
def test_a_unit_that_its_bounds_fix_gets_no_binary(lower, binaries):
    builder = ProgramBuilder()
    x = builder.variables(Box(np.array(lower, float), np.ones(2)))
    add_graph(builder, norm_network(np.eye(2)).graph, x)
    assert builder.finish().binaries == binaries


def test_a_gate_that_only_touches_zero_keeps_both_slopes_there():
    stages = Builder(2)
    direction = stages.constant(np.array([1.0, 0.0]))
    _, slope = call_with_tangent(stages, norm_network(np.eye(2)).graph, stages.input, direction)
    builder = ProgramBuilder()
    x = builder.variables(Box(np.array([0.0, 0.5]), np.ones(2)))
    output = add_graph(builder, stages.finish(slope), x).outputs[0]
    assert extremes(builder, x, [0, 1], output) == pytest.approx([-1, 1])
    assert extremes(builder, x, [0.1, 1], output) == pytest.approx([1, 1])


def test_smooth_units_are_refused():
    graph = norm_network(np.eye(2)).graph
    graph = replace(
        graph, stages=(replace(graph.stages[0], unit=Smooth(FUNCTIONS["tanh"])), graph.stages[1])
    )
    builder = ProgramBuilder()
    with pytest.raises(InputError, match="tanh"):
        add_graph(builder, graph, builder.variables(SQUARE))


def test_a_constant_that_overflows_is_refused():
    builder = ProgramBuilder()
    with pytest.raises(InputError, match="not finite"):
        add_graph(builder, norm_network(1e200 * np.eye(2), 1e200).graph, builder.variables(SQUARE))
