import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.engines.bounds.crown import condensed, crown
from lyapcert.engines.bounds.propagation import relax
from tests.support.relaxed_lp import lp_optimum
from tests.support.tangles import convolutional, perceptron, random_box

torch = pytest.importorskip("torch")

from lyapcert.engines.pwl.admm import admm  # noqa: E402

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]


def problem(graph, rng, radius):
    """Return the layers, and HiGHS's optimum for each output."""
    box = random_box(rng, graph.inputs, radius)
    relaxation = relax(graph, box, Budget())
    optima = np.array([lp_optimum(graph, box, relaxation.known, row) for row in np.eye(2)])
    assert (crown(relaxation.layers, np.eye(2), Budget()) > optima + 5e-3 * abs(optima)).all()
    return relaxation.layers, optima


def assert_reaches(upper, optima):
    assert (optima - 1e-7 <= upper).all() and (upper <= optima + 1e-3 * abs(optima)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_dense_layers_reach_the_optimum_of_the_lp(device):
    rng = np.random.default_rng(0)
    layers, optima = problem(perceptron(rng, 10, 30, 30, 20, 2), rng, 0.4)
    for form in (layers, condensed(layers, Budget())):
        assert_reaches(admm(form, np.eye(2), Budget(), device=device), optima)


@pytest.mark.parametrize("device", DEVICES)
def test_convolutions_reach_it_without_a_factorisation(device, monkeypatch):
    monkeypatch.setattr("lyapcert.engines.pwl.admm._MOST_FACTORED_UNITS", 0)
    rng = np.random.default_rng(1)
    layers, optima = problem(convolutional(rng, 6, [(4, 3, 1), (4, 4, 2)], (12, 2)), rng, 0.2)
    assert_reaches(admm(layers, np.eye(2), Budget(), device=device, rounds=30), optima)


def test_the_bound_is_valid_after_every_round_and_only_improves():
    rng = np.random.default_rng(2)
    layers, optima = problem(perceptron(rng, 10, 30, 30, 20, 2), rng, 0.4)
    history = np.array([admm(layers, np.eye(2), Budget(), rounds=count) for count in range(4)])
    assert (history >= optima - 1e-7).all()
    assert (np.diff(history, axis=0) <= 0).all() and (history[-1] < history[0]).all()
