"""The `certificate` argument of the verbs that prove something."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lyapcert.adapters.certificate_file import write_certificate
from lyapcert.analyses.verification.certification import certify
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Certificate
from lyapcert.core.problem import Problem
from lyapcert.core.result import Result, Verdict
from lyapcert.inputs import PathLike, load_network

if TYPE_CHECKING:
    from lyapcert.verbs.finetune import Repair
    from lyapcert.verbs.synthesize import Synthesis


def with_certificate[Answer: Result](
    result: Answer, path: PathLike | None, make: Callable[[], Certificate | None]
) -> Answer:
    """If there is a `path`, write the certificate of a proved `result` there, and say so."""
    if path is None:
        return result
    certificate = make() if result.verdict == Verdict.PROVED else None
    if certificate is None:
        return replace(result, summary=f"{result.summary}\nNo certificate was written.")
    write_certificate(certificate, path)
    summary = f"{result.summary}\nThe certificate is in {path}."
    return replace(result, summary=summary, certificate=Path(path))  # type: ignore[call-arg]


def with_certificate_of_models[Trained: ("Repair", "Synthesis")](
    result: Trained, path: PathLike | None, problem: Problem, budget: Budget
) -> Trained:
    """Certify trained networks as a reader of their files gets them."""

    def make() -> Certificate:
        if result.model is None or result.verification is None:
            raise ValueError("A proved result holds its model and its verification.")
        tuned = result.controller_model
        controller = None if tuned is None else load_network(tuned, problem.states)
        network = load_network(result.model, problem.states)
        unrecorded = replace(result.verification, proofs=())
        return certify(problem.with_controller(controller), network, unrecorded, budget)

    return with_certificate(result, path, make)
