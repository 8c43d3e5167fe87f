import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.parametrizations import weight_norm

import lyapcert
from lyapcert import InputError, LyapunovLoss
from tests.support.training import (
    UPRIGHT,
    controlled,
    derivatives,
    perceptron,
    policy,
    step,
    switched,
    train,
)

TIMES = ["discrete", "continuous"]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def violations(problem, V, x):
    """Both conditions' violations at the states `x`, by torch alone."""
    x = x.clone().requires_grad_()
    value = V(x)[:, 0]
    A = torch.tensor(np.array([mode.A for mode in problem.modes]))[(x[:, 0] > 0).long()]
    successor = (A @ x[:, :, None])[:, :, 0]
    if problem.discrete:
        change = V(successor)[:, 0] - value
    else:
        change = (torch.autograd.grad(value.sum(), x, create_graph=True)[0] * successor).sum(1)
    return {"positivity": 0.01 * x.abs().sum(1) - value, "decrease": change + 0.01 * value}


def on_the_box(count):
    angles = (torch.arange(count, dtype=torch.float64) + 0.5) * 2 * torch.pi / count
    x = torch.stack([angles.cos(), angles.sin()], 1)
    return x / x.abs().amax(1, keepdim=True)


@pytest.mark.parametrize("time", TIMES)
@pytest.mark.parametrize(("engine", "seed"), [("milp", 0), *(("search", s) for s in range(4))])
def test_the_worst_violation_has_the_value_and_the_gradient_of_the_optimum(time, engine, seed):
    problem, V = switched(time), perceptron(2, 5, 3, 1, seed=seed)
    loss = LyapunovLoss(problem, V, engine=engine)
    for condition, sampled in violations(problem, V, on_the_box(20_000)).items():
        worst = loss.worst_violation(condition).item()
        assert sampled.max().item() - 1e-12 <= worst <= sampled.max().item() + 1e-3
        ours, theirs = derivatives(lambda: loss.worst_violation(condition), [*V.parameters()])  # noqa: B023
        assert ours == pytest.approx(theirs, rel=1e-5, abs=1e-8)


@pytest.mark.parametrize("engine", ["search", "milp"])
def test_the_gradient_follows_a_maximiser_that_moves(engine):
    """V = |x1 - a x2| + 0.1 |x2| is least on its kink, at (a, 1), where eps1 |x|_1 grows with a."""

    class Wedge(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

        def forward(self, x):
            return (x[:, 0] - self.a * x[:, 1]).abs() + 0.1 * x[:, 1].abs()

    V = Wedge()
    worst = LyapunovLoss(switched("discrete", eps1=0.25), V, engine=engine).worst_violation(
        "positivity"
    )
    worst.backward()
    assert (worst.item(), V.a.grad.item()) == pytest.approx((0.25 * 1.5 - 0.1, 0.25))


@pytest.mark.parametrize("time", TIMES)
def test_the_loss_is_the_weighted_sum_of_its_four_terms(time):
    problem, V, weights = switched(time), perceptron(2, 5, 3, 1, seed=1), (2.0, 3.0, 5.0, 7.0)
    loss = LyapunovLoss(problem, V, weights=weights, samples=50, gap=1e-8)
    pooled = violations(problem, V, loss.state_dict()["pools"][0])
    terms = [pooled[name].relu().sum() for name in pooled]
    terms += [loss.worst_violation(name).relu() for name in pooled]
    assert min(terms) > 0
    expected = sum(weight * term for weight, term in zip(weights, terms, strict=True))
    torch.testing.assert_close(loss(), expected)
    parameters = list(V.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(v, parameters) for v in (loss(), expected)))


@pytest.mark.parametrize("time", TIMES)
@pytest.mark.parametrize("weights", [(1, 1, 0, 0), (0, 0, 1, 1)])
def test_the_gradient_covers_a_controller_and_the_biases_that_are_reset(time, weights):
    V, tuned = perceptron(2, 4, 3, 1, bias=True), policy([0.5, 0.2])
    problem = controlled(time, policy([-1.0, -1.5]))
    loss = LyapunovLoss(problem, V, controller=tuned, weights=weights, samples=40, gap=1e-9)
    loss()
    state = loss.state_dict()
    state["pools"] = [pool[:40] for pool in state["pools"]]

    def on_the_same_pools():
        loss.load_state_dict(state)
        return loss()

    for module in (V, tuned):
        ours, theirs = derivatives(on_the_same_pools, list(module.parameters()))
        assert abs(theirs) > 1e-3
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_the_gradient_passes_through_computed_and_tied_weights():
    V = perceptron(2, 3, 3, 3, 1)
    V[0], V[4].weight = weight_norm(V[0]), V[2].weight
    loss = LyapunovLoss(switched("continuous"), V)
    ours, theirs = derivatives(loss.worst_violation, list(V.parameters()))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    ("time", "bias", "keys"),
    [
        ("discrete", False, {}),
        ("continuous", True, {}),
        ("continuous", False, {"eps1": None, "eps2": None}),
    ],
)
def test_default_settings_train_a_float32_module_to_a_proof(time, bias, keys):
    problem = switched(time, **keys)
    V = perceptron(2, 8, 8, 1, bias=bias, seed=2, dtype=torch.float32)
    loss = LyapunovLoss(problem, V)
    assert not loss.proved
    assert train(torch.optim.Adam(V.parameters(), 0.03), loss)
    assert lyapcert.verify(problem, V).verdict == "proved"
    V[-1].weight.data.neg_()
    assert not loss.proved


def test_a_loss_of_zero_is_no_proof():
    loss = LyapunovLoss(switched("discrete"), perceptron(2, 4, 1), weights=(1, 1, 0, 0), samples=0)
    assert loss().item() == 0
    assert max(loss.violations.values()) > 0
    assert not loss.proved


def test_a_tuned_controller_keeps_the_equilibrium_and_closeness_holds_it_back():
    changes = []
    for closeness in (0.0, 1000.0):
        V = perceptron(2, 8, 8, 1, bias=True, seed=1, dtype=torch.float32)
        tuned = policy([-1.0, -0.4], torch.float32)
        problem = controlled("discrete", tuned)
        loss = LyapunovLoss(problem, V, controller=tuned, closeness=closeness, samples=200)
        optimizer = torch.optim.Adam([*V.parameters(), *tuned.parameters()], 0.01)
        if closeness == 0:
            assert train(optimizer, loss)
            assert lyapcert.verify(controlled("discrete", tuned), V).verdict == "proved"
            assert lyapcert.verify(problem, V).verdict == "refuted"
        else:
            train(optimizer, loss, 8)
        loss.hold()
        assert tuned(torch.tensor(UPRIGHT)).item() == pytest.approx(0.25, abs=1e-6)
        changes.append(loss.controller_change)
    assert 0 < changes[1] < 0.5 * changes[0]


def test_learned_dynamics_get_no_gradient_and_admit_a_proof():
    plant = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Hardtanh(-0.5, 0.5))
    plant[0].weight.data = torch.tensor([[0.5, 0.4], [-0.4, 0.5]])
    region = {"lower": [-1, -1], "upper": [1, 1]}
    problem = lyapcert.Problem(time="discrete", dynamics=plant, region=region)
    V = perceptron(2, 8, 8, 1)
    assert train(torch.optim.Adam(V.parameters(), 0.01), LyapunovLoss(problem, V))
    assert plant[0].weight.grad is None


def test_asking_for_a_proof_changes_no_weights():
    V = perceptron(2, 4, 1, bias=True)
    before = parameters_to_vector(V.parameters())
    loss = LyapunovLoss(switched("discrete", region={"lower": [-1, -1], "upper": [1, 1]}), V)
    assert loss.verify().verdict == "refuted"
    assert loss.worst_violation() > 0
    assert torch.equal(parameters_to_vector(V.parameters()), before)


def test_changed_batch_statistics_are_never_stale():
    V = perceptron(2, 4, 1)
    V.insert(1, nn.BatchNorm1d(4).double())
    problem = switched("discrete", region={"lower": [-1, -1], "upper": [1, 1]})
    loss = LyapunovLoss(problem, V)
    before = loss.worst_violation().item()
    V(5 * torch.randn(16, 2).double())
    assert loss.worst_violation().item() == LyapunovLoss(problem, V).worst_violation().item()
    assert loss.worst_violation().item() != before


def test_a_resumed_run_continues_exactly():
    def start(seed):
        V = perceptron(2, 4, 3, 1, bias=True, seed=seed)
        loss = LyapunovLoss(switched("continuous"), V, samples=20, seed=seed)
        return V, torch.optim.Adam(V.parameters(), 0.01), loss

    first, second, file = start(0), start(1), io.BytesIO()
    for _ in range(3):
        step(*first[1:])
    torch.save([part.state_dict() for part in first], file)
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    for run in (first, second) * 3:
        step(*run[1:])
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="state_dict"):
        second[2].load_state_dict(first[0].state_dict())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"weights": (1, 1)}, "four numbers"),
        ({"weights": (1, 1, -1, 1)}, "not negative"),
        ({"samples": 0.5}, "samples"),
        ({"engine": "gurobi"}, "engine"),
        ({"timeout": 0}, "timeout"),
        ({"controller": nn.Linear(2, 1)}, "no controller"),
        ({"module": "V.onnx"}, "to_module"),
        ({"module": nn.Linear(2, 2)}, "2 outputs"),
        ({"problem": controlled("discrete", policy([-1, -1])).replace(region=None)}, "region"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, cause):
    with pytest.raises(InputError, match=cause):
        LyapunovLoss(**{"problem": switched("discrete"), "module": perceptron(2, 3, 1)} | settings)


def test_a_parameter_without_a_gradient_is_refused_until_it_is_frozen():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(2))

        def forward(self, x):
            return (x / self.scale).abs().sum(-1)

    V = Scaled()
    with pytest.raises(InputError, match="'scale' as a divisor"):
        LyapunovLoss(switched("discrete"), V)
    assert not LyapunovLoss(switched("discrete"), V.requires_grad_(False))().requires_grad


def test_diverged_weights_are_named():
    V = perceptron(2, 3, 1)
    loss = LyapunovLoss(switched("discrete"), V)
    V[2].weight.data[0, 0] = torch.inf
    with pytest.raises(InputError, match=r"'2\.weight' is not finite"):
        loss()


@cuda
def test_cuda_modules_get_the_same_gradient_and_reach_a_proof():
    here = perceptron(2, 8, 8, 1, bias=True, dtype=torch.float32), policy([-1, -1.5], torch.float32)
    there = copy.deepcopy(nn.ModuleList(here)).cuda()
    results = []
    for V, tuned in (here, there):
        loss = LyapunovLoss(controlled("discrete", tuned), V, controller=tuned)
        value, parameters = loss(), [*V.parameters(), *tuned.parameters()]
        results.append((value, torch.autograd.grad(value, parameters)))
    assert value.is_cuda
    torch.testing.assert_close(*results, check_device=False)
    assert train(torch.optim.Adam(there.parameters(), 0.01), loss)
