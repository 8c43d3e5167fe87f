"""Asking the public verbs about a loop's files, and passing each answer to the oracle."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import flint
import numpy as np
import yaml

import lyapcert
from benchmarks.campaign.loops import judging
from benchmarks.campaign.loops.generation import Loop, generate
from benchmarks.campaign.loops.judging import Statement
from benchmarks.campaign.loops.stored import BITS, Stored
from benchmarks.campaign.runs import Routes, Run, require, run_routes
from lyapcert.adapters.certificate_file import read_certificate, write_certificate
from lyapcert.analyses.verification.counterexamples import Attack

_TRAINING = 3
"""Verbs that train get so many times as long."""
_REFUSALS = {
    "drift": "equilibrium",
    "no region": "region",
    "ranges": "holds the plant",
    "partial formula": "undefined",
}
"""The features that may make a problem bad input, and a word that the message must then have."""


@dataclass(frozen=True, eq=False)
class Trial:
    """A loop, and the CPU seconds that each verb may take over it."""

    loop: Loop
    rng: np.random.Generator
    seconds: float

    def ask(
        self, verb: Callable[..., Any], *files: Any, patience: float = 1, **options: Any
    ) -> Any:
        return verb(*files, timeout=patience * self.seconds, threads=1, **options)

    def beside(self, name: str) -> Path:
        return self.loop.problem.with_name(name)

    def amended(self, **keys: Any) -> Trial:
        """Return the trial of a problem file with other values for some keys."""
        keys = yaml.safe_load(self.loop.problem.read_text()) | keys
        (path := self.beside("amended.yaml")).write_text(yaml.safe_dump(keys, sort_keys=False))
        return replace(self, loop=replace(self.loop, problem=path))

    def judge(self, result: Any, level: float | None = None, throughout: bool = False) -> str:
        """Return the verdict of an answer about V, or raise `Wrong`."""
        if result.verdict == "unknown" and not getattr(result, "inner_level", None):
            return "unknown"
        with flint.ctx.workprec(BITS):
            stored = Stored(self.loop.problem, self.loop.lyapunov, result.equilibrium)
            statement = Statement(self.loop, stored, result, throughout)
            if result.verdict == "proved" or statement.inner_level:
                judging.judge_proof(statement, self.rng)
            if statement.counterexample:
                judging.judge_counterexample(stored, result.counterexample, level)
            if statement.obstacle and statement.upper:
                judging.judge_counterexample(stored, result.obstacle, result.upper, result.box)
        return str(result.verdict)


def _refusable(route: Callable[[Trial], str]) -> Callable[[Trial], str]:
    """Count a refusal that the loop has earned. Any other stays a crash."""

    @wraps(route)
    def guarded(trial: Trial) -> str:
        try:
            return route(trial)
        except lyapcert.InputError as error:
            if any(word in str(error) for f, word in _REFUSALS.items() if f in trial.loop.features):
                return "refused"
            raise

    return guarded


def _verify(trial: Trial, **options: Any) -> str:
    result = trial.ask(lyapcert.verify, *trial.loop.files, **options)
    if result.rate and result.verdict == "proved":
        result = replace(result, eps2=result.rate.lower)
    return trial.judge(result, options.get("level"), throughout="level" not in options)


def _search_alone(trial: Trial) -> str:
    """Discard what sampling finds, which would hide a wrong bound, and ask for the best eps2."""
    with mock.patch.object(Attack, "_replayed", return_value=None):
        return _verify(trial, level=trial.loop.level, best_rate=True)


def _nearest(trial: Trial) -> str:
    """Let the verb find x*. It starts from the origin, so far ones are left out."""
    if "far equilibrium" in trial.loop.features:
        return ""
    return _attraction(trial.amended(equilibrium="nearest"))


def _attraction(trial: Trial) -> str:
    return trial.judge(trial.ask(lyapcert.attraction, *trial.loop.files))


def _check(trial: Trial, forged: bool) -> str:
    """Check the certificate of `attraction`, as it is or with one number of its claim improved."""
    path, files = trial.beside("proof.cert"), trial.loop.files
    result = trial.ask(lyapcert.attraction, *files, certificate=path)
    if result.certificate is None:
        return ""
    if forged:
        true, factor = read_certificate(path), 1 + 10 ** trial.rng.uniform(-2, 1)
        claims: list[dict[str, Any]] = [{"eps2": min(4 * factor * true.eps2, 1.0)}]
        claims += [{"floor": true.floor / factor}] * bool(true.floor)
        claims += [{"radius": true.radius / factor**4}] if true.radius else []
        claims += [{"eps1": 4 * factor * true.eps1}] if true.eps1 else []
        claims += [{"throughout": True}, {"initial": "initial" in trial.loop.features}]
        if true.sublevel:
            claims += [{"sublevel": replace(true.sublevel, level=factor * true.sublevel.level)}] * 2
        write_certificate(replace(true, **claims[trial.rng.integers(len(claims))]), path)
    checked = trial.ask(lyapcert.check, *files, path, patience=_TRAINING)
    require(forged or not checked.rejected, f"a true proof was rejected: {checked.reason}")
    if checked.rejected:
        return "refuted"
    return trial.judge(checked, throughout=read_certificate(path).throughout)


def _equilibrium(trial: Trial) -> str:
    if trial.loop.features & {"disturbance", "ranges"}:
        return ""
    result = trial.ask(lyapcert.equilibrium, trial.loop.problem)
    if result.verdict == "proved":
        with flint.ctx.workprec(BITS):
            judging.judge_equilibrium(Stored(trial.loop.problem, trial.loop.lyapunov), result)
    return str(result.verdict)


def _reach(trial: Trial) -> str:
    """Start in a box that holds the needle, and put a small obstacle on or near its trajectory."""
    loop, rng = trial.loop, trial.rng
    stored, point = Stored(loop.problem, loop.lyapunov), loop.needles.copy()
    if not stored.discrete or "partial formula" in loop.features:
        return ""
    start, steps = loop.needles[0, : stored.size], int(rng.integers(1, 6))
    for _ in range(steps):
        point[:, : stored.size] = stored.step(point)
    target = point[0, : stored.size] + rng.choice([0, 0.1]) * loop.units * rng.normal(
        size=len(start)
    )

    def around(x: np.ndarray, size: float) -> dict[str, list[float]]:
        lower, upper = x + size * loop.units * rng.uniform(0.1, 1, (2, len(x))) * [[-1], [1]]
        return {"lower": lower.tolist(), "upper": upper.tolist()}

    obstacle = around(target, 10 ** rng.uniform(-7, -1))
    trial = trial.amended(initial=around(start, 0.15), steps=steps, avoid=[obstacle])
    result = trial.ask(lyapcert.reach, trial.loop.problem)
    with flint.ctx.workprec(BITS):
        judging.judge_reach(loop, Stored(trial.loop.problem, loop.lyapunov), result, rng)
    return str(result.verdict)


def _trained(trial: Trial, verb: str) -> str:
    """Let `verb` write a V, and a controller if the loop has a policy, and judge those files."""
    loop, outputs = trial.loop, {"output": trial.beside("trained.onnx")}
    if verb == "finetune" and loop.lyapunov.suffix != ".onnx":
        return ""
    if tuned := "policy" in loop.features and trial.rng.random() < 0.5:
        outputs["controller_out"] = trial.beside("tuned.onnx")
    files = loop.files if verb == "finetune" else (loop.problem,)
    result = trial.ask(getattr(lyapcert, verb), *files, patience=_TRAINING, **outputs)
    if result.verdict != "proved":
        return str(result.verdict)
    if tuned:
        controller = Stored(loop.problem, loop.lyapunov).keys["controller"]
        trial = trial.amended(controller=controller | {"onnx": "tuned.onnx"})
    trial = replace(trial, loop=replace(trial.loop, lyapunov=outputs["output"]))
    return trial.judge(getattr(result, "verification", result), throughout=verb != "attraction")


_ROUTES: Routes[Trial] = {
    "verify": (_verify, 2),
    "verify --level": (lambda trial: _verify(trial, level=trial.loop.level), 1),
    "verify --best-rate, without sampling": (_search_alone, 7),
    "attraction": (_attraction, 3),
    "attraction, equilibrium: nearest": (_nearest, 19),
    "check": (lambda trial: _check(trial, forged=False), 11),
    "check, forged claim": (lambda trial: _check(trial, forged=True), 13),
    "equilibrium": (_equilibrium, 17),
    "reach": (_reach, 5),
    "synthesize": (lambda trial: _trained(trial, "synthesize"), 101),
    "finetune": (lambda trial: _trained(trial, "finetune"), 53),
    "attraction -o": (lambda trial: _trained(trial, "attraction"), 103),
}
ROUTES: Routes[Trial] = {name: (_refusable(route), n) for name, (route, n) in _ROUTES.items()}


def runs(
    seed: int, index: int, seconds: float, *wanted: str, routes: Routes[Trial] = ROUTES
) -> Iterator[Run]:
    """Draw a loop with the `wanted` features, and run the routes whose turn it is."""
    with TemporaryDirectory() as folder:
        rng = np.random.default_rng([seed, index])
        with np.errstate(all="ignore"):
            loop = generate(rng, Path(folder), *wanted)
        yield from run_routes(routes, Trial(loop, rng, seconds), index, loop.features)
