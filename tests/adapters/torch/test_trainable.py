import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.helper import make_node

from lyapcert.adapters.onnx import read_network, runner
from lyapcert.adapters.torch.evaluation import OnnxModule
from lyapcert.adapters.torch.reader import read_module
from lyapcert.core.errors import InputError
from tests.support.models import make_model, random_mlp


def stepped(module, x):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    module(x).square().mean().backward()
    optimizer.step()
    return module


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tuned_weights_go_back_into_the_same_graph(dtype, tmp_path):
    model = random_mlp([3, 6, 4, 2], seed=0, bias=True, dtype=dtype)
    x = torch.tensor(np.random.default_rng(0).normal(size=(5, 3)).astype(dtype))
    module = stepped(OnnxModule(read_network(model)), x)
    module.save(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert tuned.graph.node == model.graph.node
    for old, new in zip(model.graph.initializer, tuned.graph.initializer, strict=True):
        assert (new.name, new.dims, new.data_type) == (old.name, old.dims, old.data_type)
        assert not np.array_equal(numpy_helper.to_array(new), numpy_helper.to_array(old))
    run = runner(read_network(tuned))
    np.testing.assert_allclose(module(x).detach(), [run(row) for row in x.numpy()], atol=1e-5)


def test_a_tied_weight_is_one_parameter_and_an_offset_is_frozen():
    nodes = [
        make_node("Sub", ["x", "x.star"], ["d"]),
        make_node("MatMul", ["d", "keys"], ["z"]),
        make_node("Relu", ["z"], ["h"]),
        make_node("Gemm", ["h", "keys"], ["y"], transB=1),
    ]
    tensors = {"keys": np.float32([[1, 2, 3], [4, 5, 6]]), "x.star": np.float32([1, 2])}
    module = OnnxModule(read_network(make_model(nodes, {"x": [1, 2]}, {"y": [1, 2]}, tensors)))
    assert {tuple(p.shape): p.requires_grad for p in module.parameters()} == {
        (2, 3): True,
        (2,): False,
    }


def test_it_reads_back_alone_and_inside_another_module():
    x = torch.tensor(np.random.default_rng(0).normal(size=(5, 3))).float()
    inner = stepped(OnnxModule(read_network(random_mlp([3, 4, 2], seed=1, dtype=np.float32))), x)
    for module in (inner, torch.nn.Sequential(inner, torch.nn.ReLU())):
        ours = read_module(module, 3).graph(x.numpy())
        np.testing.assert_allclose(ours, module(x).detach(), atol=1e-5)


def test_diverged_weights_are_not_saved(tmp_path):
    module = OnnxModule(read_network(random_mlp([2, 3, 1], seed=0)))
    next(module.parameters()).data.fill_(torch.nan)
    with pytest.raises(InputError, match="not finite"):
        module.save(tmp_path / "V.onnx")
    assert not list(tmp_path.iterdir())
