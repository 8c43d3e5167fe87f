"""Write policy.onnx, the controller of reach.yaml, into the current folder.

It has two random ReLU layers, and a last layer fitted to a saturated linear feedback.
"""

import numpy as np

from lyapcert.adapters.onnx import model_from_graph, write_model
from lyapcert.core.builder import Builder

GAIN = np.array([-0.43, -1.03])


def main():
    rng = np.random.default_rng(0)
    builder = Builder(2)
    signals = builder.input
    for width in (16, 12):
        weight = rng.normal(size=(width, len(signals))) / np.sqrt(len(signals))
        signals = builder.affine(signals, weight.round(2), rng.normal(size=width).round(2), left=0)
    x = rng.normal(size=(2000, 2)) * [2, 1]
    features = np.column_stack([builder.finish(signals)(x), np.ones(len(x))])
    fit = np.linalg.lstsq(features, (x @ GAIN).clip(-1.5, 1.5), rcond=1e-3)[0].round(3)
    policy = builder.finish(builder.affine(signals, fit[None, :-1], fit[-1]))
    write_model(model_from_graph(policy), "policy.onnx")


if __name__ == "__main__":
    main()
