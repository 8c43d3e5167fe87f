"""Writing trained networks. One that is not proved never gets the name that was asked for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from lyapcert.adapters.onnx import write_model
from lyapcert.adapters.onnx.writer import model_of
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Result, Verdict
from lyapcert.core.sets import Box
from lyapcert.inputs import PathLike, check_outputs
from lyapcert.session import keeping

type Paths = tuple[Path | None, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingResult(Result):
    """What the answers of `finetune` and `synthesize` share.

    Attributes:
        eps1, eps2, degree, level, box, floor, residual, radius: As in `verification`, the proof of
            the stored networks.
        violation: If unknown, the worst violation found, relative to V or to |x - x*|_1.
        output, controller_output, certificate: The files that were written.
    """

    eps1: float | None = None
    eps2: float | None = None
    degree: int | None = None
    level: float | None = None
    box: Box | None = None
    floor: float | None = None
    residual: float | None = None
    radius: float | None = None
    violation: float | None = None
    output: Path | None = None
    controller_output: Path | None = None
    certificate: Path | None = None
    verification: Verification | None = field(default=None, metadata=HIDDEN, repr=False)


def proved_fields(proof: Verification) -> dict[str, Any]:
    """Return the fields of a `TrainingResult` whose networks have this `proof`."""
    names = "verdict", "eps1", "eps2", "degree", "level", "box", "floor", "residual", "radius"
    return {name: getattr(proof, name) for name in names} | {"verification": proof}


@dataclass(frozen=True, eq=False)
class Written:
    """The models of V and of a tuned controller, and the files that now hold them."""

    model: onnx.ModelProto
    controller_model: onnx.ModelProto | None
    output: Path | None
    controller_output: Path | None

    @property
    def remarks(self) -> list[str]:
        """Sentences that say where the files are."""
        files = {"V": self.output, "The controller": self.controller_output}
        return [f"{subject} is in {path}." for subject, path in files.items() if path]


@dataclass(frozen=True)
class Destination:
    """Where V and a tuned controller go. A path of None writes nothing."""

    proved: Paths
    unproved: Paths

    @classmethod
    def checked(
        cls,
        output: PathLike | None,
        controller_out: PathLike | None,
        *,
        problem: Problem,
        inputs: tuple[Network, ...] = (),
        certificate: PathLike | None = None,
    ) -> Destination:
        """Refuse, before any work, what `write` could not write or must not overwrite."""
        if controller_out is not None and not problem.controls:
            raise InputError(
                f"{problem.name} has no `controller`, so there is none to write to "
                f"{controller_out}. Add one, or leave out --controller-out."
            )
        check_outputs(output, controller_out, certificate, inputs=(problem, *inputs))
        paths = tuple(None if path is None else Path(path) for path in (output, controller_out))
        spare = tuple(_marked(path, "unproved") for path in paths)
        try:
            check_outputs(*paths, *spare, inputs=(problem, *inputs))
        except InputError:
            # This run goes on from the files that an earlier one left.
            spare = tuple(_marked(path, "unproved-2") for path in paths)
            check_outputs(*paths, *spare, inputs=(problem, *inputs))
        return cls(paths, spare)

    def write(self, network: Network, controller: Network | None, proved: bool) -> Written:
        """Write the networks, as NAME.unproved.onnx unless they are `proved`."""
        output, controller_output = self.proved if proved else self.unproved
        paths = output, None if controller is None else controller_output
        models = model_of(network), None if controller is None else model_of(controller)
        # The controller goes first: a V under its final name means that the pair is complete.
        verdict = Verdict.PROVED if proved else Verdict.UNKNOWN
        summary = f"{'A' if proved else 'No'} network was proved, and not every file was written."
        with keeping(Result(verdict=verdict, summary=summary)):
            for model, path in reversed(list(zip(models, paths, strict=True))):
                if model is not None and path is not None:
                    write_model(model, path)
        return Written(*models, *paths)


def _marked(path: Path | None, mark: str) -> Path | None:
    """Return V.mark.onnx for V.onnx. A device or a pipe has no such neighbour."""
    if path is None or (path.exists() and not path.is_file()):
        return None
    suffix = "".join(path.suffixes[-2:]) if path.suffix == ".gz" else path.suffix
    return path.with_name(f"{path.name.removesuffix(suffix)}.{mark}{suffix}")
