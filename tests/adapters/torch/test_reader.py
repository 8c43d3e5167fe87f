import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import lyapcert
from lyapcert.adapters.torch.reader import Mirror, read_module
from lyapcert.core.errors import InputError


class Custom(nn.Module):
    """Three inputs, two layers and some loose tensors, combined by any function."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)
        self.R = nn.Parameter(torch.randn(3, 3))
        self.register_buffer("centre", torch.randn(3))

    def forward(self, x):
        return self.function(self, x)


def accumulate(m, x):
    total = torch.zeros(1, dtype=x.dtype)
    total = total + F.relu(m.a(x), inplace=True).sum(-1)
    total += m.b(x).abs().amax(-1)
    x -= m.centre
    return total + x.norm(p=1, dim=-1)


def normalised():
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.PReLU(4), nn.Dropout(), nn.Linear(4, 1)
    module = nn.Sequential(*layers)
    module(torch.randn(8, 3))
    return module


MODULES = {
    "leaky": lambda: nn.Sequential(nn.Linear(3, 5), nn.LeakyReLU(0.1, True), nn.Linear(5, 1)),
    "skip": lambda: Custom(lambda m, x: m.b(F.leaky_relu(m.a(x), 0.3)) + 0.1 * x),
    "tied": lambda: Custom(lambda m, x: F.linear(m.a(x).relu(), m.a.weight.T)),
    "gram": lambda: Custom(lambda m, x: ((x - m.centre) @ (m.R.T @ m.R)).abs().sum(-1)),
    "convex": lambda: Custom(lambda m, x: F.linear(m.a(x).relu(), F.softplus(m.R))),
    "offset": lambda: Custom(lambda m, x: m.a(x).relu() - m.a(m.centre).relu()),
    "extremes": lambda: Custom(lambda m, x: torch.max(m.a(x), m.b(x)).min(1).values),
    "clamped": lambda: Custom(lambda m, x: F.hardtanh(m.a(x), -0.1, 0.3) + x.clamp(min=0.2)),
    "where": lambda: Custom(lambda m, x: torch.where(x > 0, x, -2 * x) / m.centre),
    "sliced": lambda: Custom(lambda m, x: torch.cat([m.a(x)[:, [2, 0]], x[:, 1:].abs()], 1)),
    "in_place": lambda: Custom(accumulate),
    "weight_norm": lambda: nn.Sequential(weight_norm(nn.Linear(3, 4)), nn.ReLU()),
    "spectral_norm": lambda: nn.Sequential(spectral_norm(nn.Linear(3, 4)), nn.ReLU()),
    "batch_norm": normalised,
}


def assert_same_function(network, module, tolerance):
    module = copy.deepcopy(module).eval()
    x = torch.randn(20, 3, dtype=next(module.parameters()).dtype)
    expected = module(x.clone()).detach().reshape(20, -1)
    np.testing.assert_allclose(network.graph(x.numpy()), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-14)])
@pytest.mark.parametrize("kind", MODULES)
def test_the_network_follows_every_change_of_the_module(kind, dtype, tolerance):
    module = MODULES[kind]().to(dtype)
    mirror = Mirror(module, 3)
    assert_same_function(mirror.read().network, module, tolerance)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(1 + torch.rand_like(tensor))
    assert_same_function(mirror.read().network, module, 10 * tolerance)


def test_new_weights_reuse_the_lowering_and_a_new_slope_does_not():
    module = MODULES["leaky"]()
    mirror = Mirror(module)
    first = mirror.read()
    module[0].weight.data += 1
    assert mirror.read().template is first.template
    module[1].negative_slope = 0.5
    assert_same_function(mirror.read().network, module, 1e-5)


def test_tied_weights_are_one_tensor_and_equal_weights_are_two():
    tied = read_module(MODULES["tied"](), 3)
    assert {tensor.name for tensor in tied.tensors} == {"a.weight", "a.bias"}
    twins = Custom(lambda m, x: m.b(m.a(x).relu()))
    twins.b.load_state_dict(twins.a.state_dict())
    assert len(read_module(twins, 3).parameters) == 24


def test_reading_leaves_the_module_and_the_random_state_alone(capfd):
    module = normalised()
    module[2].eval()
    state, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        read_module(module)
    assert [part.training for part in module] == [True, True, False, True, True]
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert capfd.readouterr() == ("", "")


def test_a_convolution_is_read_at_the_shape_given():
    module = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    x = torch.randn(4, 1, 5, 5)
    ours = read_module(module, (1, 5, 5)).graph(x.flatten(1).numpy())
    np.testing.assert_allclose(ours, module(x).detach(), atol=1e-5)
    with pytest.raises(InputError, match="shape of its input is unknown"):
        read_module(module)


def test_dynamics_may_take_the_state_and_the_control_apart():
    class Plant(nn.Module):
        def forward(self, x, u):
            return 0.5 * x + u.relu()

    controller = {"onnx": nn.Linear(2, 1)}
    problem = lyapcert.Problem(time="discrete", dynamics=Plant(), controller=controller)
    assert problem.dynamics.graph([2.0, 4.0, 1.0]).tolist() == [2.0, 3.0]


def test_a_frozen_layer_is_not_offered_for_tuning():
    module = MODULES["leaky"]()
    module[0].requires_grad_(False)
    assert {t.name for t in read_module(module).tensors if t.trainable} == {"2.weight", "2.bias"}


def test_float16_is_read_and_bfloat16_is_refused():
    module = MODULES["leaky"]().half()
    assert_same_function(read_module(module), module, 1e-2)
    with pytest.raises(InputError, match="bfloat16"):
        read_module(module.bfloat16())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_is_read_and_torchscript_is_refused():
    module = MODULES["leaky"]()
    assert_same_function(read_module(torch.compile(module, backend="eager")), module, 1e-5)
    with pytest.raises(InputError, match="TorchScript"):
        read_module(torch.jit.trace(module, torch.ones(1, 3)), 3)


def through_a_view(m, x):
    y = m.a(x)
    y.view(-1).clamp_(max=1e6)
    return y


def into_a_constant(m, x):
    y = torch.zeros(1, 3)
    y[0].copy_((x[0] - 1e6).relu())
    return y + x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: m.a(x) if x.sum() < 1e6 else m.b(x), "__bool__"),
        (lambda m, x: m.a(x) * x.max().item(), "item"),
        (lambda m, x: m.a(x).tanh(), "Custom.*Tanh"),
        (lambda m, x: x * x, "Mul"),
        (lambda m, x: x + torch.randn(3), "randomness"),
        (lambda m, x: torch.special.erfinv(x), "cannot export"),
        (lambda m, x: (x, x), "one tensor"),
        (lambda m, x: m.a(x[:, :2]), r"fails on .* \(1, 3\)"),
        (lambda m, x: m.centre, "from its input"),
        (lambda m, x: x @ (m.R * torch.nan), "NaN"),
        (through_a_view, "in place"),
        (into_a_constant, "in place"),
    ],
)
def test_what_one_pass_cannot_show_is_refused(function, cause):
    with pytest.raises(InputError, match=cause):
        read_module(Custom(function), 3)
