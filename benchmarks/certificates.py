"""What a certificate costs to write and to check, as ratios to the search in the same run.

python -m benchmarks.certificates [--long]
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import lyapcert
from benchmarks.paper_systems import SYSTEMS
from benchmarks.problems import fitted, saved_network, saved_problem, system
from benchmarks.timing import timed
from lyapcert.inputs import ProblemLike

SIZES = (
    ("discrete", None, 3, 16, 8),
    ("discrete", None, 3, 128, 64),
    ("discrete", 0.001, 3, 16, 8),
    ("continuous", None, 3, 16, 8),
    ("discrete", None, 5, 32, 16),
)
LONG = (("continuous", None, 4, 32, 16), ("discrete", None, 6, 32, 16))
REPEATS = 7


def cases(network: Path, long: bool) -> Iterator[tuple[str, ProblemLike]]:
    """Yield each problem while its V is in the file `network`."""
    for number, problem in SYSTEMS.items():
        if long or number != 25:
            lyapcert.synthesize(problem, output=network, threads=1)
            yield f"Equation {number}, synthesized", problem
    for domain, step, *widths in SIZES + LONG * long:
        saved_network(network, fitted(*widths))
        name = f"{domain}, {'-'.join(map(str, widths))}-1" + (f", step {step}" if step else "")
        yield (
            name,
            saved_problem(network.with_suffix(".yaml"), system(widths[0], domain, step=step)),
        )


def row(problem: ProblemLike, network: Path, certificate: Path) -> str:
    plain = partial(lyapcert.verify, problem, network, threads=1)
    recording = partial(plain, certificate=certificate)
    if (verdict := recording().verdict) != "proved":
        return verdict + 6 * " | -"
    pairs = [(timed(plain)[1], timed(recording)[1]) for _ in range(REPEATS)]
    search, written = map(min, zip(*pairs, strict=True))
    checked, checking = timed(lyapcert.check, problem, network, certificate)
    size = f"{checked.leaves:,} | {certificate.stat().st_size / 1e3:.1f}"
    writing = f"{1e3 * search:.0f} | {written / search - 1:.0%}"
    return f"{checked.verdict} | {size} | {writing} | {checking:.2f} | {checking / search:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="add proofs of 10,000 leaves or more")
    long = parser.parse_args().long
    torch.set_num_threads(1)
    print(
        "| Problem | Check | Leaves | kB | Verify, ms | Writing adds | Check, s | Check / verify |"
    )
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        network, certificate = Path(folder, "V.onnx"), Path(folder, "proof.cert")
        for name, problem in cases(network, long):
            print(f"| {name} | {row(problem, network, certificate)} |", flush=True)


if __name__ == "__main__":
    main()
