"""The loss on smooth and disturbed loops, and on sublevel sets."""

import pytest
import torch
from torch import nn

import lyapcert
from lyapcert import InputError, LyapunovLoss
from tests.support.training import derivatives, perceptron, train

PUSH = {"lower": [0, -0.002], "upper": [0, 0.002]}


def pendulum(time, controller=None, **keys):
    torque = "sin(a) - 0.2*b + u"
    dynamics = {"a": "b", "b": torque}
    if time == "discrete":
        dynamics = {"a": "a + 0.05*b", "b": f"b + 0.05*({torque})"}
    law = {"gain": [[2.5, 1.5]]} if controller is None else {"onnx": controller}
    limits = {"lower": -0.7, "upper": 0.7}
    return lyapcert.Problem(
        time=time, inputs=["u"], dynamics=dynamics, controller=law | limits, region=(-2, 2), **keys
    )


def tanh_network(*widths, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:])).double()


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        self.phi, self.root = tanh_network(2, 8, 2), nn.Linear(2, 2, bias=False).double()

    def forward(self, x):
        features = torch.cat([self.root(x), self.phi(x) - self.phi(0 * x)], 1)
        return features.square().sum(1, keepdim=True)


NETWORKS = {
    "squares": Squares,
    "tanh": lambda: tanh_network(2, 8, 1),
    "kinked": lambda: perceptron(2, 6, 1),
}


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_the_gradient_matches_central_differences(time, kind):
    V, policy = NETWORKS[kind](), tanh_network(2, 3, 1, seed=1)
    policy[2].bias.data -= policy(torch.zeros(2).double()).detach()
    keys = {"disturbance": PUSH} if kind == "squares" else {}
    problem = pendulum(time, policy, **keys).replace(region=(-0.5, 0.5))
    loss = LyapunovLoss(
        problem,
        V,
        controller=policy,
        level=0.2,
        floor=1e-3 if keys else None,
        enlarge=1,
        samples=60,
    )
    loss()
    state = loss.state_dict()

    def on_the_same_pools():
        loss.load_state_dict(state)
        return loss()

    for module in (V, policy):
        ours, theirs = derivatives(on_the_same_pools, list(module.parameters()))
        assert abs(theirs) > 1e-4 and ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("time", ["discrete", "continuous"])
@pytest.mark.parametrize(("kind", "level"), [("squares", None), ("squares", 0.5), ("kinked", 0.1)])
def test_the_worst_violation_has_the_value_and_the_gradient_of_the_optimum(time, kind, level):
    V = NETWORKS[kind]()
    loss = LyapunovLoss(pendulum(time), V, level=level)
    x = torch.cartesian_prod(*[torch.linspace(-2, 2, 200, dtype=torch.float64)] * 2)
    a, b = x.requires_grad_().T
    velocity = torch.stack([b, a.sin() - 0.2 * b + (-2.5 * a - 1.5 * b).clamp(-0.7, 0.7)], 1)
    change = V(x + 0.05 * velocity)[:, 0] - V(x)[:, 0]
    if time == "continuous":
        change = (torch.autograd.grad(V(x).sum(), x)[0] * velocity).sum(1)
    sampled = change[V(x)[:, 0] <= (level or torch.inf)].max().item()
    assert sampled - 1e-9 <= loss.worst_violation().item() <= 1.06 * sampled
    ours, theirs = derivatives(loss.worst_violation, list(V.parameters()))
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(
    ("time", "kind", "keys"),
    [("discrete", "tanh", {"eps2": 1e-3}), ("continuous", "squares", {"disturbance": PUSH})],
)
def test_training_reaches_a_proof_of_the_level(time, kind, keys):
    problem, V = pendulum(time, **keys), NETWORKS[kind]()
    loss = LyapunovLoss(problem, V, level=1)
    assert not loss.proved and train(torch.optim.Adam(V.parameters(), 0.04), loss)
    result = lyapcert.verify(problem, V, level=1)
    assert result.verdict == "proved" and (result.floor is not None) == ("disturbance" in keys)


@pytest.mark.parametrize("engine", ["search", "milp"])
def test_a_piecewise_linear_problem_takes_a_level_and_a_disturbance(engine):
    modes, V = [{"A": [[0.5, 0.6], [0, 0.4]]}], perceptron(2, 8, 1)
    problem = lyapcert.Problem(time="discrete", modes=modes, region=(-1, 1), disturbance=PUSH)
    loss = LyapunovLoss(problem, V, level=0.2, engine=engine)
    assert not loss.proved and train(torch.optim.Adam(V.parameters(), 0.03), loss)
    assert 0 < lyapcert.verify(problem, V, level=0.2).floor < 0.2


def test_the_term_that_enlarges_the_set_does():
    x, shares = torch.rand(4000, 2, generator=torch.Generator().manual_seed(0)).double(), []
    for enlarge in (0, 3):
        V = Squares()
        optimizer = torch.optim.Adam(V.parameters(), 0.04)
        with lyapcert.attach(
            optimizer, LyapunovLoss(pendulum("discrete"), V, level=1, enlarge=enlarge)
        ):
            for _ in range(25):
                optimizer.step(optimizer.zero_grad)
        shares.append((V(4 * x - 2) <= 1).sum())
    assert shares[1] > 1.5 * shares[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"engine": "milp"}, "A MILP needs"),
        ({"solver": "gurobi"}, "MILP engine"),
        ({"engine": "milp", "bounds": "tight"}, "bounds must be"),
        ({"enlarge": 1}, "level"),
        ({"level": 1, "floor": 0.1}, "disturbed"),
        ({"level": 1, "floor": 2}, "under the level"),
    ],
)
def test_bad_settings_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        LyapunovLoss(pendulum("discrete"), Squares(), **keywords)
