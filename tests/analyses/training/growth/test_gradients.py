import numpy as np
import pytest

import lyapcert
from lyapcert.analyses.training.growth.backpropagation import Differentiable
from lyapcert.analyses.training.growth.networks import controller_model, lyapunov_model
from lyapcert.analyses.training.growth.soap import Soap
from lyapcert.analyses.training.growth.violations import BatchedLoop, BatchedLyapunov
from lyapcert.core.network import Tensor
from lyapcert.inputs import STABILITY, load_problem

CENTRE, FRAME = np.array([0.5, 0.0]), np.array([[1.0, 0.3], [0.0, 0.7]])


def models(rng):
    V = lyapunov_model(np.array([[2.0, 0.5], [0.5, 1.0]]), CENTRE, FRAME, (5, 4), rng)
    u = controller_model(np.array([[0.4, 0.2]]), np.zeros(1), np.ones(1), CENTRE, FRAME, rng)
    noisy = (m.network.parameters + 0.3 * rng.normal(size=len(m.scales)) for m in (V, u))
    return V.with_parameters(next(noisy)), u.with_parameters(next(noisy))


def test_float32_values_are_those_of_the_graph():
    rng = np.random.default_rng(0)
    graph, x = models(rng)[0].network.graph, 5 * rng.normal(size=(2, 200))
    assert pytest.approx(graph(x.T), rel=1e-4) == Differentiable(graph, np.float32)(x).outputs.T


@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_gradients_in_v_and_the_controller_match_finite_differences(time, monkeypatch):
    monkeypatch.setattr("lyapcert.analyses.training.growth.networks.Model.dtype", np.float64)
    rng = np.random.default_rng(1)
    V, u = models(rng)
    keys = {
        "time": time,
        "inputs": ["u"],
        "parameters": {"m": {"lower": 1, "upper": 2}},
        "dynamics": {"a": "a*b + 0.1*u", "b": "abs(b) - sin(a)*u/m"},
        "controller": {"lower": -0.4, "upper": 0.4},
        "region": {"lower": -2, "upper": 2},
        "equilibrium": CENTRE,
    }
    problem = load_problem(lyapcert.Problem(**keys), STABILITY | {"ranges", "open_loop"})
    loop = BatchedLoop(problem.with_controller(u.of_states), problem.region, FRAME, u)
    lyapunov, points = BatchedLyapunov(V, 3.0), loop.points.sample(rng, 20).T
    on_value, on_rate = rng.normal(size=(2, 20))
    motion = loop(points)
    change, _, activations = lyapunov.along(motion)
    gradients = np.zeros_like(V.scales), np.zeros_like(u.scales)
    weights = np.concatenate(change.pulled_back(on_value, on_rate))
    on_states = lyapunov.backward(activations, weights, gradients[0])
    loop.backward(motion, *np.split(on_states, 2, 1), gradients[1])
    for model, function, gradient in zip(
        (V, u), (lyapunov.function, loop.law), gradients, strict=True
    ):
        direction, losses = rng.normal(size=len(gradient)), []
        for step in (1e-6, -1e-6, 0.0):
            function.load(model.network.parameters + step * direction)
            moved = lyapunov.along(loop(points))[0]
            losses.append(on_value @ moved.value + on_rate @ moved.rate)
        assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(gradient @ direction, rel=2e-3)


def test_soap_solves_a_badly_conditioned_least_squares_problem():
    rng = np.random.default_rng(0)
    inputs = np.linalg.qr(rng.normal(size=(6, 6)))[0] * np.geomspace(1, 0.03, 6)
    target, weights = rng.normal(size=(4, 6)), np.zeros((4, 6))
    optimiser = Soap([Tensor("weight", (4, 6), weights.dtype, slice(0, 24))])
    for pace in np.linspace(0.1, 0, 1000):
        gradient = (weights - target) @ inputs @ inputs.T
        weights -= pace * optimiser.direction(gradient.ravel()).reshape(4, 6)
    assert weights == pytest.approx(target, abs=0.01)
