import copy
import runpy
from functools import partial
from pathlib import Path

import onnx
import pytest
import torch
from torch import optim

import lyapcert
from benchmarks.paper_systems import SYSTEMS
from lyapcert import InputError, LyapunovLoss, attach
from tests.support.models import norm_model, random_mlp
from tests.support.training import UPRIGHT, controlled, perceptron, policy, switched

EXAMPLES = Path(__file__).parents[3] / "examples"
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.05, momentum=0.9),
    "Adam": partial(optim.Adam, lr=0.01),
    "AdamW": partial(optim.AdamW, lr=0.01),
    "LBFGS": partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def task(V):
    weight = next(V.parameters())
    x = torch.tensor([[1.0, 0.5], [-1.0, 2.0]]).to(weight)
    return (V(x) - 1).square().mean()


def run(V, name, attached):
    optimizer, loss = OPTIMIZERS[name](V.parameters()), LyapunovLoss(switched("continuous"), V)
    hook = attach(optimizer, loss) if attached else None
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def closure():
        optimizer.zero_grad()
        value = task(V) if attached else task(V) + loss()
        value.backward()
        return value

    for turn in range(3):
        if name != "LBFGS" and turn == 0:
            closure()
            optimizer.step()
        else:
            optimizer.step(closure) if turn % 2 else optimizer.step(closure=closure)
        scheduler.step()
    return hook


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_attaching_equals_adding_the_loss(name):
    added, attached, start = (perceptron(2, 4, 3, 1) for _ in range(3))
    for V in (added, attached):
        V[2].requires_grad_(False)
    run(added, name, False)
    assert run(attached, name, True).value > 0
    torch.testing.assert_close(attached.state_dict(), added.state_dict())
    assert torch.equal(attached[2].weight, start[2].weight)
    assert not torch.equal(attached[0].weight, start[0].weight)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_reaches_a_proof_through_the_hook_alone(name):
    V = lyapcert.to_module(norm_model([[1, 0], [0.2, 0.1], [0, 1.5], [0.2, -0.1]], dtype="float32"))
    optimizer, loss = OPTIMIZERS[name](V.parameters()), LyapunovLoss(switched("discrete"), V)
    assert not loss.proved
    attach(optimizer, loss)
    for _ in range(200):
        optimizer.step(optimizer.zero_grad)
        if loss.proved:
            break
    assert lyapcert.verify(switched("discrete"), V).verdict == "proved"


def test_a_removed_hook_adds_nothing():
    weight = torch.ones(1, requires_grad=True)
    optimizer = optim.SGD([weight], lr=0.25)
    with attach(optimizer, lambda: weight.square().sum()), torch.no_grad():
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    assert weight.item() == 0.5


def test_only_the_optimizers_own_parameters_get_a_gradient():
    V = perceptron(2, 4, 1)
    optimizer = optim.SGD(V[0].parameters(), lr=0.1)
    attach(optimizer, LyapunovLoss(switched("discrete"), V))
    optimizer.step()
    assert V[0].weight.grad.any()
    assert V[2].weight.grad is None


def test_the_equilibrium_is_kept_after_every_step_of_another_task():
    V, tuned = perceptron(2, 4, 1, bias=True), policy([-1.0, -1.5])
    optimizer = optim.SGD([*V.parameters(), *tuned.parameters()], lr=0.01)
    attach(optimizer, LyapunovLoss(controlled("discrete", tuned), V, controller=tuned))
    (task(V) + task(tuned)).backward()
    optimizer.step()
    x = torch.tensor(UPRIGHT, dtype=torch.float64)
    assert tuned(x).item() == pytest.approx(0.25, abs=1e-14)
    assert V[0](x).abs().max() < 1e-14


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_leaves_the_added_gradient_as_it_is(device, fused):
    model = random_mlp([2, 4, 1], bias=False, dtype="float32")
    plain = lyapcert.to_module(model).to(device)
    scaled = copy.deepcopy(plain)
    for V in (plain, scaled):
        optimizer = optim.SGD(V.parameters(), lr=0.1, fused=fused)
        attach(optimizer, LyapunovLoss(switched("discrete"), V))
        scaler = torch.amp.GradScaler(device, enabled=V is scaled)
        scaler.scale(task(V)).backward()
        scaler.step(optimizer)
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())


def test_swapped_arguments_are_refused():
    V = perceptron(2, 3, 1)
    with pytest.raises(InputError, match="optimizer and then a loss"):
        attach(LyapunovLoss(switched("discrete"), V), optim.SGD(V.parameters()))


def test_the_example_fine_tunes_a_failing_file_to_a_proof(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(EXAMPLES / "finetune_in_a_loop.py")
    assert lyapcert.verify(EXAMPLES / "system.yaml", "V_tuned.onnx").verdict == "proved"
    assert onnx.load("V_tuned.onnx").graph.node == onnx.load(EXAMPLES / "V_flawed.onnx").graph.node
    assert 0 < names["change"] < 0.2


def stalling():
    V = perceptron(2, 8, 8, 1, seed=2)
    optimizer = optim.LBFGS(V.parameters(), line_search_fn="strong_wolfe")
    return optimizer, LyapunovLoss(SYSTEMS[27], V)


def test_the_hook_takes_a_line_search_past_a_tie_for_the_worst_violation():
    optimizer, loss = stalling()
    with attach(optimizer, loss):
        for _ in range(25):
            if not loss.proved:
                optimizer.step(optimizer.zero_grad)
    assert loss.verify().verdict == "proved"


def test_a_line_search_that_stalls_without_the_hook_is_told_why(caplog):
    optimizer, loss = stalling()

    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    for _ in range(60):
        if not caplog.text:
            optimizer.step(closure)
    assert "strong_wolfe" in caplog.text and not loss.proved
