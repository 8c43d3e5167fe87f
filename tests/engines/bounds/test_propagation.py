from dataclasses import replace

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.intervals import interval_bounds
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth
from lyapcert.encoders.relaxation import count_unstable
from lyapcert.engines.bounds.condensing import condensed
from lyapcert.engines.bounds.descent import optimised
from lyapcert.engines.bounds.propagation import crown, relax, tightened
from tests.support.relaxed_lp import lp_optimum
from tests.support.tangles import convolutional, perceptron, probes, random_box, tangle


def small_cnn(rng):
    return convolutional(rng, 8, [(6, 3, 1), (6, 3, 1), (4, 4, 2)], (10, 2))


@pytest.mark.parametrize("make", [tangle, small_cnn])
def test_every_unit_stays_within_its_bounds(make):
    rng = np.random.default_rng(0)
    graph = make(rng)
    box = random_box(rng, graph.inputs, 0.3)
    known = relax(graph, box, Budget()).known
    before, _ = graph.trace(probes(rng, box, 400))
    assert known.contains(before.T).all()


def test_crown_gives_the_textbook_bound_on_an_absolute_value():
    builder = Builder(1)
    arms = builder.affine(builder.input, np.array([[1.0], [-1.0]]), left=0.0)
    graph = builder.finish(builder.affine(arms, np.ones((1, 2))))
    layers = relax(graph, Box(np.array([-1.0]), np.array([3.0])), Budget()).layers
    assert crown(layers, np.array([[1.0], [-1.0]]), Budget()) == pytest.approx([3, 1])


@pytest.mark.parametrize("make", [lambda rng: tangle(rng, width=8), small_cnn])
def test_condensing_keeps_the_bounds_and_only_the_unstable_units(make):
    rng = np.random.default_rng(1)
    graph = make(rng)
    layers = relax(graph, random_box(rng, graph.inputs, 0.5), Budget()).layers
    lean = condensed(layers, Budget())
    assert sum(layer.size for layer in lean[1:-1]) == count_unstable(layers) > 0
    np.testing.assert_allclose(*(crown(form, np.eye(2), Budget()) for form in (lean, layers)), 1e-6)


def test_optimised_slopes_approach_the_lp_and_tightening_passes_it():
    rng = np.random.default_rng(2)
    graph, box, one = perceptron(rng, 6, 20, 20, 20, 1), random_box(rng, 6, 0.5), np.eye(1)
    relaxation = relax(graph, box, Budget())
    optimum = lp_optimum(graph, box, relaxation.known, one[0])
    plain, better = (method(relaxation.layers, one, Budget())[0] for method in (crown, optimised))
    assert 0 <= better - optimum < 0.05 * (plain - optimum)
    assert optimised(tightened(relaxation.layers, optimised, Budget()), one, Budget()) < optimum


def test_an_expired_budget_leaves_interval_bounds():
    rng = np.random.default_rng(3)
    graph, box = perceptron(rng, 3, 8, 8, 1), random_box(rng, 3)
    known = relax(graph, box, Budget(deadline=0.0)).known
    np.testing.assert_allclose(known.upper[3:-1], interval_bounds(graph, box).before.upper[3:-1])


def test_smooth_units_are_refused():
    graph = perceptron(np.random.default_rng(4), 1, 1)
    graph = replace(graph, stages=(replace(graph.stages[0], unit=Smooth(FUNCTIONS["tanh"])),))
    with pytest.raises(InputError, match="piecewise linear"):
        relax(graph, Box(np.zeros(1), np.ones(1)), Budget())
