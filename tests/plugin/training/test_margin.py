import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import lyapcert


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Conv1d(1, 2, 2), nn.Linear(6, 6)
        self.last = nn.Linear(6, 3)

    def forward(self, x):
        hidden = nn.functional.leaky_relu(self.first(x), 0.25).flatten(1)
        return self.last(hidden + torch.tanh(self.inner(hidden)))


@pytest.fixture(scope="module")
def task():
    torch.manual_seed(0)
    module, x = Residual().double(), 3 * torch.randn(40, 1, 4).double()
    labels = module(x).argmax(1)
    return module, x, labels, lyapcert.MarginLoss(module, x, labels, radius=50.0)


def test_the_gradient_agrees_with_central_differences(task):
    module, x, labels, loss = task
    for parameter in module.parameters():
        direction = torch.randn_like(parameter)
        (gradient,) = torch.autograd.grad(loss(x, labels), parameter)
        values = []
        for step in (1e-6, -2e-6, 1e-6):
            parameter.data += step * direction
            values.append(loss(x, labels).item())
        slope = (values[0] - values[1]) / 2e-6
        assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-4, abs=1e-9)


def test_proved_radii_are_no_smaller_and_no_attack_within_them_succeeds(task):
    module, x, labels, loss = task
    proved = torch.tensor(lyapcert.certified_radii(module, x, labels))
    assert (proved >= 0.9999 * loss.radii(x, labels)).all() and (proved > 0).all()
    for other in range(3):
        probe = x.clone().requires_grad_()
        logits = module(probe)
        lead = logits[:, other] - logits.gather(1, labels[:, None])[:, 0]
        push = nn.functional.normalize(torch.autograd.grad(lead.sum(), probe)[0], dim=2)
        assert torch.equal(module(x + proved[:, None, None] * push).argmax(1), labels)


def test_bad_arguments_are_named(task):
    module, x, labels, loss = task
    with pytest.raises(lyapcert.InputError, match="radius must be"):
        lyapcert.MarginLoss(module, x, labels, radius=0)
    with pytest.raises(lyapcert.InputError, match="labels must be 40"):
        lyapcert.MarginLoss(module, x, labels[1:], radius=1)
    with pytest.raises(lyapcert.InputError, match="or neither"):
        loss(x)


def test_margin_training_raises_the_certified_accuracy():
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "margin_training.py")
    certified = example["main"]()
    assert certified["with the margin loss"] > certified["cross-entropy"] + 0.4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_module_gets_the_same_gradient_and_radii(task):
    module, x, labels, loss = task
    there = copy.deepcopy(module).cuda(), x.cuda(), labels.cuda()
    expected = torch.autograd.grad(loss(x, labels), [*module.parameters()])
    found = torch.autograd.grad(
        lyapcert.MarginLoss(*there, radius=50.0)(), [*there[0].parameters()]
    )
    torch.testing.assert_close(found, expected, check_device=False)
    radii = lyapcert.certified_radii(module, x, labels)
    assert lyapcert.certified_radii(*there) == pytest.approx(radii)
