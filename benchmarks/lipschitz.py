"""The Lipschitz methods compared, and our LipSDP solver against a general conic one.

python -m benchmarks.lipschitz [NETWORK ...]
"""

import argparse

import numpy as np

import lyapcert
from benchmarks.timing import timed
from lyapcert.adapters.sdp import solve_lmi
from lyapcert.analyses.lipschitz.slopes import Slopes
from lyapcert.analyses.lipschitz.upper import METHODS, by_neuron, solver_flops
from lyapcert.core.network import Network
from lyapcert.encoders.sdp.lipsdp import lipsdp
from lyapcert.inputs import load_network
from lyapcert.session import session
from tests.support import tangles

SHAPES = ((2, 10, 30, 20, 2), (784, 50, 50, 10), (5, *[32] * 6, 5), (*[1000] * 6, 10))
MOST_FLOPS = 6e11


def perceptron(*widths: int) -> Network:
    """A ReLU network as He's initialisation leaves it."""
    return Network(
        tangles.perceptron(np.random.default_rng(0), *widths), "-".join(map(str, widths))
    )


def row(network: Network) -> str:
    """Each method's bound alone, and then the whole default call with its lower bound."""
    cells = [network.name]
    with session(threads=1) as budget:
        for name, method in reversed(METHODS.items()):
            if name in ("neuron", "layer") and solver_flops(network.graph) > MOST_FLOPS:
                cells.append("too large")
                continue
            bound, seconds = timed(method, Slopes(network.graph), budget)
            cells.append(f"{bound.value:.5g} ({seconds:.2f})")
    result, seconds = timed(lyapcert.lipschitz, network, threads=1)
    cells.append(f"{result.lipschitz.lower:.5g} to {result.lipschitz.upper:.5g} ({seconds:.2f})")
    return f"| {' | '.join(cells)} |"


def solvers() -> None:
    print("\n| Network | Our solver, checked | Conic solver, unchecked | Its time over ours |")
    print("|---" * 4 + "|")
    for network in (perceptron(4, 16, 16, 2), perceptron(4, 32, 32, 32, 2)):
        with session(threads=1) as budget:
            ours, seconds = timed(by_neuron, Slopes(network.graph), budget)
            y, theirs = timed(solve_lmi, lipsdp(network.graph).lmi, budget)
        print(f"| {network.name} | {ours.value:.7g} | {y[0] ** 0.5:.7g} | {theirs / seconds:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", help="ONNX files, in place of the generated ones")
    given = [load_network(path) for path in parser.parse_args().networks]
    print("Bounds in the 2-norm, with CPU seconds on one thread in brackets.\n")
    print(f"| Network | {' | '.join(f'`{name}`' for name in reversed(METHODS))} | Default |")
    print("|---" * 6 + "|")
    for network in given or (perceptron(*shape) for shape in SHAPES):
        print(row(network), flush=True)
    if not given:
        solvers()


if __name__ == "__main__":
    main()
