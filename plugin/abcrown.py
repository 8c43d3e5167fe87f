"""A complete verifier for alpha-beta-CROWN's setting `general.complete_verifier`.

That tool runs on an older Python and torch than lyapcert does. So this file needs only Python 3.11
and its standard library, and hands each instance to the `lyapcert vnnlib` command.
`python -m lyapcert.abcrown` prints the setting for this installation.
"""

import json
import logging
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_WORDS = {"unsat": "safe", "sat": "unsafe"}
_DEFAULT_LOADER = "default_onnx_and_vnnlib_loader"
_EQUIVALENT_LOADERS = tuple(
    f"customized_{name}_loader" for name in ("Marabou", "Gtrsb", "NN4SYS", "TEST")
)
"""The tool's own loaders that rearrange an instance, but are meant to ask what its files ask."""


def verify(
    model: Any,
    vnnlib: Sequence[Any],
    onnx_path: str | os.PathLike[str],
    *,
    command: str | None = None,
    as_written: bool = False,
) -> str:
    """Return "safe", "unsafe" or "unknown". The caller's timeout and `cex_path` are honoured.

    Args:
        model: The tool's torch module. It is not read: the answer is about the ONNX file.
        vnnlib: Pairs of a box, as (lower, upper) for each input, and a list of (mat, rhs). It is
            unsafe if some input of a box has mat @ y <= rhs for one of them. A loader may have
            changed it to suit `model`, and then the instance's property file is read instead.
        command: The path of `lyapcert`. By default this installation, or the one on the PATH.
        as_written: Decide the instance's two files, whatever the loader made of them.
    """
    program = [sys.executable, "-m", "lyapcert"] if __package__ else ["lyapcert"]
    timeout = _setting("bab", "timeout")
    try:
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder) / "result"
            asked = _property_file(vnnlib, Path(folder), as_written)
            arguments = ["vnnlib", str(onnx_path), str(asked), f"--result={result}"]
            arguments += [f"--timeout={timeout}"] if timeout else []
            run = subprocess.run(
                ([command] if command else program) + arguments, capture_output=True, text=True
            )
            written = result.read_text() if result.exists() else "error"
        answer, _, assignment = written.partition("\n")
        if answer == "error":
            raise ValueError(run.stderr.strip())
    except (OSError, ValueError) as error:
        logging.getLogger(__name__).warning("lyapcert cannot decide this instance: %s", error)
        return "unknown"
    if answer == "sat" and _setting("general", "save_adv_example"):
        Path(_setting("attack", "cex_path")).write_text(assignment)
    return _WORDS.get(answer, "unknown")


def _setting(section: str, key: str) -> Any:
    """Return one of the tool's settings, or None if this release of it has no such key."""
    try:
        return getattr(sys.modules.get("arguments"), "Config", {})[section][key]
    except KeyError:
        return None


def _property_file(vnnlib: Sequence[Any], folder: Path, as_written: bool) -> Path:
    """Return a property that belongs with the ONNX file, or raise if there may be none."""
    if _setting("specification", "rhs_offset"):
        raise ValueError("it does not apply rhs_offset. Put the offset in the property.")
    loader = _setting("model", "onnx_loader") or _DEFAULT_LOADER
    peeled = "peel_off" in str(_setting("model", "onnx_vnnlib_joint_optimization_flags"))
    if loader == _DEFAULT_LOADER and not (peeled or as_written):
        path = folder / "property.vnnlib"
        path.write_text(_property_text(vnnlib))
        return path
    equivalent = any(name in loader for name in (_DEFAULT_LOADER, *_EQUIVALENT_LOADERS))
    if not as_written and (not equivalent or _setting("debug", "rescale_vnnlib_ptb")):
        raise ValueError(
            f"{loader} may ask something other than the instance's files do. To decide those "
            "files, add as_written=True to the hook's Customized(...)."
        )
    named = _setting("specification", "vnnlib_path")
    if not named or _setting("specification", "vnnlib_path_prefix"):
        raise ValueError("the property's file is not known. Name it without vnnlib_path_prefix.")
    return Path(named)


def _property_text(vnnlib: Sequence[Any]) -> str:
    """Write the tool's lists as VNN-LIB, each number in the shortest decimal that gives it."""

    def joined(operator: str, terms: Iterable[str]) -> str:
        return f"({operator} {' '.join(terms)})"

    def at_most(row: Sequence[float], limit: float) -> str:
        terms = (f"(* {float(factor)!r} Y_{j})" for j, factor in enumerate(row) if factor)
        return f"(<= {joined('+', ['0.0', *terms])} {float(limit)!r})"

    cases = []
    for box, disjuncts in vnnlib:
        limits = [
            f"(>= X_{i} {float(lower)!r}) (<= X_{i} {float(upper)!r})\n"
            for i, (lower, upper) in enumerate(box)
        ]
        goals = [
            joined("and", (at_most(*pair) for pair in zip(matrix, rhs, strict=True)))
            for matrix, rhs in disjuncts
        ]
        cases.append(joined("and", [*limits, joined("or", goals)]))
    box, disjuncts = vnnlib[0]
    sizes = {"X": len(box), "Y": len(disjuncts[0][0][0])}
    names = "".join(f"(declare-const {s}_{i} Real)\n" for s in sizes for i in range(sizes[s]))
    return f"{names}(assert {joined('or', cases)})\n"


def setting() -> str:
    """Return the tool's YAML for this hook. Its paths are absolute, whatever `root_path` is."""
    command = str(Path(sysconfig.get_path("scripts"), "lyapcert"))
    call = f"Customized({str(Path(__file__).absolute())!r}, 'verify', command={command!r})"
    return f"general:\n  complete_verifier: {json.dumps(call)}"


if __name__ == "__main__":
    print(setting())
