import numpy as np
import pytest
import torch

import lyapcert
from lyapcert.adapters.networks import load_network
from lyapcert.encoders.milp import blocks
from lyapcert.encoders.milp.builder import ProgramBuilder
from tests.support.programs import SQUARE, extremes


def leaky_module(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(2, 6), torch.nn.LeakyReLU(0.1), torch.nn.Linear(6, 4)]
    return torch.nn.Sequential(*layers, torch.nn.LeakyReLU(-0.5), torch.nn.Linear(4, 1)).double()


@pytest.mark.parametrize("seed", range(4))
def test_the_network_and_the_chain_equal_torch_and_autograd(seed):
    module = leaky_module(seed)
    graph = load_network(module, 2).graph
    point = SQUARE.sample(np.random.default_rng(seed), 2)
    state = torch.tensor(point[0], requires_grad=True)
    value = module(state)
    slope = torch.autograd.grad(value, state)[0].numpy() @ point[1]
    builder = ProgramBuilder()
    x, dx = builder.variables(SQUARE), builder.variables(SQUARE)
    found = blocks.network(builder, graph, x), *blocks.dv_chain(builder, graph, x, dx)
    for variable, expected in zip(found, (value.item(), value.item(), slope), strict=True):
        both = extremes(builder, np.append(x, dx), point.ravel(), variable)
        assert both == pytest.approx([expected] * 2, abs=1e-7)


def test_the_chain_has_no_binaries_but_the_networks():
    graph = load_network(leaky_module(0), 2).graph
    alone, chained = ProgramBuilder(), ProgramBuilder()
    blocks.network(alone, graph, alone.variables(SQUARE))
    blocks.dv_chain(chained, graph, chained.variables(SQUARE), chained.variables(SQUARE))
    assert chained.finish().binaries == alone.finish().binaries > 0


def test_the_norm_is_the_distance_from_its_centre():
    builder = ProgramBuilder()
    x = builder.variables(SQUARE)
    norm = blocks.one_norm(builder, x, np.array([0.25, 0.5]))
    assert extremes(builder, x, [0.75, -0.25], norm) == pytest.approx([1.25, 1.25])


@pytest.mark.parametrize(
    ("state", "expected"), [([-0.5, 1], [-1, -1]), ([0.75, 1], [0.25, 0.25]), ([0.5, 0], [0.5, 1])]
)
def test_the_disjunction_allows_just_the_modes_that_hold_the_state(state, expected):
    inner = {"A": 2 * np.eye(2), "P": [[1, 0]], "q": [0.5]}
    outer = {"A": -np.eye(2), "c": [1, 0], "P": [[-1, 0]], "q": [-0.5]}
    builder = ProgramBuilder()
    x = builder.variables(SQUARE)
    modes = lyapcert.Problem(time="discrete", modes=[inner, outer]).modes
    successor, _ = blocks.mode_disjunction(builder, modes, x)
    assert extremes(builder, x, state, successor[0]) == pytest.approx(expected)


def test_the_boundary_leaves_the_interior_out():
    builder = ProgramBuilder()
    x = builder.variables(SQUARE)
    blocks.on_boundary(builder, x)
    norm = blocks.one_norm(builder, x)
    assert extremes(builder, x[:1], [0.25], norm) == pytest.approx([1.25, 1.25])
    assert extremes(builder, x[:1], [-1], norm) == pytest.approx([1, 2])
