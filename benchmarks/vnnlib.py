"""VNN-LIB instances beside any other verifier, in CPU seconds on one thread.

python -m benchmarks.vnnlib [INSTANCES.csv] [--peer COMMAND] [--category NAME] [--count 20]

The peer is called as VNN-COMP calls a tool's run_instance.sh:
COMMAND v1 CATEGORY NETWORK.onnx PROPERTY.vnnlib RESULT TIMEOUT
"""

import argparse
import gzip
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import lyapcert
from benchmarks.problems import perceptron, saved_network
from benchmarks.timing import timed
from lyapcert.adapters.vnnlib import Instance, read_instances

GRACE = 60.0
"""Seconds that a peer may take beyond its timeout, as in VNN-COMP, before it is stopped."""
DECIDED = {"sat", "unsat"}


@dataclass(frozen=True)
class Peer:
    """A verifier that follows VNN-COMP's calling convention."""

    command: str
    category: str = "test"

    def run(self, instance: Instance, cap: float) -> tuple[str, float]:
        """Return its answer and its CPU seconds. It sees copies, since tools write beside files."""
        timeout = min(cap, instance.timeout)
        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        with tempfile.TemporaryDirectory() as folder:
            files = [unpacked(path, Path(folder)) for path in (instance.network, instance.property)]
            result, before = Path(folder) / "result", children_seconds()
            with subprocess.Popen(
                [*shlex.split(self.command), "v1", self.category, *files, result, f"{timeout:g}"],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | one_thread,
                process_group=0,
            ) as process:
                try:
                    process.wait(timeout + GRACE)
                except subprocess.TimeoutExpired:
                    return "timeout", timeout
                finally:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGKILL)
            words = result.read_text().split() if result.exists() else []
        return (words[0] if words else "error"), children_seconds() - before


def unpacked(path: Path, folder: Path) -> Path:
    copy, content = folder / path.name.removesuffix(".gz"), path.read_bytes()
    copy.write_bytes(gzip.decompress(content) if path.suffix == ".gz" else content)
    return copy


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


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


def compare(instances: list[Instance], peer: Peer | None, cap: float, folder: Path) -> None:
    """Print a row for each instance, and the ratio. Neither side is charged for starting up."""
    lyapcert.vnnlib(instances[0].network, instances[0].property, timeout=cap)
    start_up = 0.0
    if peer:
        trivial = written(folder, (2, 2, 1), 1.0, 1e3)
        answer, start_up = min((peer.run(trivial, cap) for _ in range(2)), key=lambda run: run[1])
        if answer != "unsat":
            sys.exit(f"The peer answered {answer} on a trivial instance that is unsat.")
        print(f"The peer takes {start_up:.2f} s on a trivial instance, which is subtracted.\n")
    print("| Network | Property | Ours | s | Peer | s |\n|---|---|---|---|---|---|")
    compared = []
    for instance in instances:
        files = instance.network, instance.property
        ours, seconds = timed(lyapcert.vnnlib, *files, timeout=instance.timeout, threads=1)
        cells = [*(path.name.partition(".")[0] for path in files), ours.answer, f"{seconds:.3f}"]
        if peer:
            answer, theirs = peer.run(instance, cap)
            theirs = max(theirs - start_up, 0.0)
            cells += [answer, f"{theirs:.2f}"]
            if {answer, ours.answer} == DECIDED:
                print(f"The two disagree on {instance.property}.", file=sys.stderr)
            elif ours.answer in DECIDED and answer in (ours.answer, "timeout"):
                compared.append((seconds, theirs, answer == "timeout"))
        print(f"| {' | '.join(cells)} |", flush=True)
    if compared:
        seconds, theirs, stopped = np.sum(compared, 0)
        print(
            f"\nOn {len(compared)} of {len(instances)} instances: {seconds:.2f} s against "
            f"{theirs:.2f} s, a ratio of {'at least ' if stopped else ''}{theirs / seconds:.3g}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", nargs="?")
    parser.add_argument("--peer", metavar="COMMAND")
    parser.add_argument("--category", default="test", help="the benchmark's name, for the peer")
    parser.add_argument("--count", type=int, default=20, help="evenly spread over the list")
    parser.add_argument("--cap", type=float, default=60.0, help="the peer's seconds for each")
    options = parser.parse_args()
    peer = Peer(options.peer, options.category) if options.peer else None
    with tempfile.TemporaryDirectory() as folder:
        listed = read_instances(options.instances) if options.instances else generated(Path(folder))
        spread = np.unique(np.linspace(0, len(listed) - 1, options.count, dtype=int))
        compare([listed[i] for i in spread], peer, options.cap, Path(folder))


if __name__ == "__main__":
    main()
