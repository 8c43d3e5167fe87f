import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import lyapcert
from lyapcert.adapters.networks import cross_check
from lyapcert.adapters.torch.reader import Mirror, read_module
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box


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


SMOOTH = [
    *(torch.sin, torch.cos, torch.tan, torch.atan, torch.tanh, torch.sigmoid, torch.exp, torch.erf),
    *(nn.Softplus(), nn.Softplus(0.3), nn.ELU(), nn.ELU(0.3, True), nn.CELU(0.7), nn.SELU()),
    *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softsign(), nn.Hardswish()),
    lambda z: F.layer_norm(z, z.shape[1:], torch.full_like(z[0], 0.3)),
    lambda z: torch.log(0.1 + z.square()) / (0.3 + z * z).sqrt() ** 3,
    lambda z: z @ z.T * z.norm(dim=1) + (1 + z.abs()) ** 0.3,
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_smooth_functions_are_read_to_the_modules_own_precision(dtype, tolerance):
    torch.manual_seed(0)
    module = Custom(lambda m, x: torch.cat([f(m.a(x)) for f in SMOOTH], 1)).to(dtype)
    graph = read_module(module, 3).graph
    for x in torch.randn(4, 1, 3, dtype=dtype):
        np.testing.assert_allclose(graph(x.numpy()), module(x).detach(), tolerance, tolerance)


def test_float16_is_read_and_bfloat16_is_refused():
    module = MODULES["leaky"]().half()
    assert_same_function(read_module(module), module, 1e-2)
    with pytest.raises(InputError, match="bfloat16"):
        read_module(module.bfloat16())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_module_is_read_with_the_hooks_of_its_wrapper():
    module = MODULES["leaky"]()
    compiled = torch.compile(module, backend="eager")
    compiled.register_forward_hook(lambda module, inputs, output: -output)
    x = torch.randn(5, 3)
    np.testing.assert_allclose(read_module(compiled).graph(x.numpy()), -module(x).detach(), 1e-4)


@pytest.mark.parametrize("copied", [lambda x: x.data, copy.deepcopy])
def test_a_copy_of_the_input_still_depends_on_it(copied):
    module = Custom(lambda m, x: x.abs().sum(-1, True) - 3 * copied((x[:, :1] - 1e5).relu()))
    assert read_module(module, 3).graph([2e5, 0, 0]).tolist() == [-1e5]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-1, 1)


def test_constant_indices_sparse_constants_and_custom_gradients_pass_the_audit():
    def forward(m, x):
        y = torch.as_tensor(x)[:, torch.tensor([2, 0, 1])] @ torch.eye(3).to_sparse().to_dense()
        return StraightThrough.apply(y)[:, torch.tensor(1) :] + torch.ones(2).to(x)

    assert read_module(Custom(forward), 3).graph([5, 0.5, 0]).tolist() == [2, 1.5]


class Scheduled(nn.Linear):
    gain, merges = 0.5, False

    def train(self, mode=True):
        self.gain = 0.5 if mode else 2.0
        if self.merges and mode != self.training:
            self.bias.data += -1 if mode else 1
        return super().train(mode)

    def forward(self, x):
        return self.gain * x + 0 * self.bias


def test_evaluation_mode_is_what_the_modules_own_train_makes_it():
    module = nn.Sequential(Scheduled(3, 3))
    assert read_module(module).graph([1, 2, 3]).tolist() == [2, 4, 6]
    assert module[0].gain == 0.5 and module[0].training
    module[0].merges = True
    with pytest.raises(InputError, match="changes its parameters"):
        read_module(module)
    assert read_module(module.eval()).graph([1, 2, 3]).tolist() == [2, 4, 6]


def test_the_module_itself_is_run_across_the_region_while_it_is_unchanged():
    module = Custom(lambda m, x: m.a(x if torch.is_grad_enabled() else x.clamp(max=1e5)))
    network, region = read_module(module), Box(np.zeros(3), np.full(3, 1e6))
    with pytest.raises(InputError, match="where the module gives"):
        cross_check(network, region)
    module.a.bias.data += 1
    assert cross_check(network, region) and cross_check(pickle.loads(pickle.dumps(network)), region)


def test_one_of_several_outputs_is_chosen_by_position():
    module = Custom(lambda m, x: (x.erfinv(), -x))
    assert read_module(module, 3, output=1).graph([1, 2, 3]).tolist() == [-1, -2, -3]


def test_the_mean_action_of_a_gaussian_policy_is_read(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def forward(m, x):
        distribution = torch.distributions.Normal(x.tanh(), m.R[0].exp())
        return distribution.mean, distribution.log_prob(distribution.mean)

    graph = read_module(Custom(forward), 3, output=0).graph
    assert graph([1, 2, 3]).tolist() == np.tanh([1, 2, 3]).tolist()
    with pytest.raises(ValueError, match="scale"):  # Validation is on again.
        torch.distributions.Normal(0.0, -1.0)


def spike(x):
    """Zero but near 50, where no probe lands, and zero at NaN."""
    height = 5 - 1e3 * (x - 50).abs()
    return torch.where(height > 0, height, 0.0)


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
        (lambda m, x: m.a(x).floor(), "Custom.*Floor"),
        (lambda m, x: F.softplus(x, threshold=10), "may jump"),
        (lambda m, x: x + torch.randn(3), "randomness"),
        (lambda m, x: torch.special.erfinv(x), "cannot export"),
        (lambda m, x: (x, x), "one tensor"),
        (lambda m, x: m.a(x[:, :2]), r"fails on .* \(1, 3\)"),
        (lambda m, x: m.centre, "from its input"),
        (lambda m, x: x @ (m.R * torch.nan), "NaN"),
        (lambda m, x: x + torch.autograd.Variable(spike(x)), "copies"),
        (lambda m, x: x + nn.Parameter(spike(x), False), "copies"),
        (lambda m, x: x + torch.tensor([spike(x)[0, 0]]), "copies"),
        (lambda m, x: x + torch.ones(3)[: spike(x).sum().long()].sum(), "out of torch"),
        (lambda m, x: x + len(x[spike(x) > 0]), "size depends|out of torch"),
        (lambda m, x: x + spike(x).nonzero().T.shape[1], "size depends|out of torch"),
        (lambda m, x: x + torch.full((1,), spike(x)[0, 0]), "out of torch"),
        (lambda m, x: x + torch.Tensor([spike(x)[0, 0]]), "out of torch|copies"),
        (lambda m, x: x.add(1, alpha=spike(x)[0, 0]), "out of torch"),
        (lambda m, x: F.leaky_relu(x, spike(x)[0, 0]), "out of torch"),
        (lambda m, x: x + x.new_full((1,), spike(x)[0, 0]), "out of torch"),
        (lambda m, x: x + torch.arange(spike(x)[0, 0]).shape[0], "size depends|out of torch"),
        (lambda m, x: x + torch.as_tensor([spike(x)[0, 0]]), "copies"),
        (lambda m, x: x + x.new_tensor([(spike(x) > 0).sum()]), "copies"),
        (through_a_view, "in place"),
        (into_a_constant, "in place"),
    ],
)
def test_what_one_pass_cannot_show_is_refused(function, cause):
    with pytest.raises(InputError, match=cause):
        read_module(Custom(function), 3)
