"""The `certificate` argument of the verbs that prove something."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lyapcert.adapters.certificate_file import write_certificate
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.analyses.verification.certification import certify
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Result, Verdict
from lyapcert.inputs import PathLike, load_network
from lyapcert.session import keeping


def with_certificate[Answer: Result](
    result: Answer,
    path: PathLike | None,
    problem: Problem,
    network: Network | None,
    budget: Budget,
    proof: Verification | None = None,
) -> Answer:
    """If there is a `path`, write the certificate of a proved `result` there, and say so.

    Args:
        proof: The verification behind `result`, if that is not one itself.
    """
    if path is None:
        return result
    proved = proof or result
    if result.verdict != Verdict.PROVED or network is None or not isinstance(proved, Verification):
        return replace(result, summary=f"{result.summary}\nNo certificate was written.")
    with keeping(result):
        write_certificate(certify(problem, network, proved, budget), path)
    summary = f"{result.summary}\nThe certificate is in {path}."
    return replace(result, summary=summary, certificate=Path(path))  # type: ignore[call-arg]


def with_certificate_of_models[Answer: Result](
    result: Answer, path: PathLike | None, problem: Problem, budget: Budget
) -> Answer:
    """Certify trained networks as a reader of their files gets them.

    `result` has a `model`, a `controller_model` and their `verification`, each of them or None.
    """
    if path is None:
        return result
    trained: Any = result
    network, controller = (
        None if model is None else load_network(model, problem.states)
        for model in (trained.model, trained.controller_model)
    )
    problem = problem.with_controller(controller)
    return with_certificate(result, path, problem, network, budget, trained.verification)
