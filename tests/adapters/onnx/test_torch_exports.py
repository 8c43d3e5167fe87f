"""What both of PyTorch's exporters really write."""

import numpy as np
import pytest

from lyapcert.adapters.onnx import read_network

torch = pytest.importorskip("torch")
nn = torch.nn


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.PReLU(6), nn.Dropout())
        self.image = nn.Sequential(
            nn.Conv2d(1, 2, 2, padding=1), nn.ReLU6(), nn.MaxPool2d(2, 1), nn.AvgPool2d(2)
        )
        self.root = nn.Parameter(torch.randn(4, 4))
        self.register_buffer("centre", torch.randn(1, 4))
        self.dense[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        u, v = (self.dense(x) - self.dense(self.centre)).chunk(2, 1)
        assigned = torch.zeros_like(x)
        assigned[:, 1] = x[:, 0] / 3
        parts = [
            assigned,
            torch.where(u > 0, u, 0.1 * u),
            torch.maximum(u, v).clamp(min=-0.1),
            torch.stack([v.amin(1), v.mean(1)], 1),
            (x @ (self.root.T @ self.root)).norm(p=1, dim=1, keepdim=True),
            self.image(x.view(x.shape[0], 1, 2, 2)).flatten(1),
        ]
        return torch.cat(parts, 1)


@pytest.mark.filterwarnings("ignore")  # The exporters warn about their own internals.
@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": False, "dynamic_axes": {"x": {0: "N"}}},
        {"dynamo": False, "opset_version": 11},
        {"dynamo": True},
    ],
    ids=["script, symbolic batch", "script, fixed batch", "dynamo, fixed batch"],
)
def test_an_export_computes_what_the_module_does(tmp_path, options):
    torch.manual_seed(0)
    module, x = Everything().eval(), torch.randn(8, 4)
    torch.onnx.export(
        module, (x,), tmp_path / "V.onnx", input_names=["x"], verbose=False, **options
    )
    graph = read_network(tmp_path / "V.onnx").graph
    np.testing.assert_allclose(graph(x.numpy()), module(x).detach(), atol=1e-5, rtol=1e-5)
