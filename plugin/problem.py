"""A problem written in Python, with the keys and the validation of a problem file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from numpy.typing import ArrayLike

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.networks import NetworkLike
from lyapcert.adapters.problem_file import build_problem, read_problem
from lyapcert.core import problem as core
from lyapcert.core.errors import InputError
from lyapcert.inputs import BoxLike, SetLike, with_equilibrium


class Problem(core.Problem):
    """A system and the question asked about it, validated and copied on construction.

    The arguments are the keys of a problem file. A matrix or vector is a list, array or tensor.
    A network is a path, an `onnx.ModelProto` or a `torch.nn.Module`.

        Problem(time="discrete", modes=[{"A": A, "B": B}], controller={"onnx": policy})
        Problem(time="continuous", dynamics={"theta": "omega", "omega": "-sin(theta) - omega"})
    """

    def __init__(
        self,
        *,
        time: Literal["discrete", "continuous"],
        modes: Sequence[Mapping[str, Any]] | None = None,
        controller: Mapping[str, Any] | None = None,
        dynamics: NetworkLike | Mapping[str, str | float] | None = None,
        inputs: Sequence[str] | None = None,
        parameters: Mapping[str, float | str | BoxLike] | None = None,
        state_names: Sequence[str] | None = None,
        equilibrium: ArrayLike | Literal["nearest"] | None = None,
        region: BoxLike | None = None,
        eps1: float | None = None,
        eps2: float | None = None,
        initial: BoxLike | None = None,
        steps: int | None = None,
        avoid: Sequence[SetLike] | None = None,
        goal: SetLike | None = None,
        disturbance: BoxLike | None = None,
    ) -> None:
        keys = {key: value for key, value in locals().items() if key != "self"}
        vars(self).update(vars(with_equilibrium(build_problem(keys, core.Problem.name, Path()))))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a YAML or JSON problem file."""
        return cls._of(read_problem(path))

    @classmethod
    def from_state_space(cls, system: Any, **keys: Any) -> Self:
        """Return x' = A x + B u for a python-control `StateSpace`, with any further `keys`.

        `system.dt` gives the time domain. A `controller` reads the whole state, so C and D play
        no part; without one, u = 0.
        """
        if not all(hasattr(system, name) for name in ("A", "B", "dt")):
            raise InputError(
                f"Expected a StateSpace, not {type(system).__name__}. Convert it with control.ss."
            )
        if system.dt is not None:
            time = "discrete" if system.dt else "continuous"
            if keys.setdefault("time", time) != time:
                raise InputError(f"time is {keys['time']!r}, but the system has dt = {system.dt}.")
        elif "time" not in keys:
            raise InputError("The system has dt = None. Pass time='continuous' or time='discrete'.")
        mode = {"A": system.A, "B": None if keys.get("controller") is None else system.B}
        return cls._of(build_problem({"modes": [mode], **keys}, core.Problem.name, Path()))

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with new values for some keys. None removes a key."""
        return self._of(build_problem({**self.keys, **changes}, self.name, Path()))

    @classmethod
    def _of(cls, validated: core.Problem) -> Self:
        problem = cls.__new__(cls)
        vars(problem).update(vars(with_equilibrium(validated)))
        return problem
