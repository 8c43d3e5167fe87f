import subprocess
import sys

import numpy as np
import pytest

from lyapcert.adapters.lirpa import METHODS, graph_bounds
from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.intervals import interval_bounds
from lyapcert.encoders.transforms.tangent import call_with_tangent
from tests.support.programs import needs_lirpa
from tests.support.tangles import perceptron, probes, random_box, tangle

pytestmark = needs_lirpa


def with_tangent(graph, rng):
    builder = Builder(graph.inputs)
    direction = builder.affine(builder.input, rng.normal(size=(graph.inputs, graph.inputs)))
    return builder.finish(*call_with_tangent(builder, graph, builder.input, direction))


@pytest.mark.parametrize(
    ("method", "seed"), [("ibp", 0), ("alpha-crown", 1), *(("crown", seed) for seed in range(6))]
)
def test_bounds_hold_every_sample_for_any_slopes_and_for_tangents(method, seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** (9 * (seed % 3 - 1))
    graph = with_tangent(tangle(rng, stages=3, scale=scale), rng)
    boxes = [random_box(rng, 3, radius * scale) for radius in (0.1, 1.0)]
    for box, found in zip(boxes, graph_bounds(graph, boxes, method), strict=True):
        z = graph.trace(probes(rng, box, 2000))[0].T
        intervals = interval_bounds(graph, box).before
        assert found.contains(z).all()
        assert intervals.contains(np.array([found.lower, found.upper])).all()


def test_each_method_is_tighter_than_the_one_before_on_values_and_on_tangents():
    rng = np.random.default_rng(0)
    graph, box = with_tangent(perceptron(rng, 3, 8, 8, 8, 1), rng), random_box(rng, 3, 0.5)
    last = [graph.spans[3], graph.spans[7]]
    found = [graph_bounds(graph, [box], method)[0] for method in METHODS]
    widths = np.array([[(b.upper - b.lower)[span].sum() for span in last] for b in found])
    assert (widths[1:] < 0.99 * widths[:-1]).all()


def test_a_graph_without_units_gets_its_intervals():
    box = random_box(np.random.default_rng(0), 2)
    (found,) = graph_bounds(affine_graph(np.ones((1, 2))), [box], "crown")
    assert found.upper[-1] == pytest.approx(box.upper.sum())


SNAPSHOTS = """
import logging, sys, warnings
import numpy as np, torch, torch._dynamo, torch.onnx.symbolic_helper as helper
from lyapcert.adapters.lirpa import _exporter, graph_bounds
from tests.support.tangles import perceptron, random_box

def snapshot():
    return (
        dir(helper), dir(torch._C.Node), "numpy.lib.arraysetops" in sys.modules,
        dir(torch.jit), torch.clamp,
        torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(),
        torch._C._jit_set_profiling_mode(True), torch._C._jit_set_profiling_executor(True),
        _exporter().export_onnx_opset_version, sys.getrecursionlimit(),
        list(warnings.filters), list(logging.root.handlers), logging.root.level,
    )

snapshot()
before, rng = snapshot(), np.random.default_rng(0)
graph_bounds(perceptron(rng, 2, 4, 4, 1), [random_box(rng, 2)], "alpha-crown")
changed = [index for index, now in enumerate(snapshot()) if now != before[index]]
assert not changed, changed
"""


def test_the_first_use_prints_nothing_and_leaves_the_process_as_it_was(pytestconfig):
    run = subprocess.run(
        [sys.executable, "-c", SNAPSHOTS], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
