"""Turning the search's record of a proof into a certificate."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lyapcert.adapters.fingerprints import network_fingerprint, problem_fingerprint
from lyapcert.analyses.centring import centre
from lyapcert.analyses.obligations import Obligation, obligations
from lyapcert.analyses.verification import Verification
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Certificate, Condition, Cone, Cover, Step, Tree
from lyapcert.core.errors import LyapcertError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.engines import search
from lyapcert.engines.search import tree
from lyapcert.engines.search.deciding import Proof

recording_search = partial(search.decide, record=True)

_STEPS = {
    tree.CLOSED: Step.BOUND,
    tree.STALLED: Step.ENUMERATE,
    tree.SPLIT: Step.SPLIT,
    tree.CLIP: Step.CLIP,
    tree.PLAIN: Step.PLAIN,
}
_LOOKUP = np.array([_STEPS.get(kind, 7) for kind in range(8)])
_WHOLE = np.array([Step.ENUMERATE], np.uint32)


def certify(
    problem: Problem, network: Network, proved: Verification, budget: Budget
) -> Certificate:
    """Return the certificate of a `proved` verification, at the best eps2 that it reached.

    The search is repeated unless it was the `recording_search`.
    """
    eps1, eps2 = proved.eps1 or 0.0, max(proved.eps2 or 0, proved.rate.lower if proved.rate else 0)
    centred, proofs = proved.centred, proved.proofs
    if centred is None or not proofs or eps2 != proved.eps2:
        centred = centre(problem, network)
        proofs = record(obligations(centred, eps1, eps2), budget)
    return Certificate(
        problem=problem_fingerprint(problem),
        network=network_fingerprint(network),
        eps1=eps1,
        eps2=eps2,
        sublevel=None,
        misses=frozenset(float(abs(miss)) for miss in centred.misses),
        covers=_covers(proofs, problem.states),
    )


def record(proved: list[Obligation], budget: Budget) -> tuple[tuple[Obligation, Proof], ...]:
    """Prove `proved` once more, and keep the proofs.

    That ended before, so it ignores the deadline and a first Ctrl-C, which would lose the proof.
    """
    patient = replace(budget, deadline=math.inf, interrupt=threading.Event())
    decision = recording_search([obligation.query for obligation in proved], patient)
    if decision.verdict != Verdict.PROVED:
        raise LyapcertError(
            f"No certificate was written: repeating the proof gave {decision.verdict}. Run "
            "`lyapcert verify` on the files."
        )
    return tuple(zip(proved, decision.proofs, strict=True))


def _covers(proofs: Sequence[tuple[Obligation, Proof]], states: int) -> tuple[Cover, ...]:
    groups: dict[tuple[Condition, int | None], list[tuple[Obligation, Proof]]] = defaultdict(list)
    for obligation, proof in proofs:
        groups[obligation.condition, obligation.mode].append((obligation, proof))
    covers = []
    for (condition, mode), group in groups.items():
        slabs, cone = [], None
        for obligation, proof in group:
            trees = tuple(map(_words, proof.trees))
            if isinstance(domain := obligation.query.domain, Box):
                slabs.append((domain, trees[0] if trees else _WHOLE))
            else:
                cone = Cone(np.eye(states) if proof.basis is None else proof.basis, trees)
        secant = any(obligation.query.secant is not None for obligation, _ in group)
        covers.append(Cover(condition, mode, None, secant, tuple(slabs), cone))
    return tuple(covers)


def _words(log: NDArray[np.int32]) -> Tree:
    return (log & ~7 | _LOOKUP[log & 7]).astype(np.uint32)
