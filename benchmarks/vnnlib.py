"""VNN-LIB instances beside Marabou.

python -m benchmarks.vnnlib [INSTANCES.csv] [--count 20] [--cap SECONDS]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import lyapcert
from benchmarks.problems import perceptron, saved_network
from lyapcert.adapters.vnnlib import Instance, read_instances


def written(folder: Path, widths: tuple[int, ...], radius: float, threshold: float) -> Instance:
    """Ask whether a random network's output reaches `threshold` on a box."""
    lines = [f"(declare-const X_{i} Real)" for i in range(widths[0])] + ["(declare-const Y_0 Real)"]
    for i in range(widths[0]):
        lines += [f"(assert (>= X_{i} {-radius}))", f"(assert (<= X_{i} {radius}))"]
    name = folder / f"{'-'.join(map(str, widths))}_{len(list(folder.iterdir()))}"
    name.with_suffix(".vnnlib").write_text(
        "\n".join([*lines, f"(assert (>= Y_0 {threshold:.6f}))"])
    )
    network = saved_network(name.with_suffix(".onnx"), perceptron(*widths, bias=True))
    return Instance(network, name.with_suffix(".vnnlib"), 60.0)


def generated(folder: Path) -> list[Instance]:
    """Thresholds a little to each side of each network's maximum."""
    instances = []
    for widths in ((3, 30, 30, 1), (5, 30, 30, 30, 1), (5, 50, 50, 50, 1)):
        box = np.full(widths[0], -1.0), np.ones(widths[0])
        found = lyapcert.bound(perceptron(*widths, bias=True), *box, method="search")
        for share in (-0.02, 0.05):
            threshold = found.upper[0] + share * (found.upper[0] - found.lower[0])
            instances.append(written(folder, widths, 1.0, threshold))
    return instances


def marabou(instance: Instance, cap: float) -> tuple[str, float]:
    """Run the program that maraboupy ships."""
    command = [Path(sys.executable).with_name("Marabou"), instance.network, instance.property]
    start = time.perf_counter()
    try:
        done = subprocess.run(
            [*command, "--verbosity=0"], capture_output=True, text=True, timeout=cap
        )
    except subprocess.TimeoutExpired:
        return "timeout", cap
    words = {"sat", "unsat"} & set(done.stdout.split())
    return (words.pop() if words else "error"), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", nargs="?")
    parser.add_argument("--count", type=int, default=20, help="evenly spread over the list")
    parser.add_argument("--cap", type=float, default=10.0, help="Marabou's time for each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        listed = read_instances(options.instances) if options.instances else generated(Path(folder))
        chosen = [
            listed[i] for i in np.unique(np.linspace(0, len(listed) - 1, options.count, dtype=int))
        ]
        lyapcert.vnnlib(chosen[0].network, chosen[0].property)
        print("| Network | Property | Ours | s | Marabou | s |\n|---|---|---|---|---|---|")
        totals = np.zeros(2)
        for instance in chosen:
            ours = lyapcert.vnnlib(
                instance.network, instance.property, timeout=instance.timeout, threads=1
            )
            answer, seconds = marabou(instance, options.cap)
            if {answer, ours.answer} == {"sat", "unsat"}:
                print(f"The two disagree on {instance.property}.", file=sys.stderr)
            totals += ours.seconds, seconds
            names = f"{instance.network.stem} | {instance.property.stem}"
            print(
                f"| {names} | {ours.answer} | {ours.seconds:.2f} | {answer} | {seconds:.2f} |",
                flush=True,
            )
    print(
        f"\nOne thread each: {totals[0]:.1f} s against {totals[1]:.1f} s, "
        f"{totals[1] / totals[0]:.0f} times faster."
    )


if __name__ == "__main__":
    main()
