"""ADMM against HiGHS on the same LP, certified accuracy by method, and a CNN of 60,000 ReLUs.

python -m benchmarks.bounds [--radii R ...] [--count N] [--cnn | --branching] [MODEL IMAGES]

MODEL is a ReLU classifier in ONNX, and IMAGES an .npz file with `images` (0 to 255) and `labels`.
Without them, a random network labels random images. Times are CPU seconds on one thread.
"""

import argparse
import resource
import sys
import time
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import timed
from lyapcert.analyses.bounds import bound
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.folding import fold
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.propagation import relax
from lyapcert.engines.pwl import milp
from lyapcert.engines.pwl.branching import decide
from lyapcert.engines.pwl.branching.tightening import first_walk
from lyapcert.inputs import load_network
from tests.support.optima import at_most
from tests.support.relaxed_lp import lp_optimum
from tests.support.tangles import convolutional, perceptron

METHODS = ("interval", "crown", "admm", "alpha-crown")
BRANCHING_SECONDS = 5.0
LP_IMAGES = 5


@dataclass(frozen=True)
class Classifier:
    graph: Graph
    images: Floats
    labels: Ints

    def question(self, index: int, radius: float) -> tuple[Box, Floats]:
        """The box around an image, and each other class's lead over the label."""
        x, label, classes = self.images[index], self.labels[index], np.eye(len(self.graph.outputs))
        box = Box((x - radius).clip(0, 1), (x + radius).clip(0, 1))
        return box, np.delete(classes - classes[label], label, axis=0)

    def leads(self, index: int, radius: float, method: str) -> tuple[Floats, float]:
        """Proved bounds on the leads, and the time that they took, inner bounds included."""
        start = time.process_time()
        result = bound(self.graph, *self.question(index, radius), Budget(), method, side="upper")
        return result.upper, time.process_time() - start


def generated(graph: Graph, count: int) -> Classifier:
    images = np.random.default_rng(0).random((count, graph.inputs))
    return Classifier(graph, images, graph(images).argmax(1))


def table(header: list[str], rows: list[list[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)


def against_highs(classifier: Classifier, radius: float) -> list[object]:
    folded, gaps, seconds = fold(classifier.graph).graph, [], np.zeros(2)
    classifier.leads(0, radius, "admm")
    for index in range(min(LP_IMAGES, len(classifier.labels))):
        box, rows = classifier.question(index, radius)
        upper, ours = classifier.leads(index, radius, "admm")
        known = relax(folded, box, Budget()).known
        start = time.process_time()
        optima = np.array([lp_optimum(folded, box, known, row) for row in rows])
        seconds += ours, time.process_time() - start
        gaps += list((upper - optima) / np.abs(optima))
    ours, theirs = seconds / len(gaps)
    times = f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}"
    return [radius, len(gaps), f"{min(gaps):.4%} to {max(gaps):.4%}", *times]


def certified(classifier: Classifier, radius: float) -> list[object]:
    """Count the images that each method certifies. None is looser than intervals or CROWN."""
    correct = np.flatnonzero(classifier.graph(classifier.images).argmax(1) == classifier.labels)
    counts = dict.fromkeys([*METHODS, "proved", "refuted", "unknown"], 0)
    for index in correct:
        cheaply = False
        for method in METHODS:
            holds = cheaply or bool((classifier.leads(index, radius, method)[0] < 0).all())
            cheaply = holds and (cheaply or method in ("interval", "crown"))
            counts[method] += holds
        box, rows = classifier.question(index, radius)
        queries = [at_most(classifier.graph, box, row, [0], strict=True) for row in rows]
        counts[
            "proved" if cheaply else decide(queries, Budget().within(BRANCHING_SECONDS)).verdict
        ] += 1
    proved = [counts[name] for name in (*METHODS, "proved")]
    return [radius, len(correct), *proved, len(correct) - counts["refuted"]]


def large_cnn() -> None:
    layers = [(32, 3, 1), (64, 4, 2), (44, 3, 1)]
    classifier = generated(convolutional(np.random.default_rng(0), 32, layers, (100, 10)), 1)
    rows: list[list[object]] = []
    for method in ("interval", "crown", "admm"):
        upper, seconds = classifier.leads(0, 1 / 255, method)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        cells = f"{upper.max():.4f}", f"{seconds:.1f}", f"{gigabytes:.2f}"
        rows.append([classifier.graph.kinks, method, *cells])
    table(["ReLUs", "Method", "Largest of 9 bounds", "Seconds", "Peak GB so far"], rows)


def branching() -> None:
    """Prove a threshold just above the maximum, beside HiGHS finding that maximum."""
    rows: list[list[object]] = []
    first_walk()
    for widths in ((14, 20, 20, 1), (30, 60, 1)):
        graph = perceptron(np.random.default_rng(0), *widths)
        box = Box(-np.ones(widths[0]), np.ones(widths[0]))
        optimum, theirs = timed(milp.maximize, [Query(graph, box)], Budget(), bounds="lp")
        query = at_most(graph, box, [1], [optimum.bound + 1e-3])
        decision, ours = timed(decide, [query], Budget())
        cells = f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}"
        rows.append(["-".join(map(str, widths)), decision.verdict, decision.nodes, *cells])
    table(["Widths", "Verdict", "Nodes", "Branching s", "HiGHS s", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="MODEL IMAGES")
    parser.add_argument("--radii", nargs="+", type=float, default=[0.01])
    parser.add_argument("--count", type=int, default=100, help="how many images")
    parser.add_argument("--cnn", action="store_true", help="bound the large CNN instead")
    parser.add_argument("--branching", action="store_true", help="compare branching with HiGHS")
    options = parser.parse_args()
    if len(options.files) not in (0, 2):
        parser.error("give both a model and its images, or neither")
    if options.cnn or options.branching:
        (large_cnn if options.cnn else branching)()
        return
    if options.files:
        with np.load(options.files[1]) as data:
            images, labels = data["images"][: options.count] / 255, data["labels"][: options.count]
        graph = load_network(options.files[0]).graph
        classifier = Classifier(graph, images.reshape(len(images), -1), labels)
    else:
        graph = perceptron(np.random.default_rng(0), 100, 100, 80, 60, 10)
        classifier = generated(graph, options.count)
    header = ["Radius", "Objectives", "ADMM above the LP", "ADMM s", "HiGHS s", "Ratio"]
    table(header, [against_highs(classifier, options.radii[0])])
    header = ["Radius", "Correct", *METHODS, "branching", "Not refuted"]
    table(header, [certified(classifier, radius) for radius in options.radii])


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
