"""Turning the search's record of a proof into a certificate."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lyapcert.adapters.fingerprints import network_fingerprint, problem_fingerprint
from lyapcert.analyses.system.centring import Centred, centre
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.analyses.verification.obligations import Obligation, obligations
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Certificate, Cone, Cover, Step, Sublevel, Tree
from lyapcert.core.errors import LyapcertError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.engines import search
from lyapcert.engines.search import walks

if TYPE_CHECKING:
    from lyapcert.analyses.attraction.analysis import Attraction

type _Proofs = Sequence[tuple[Obligation, search.Proof]]

recording_search = partial(search.decide, record=True)

_STEPS = {
    walks.CLOSED: Step.BOUND,
    walks.STALLED: Step.ENUMERATE,
    walks.SPLIT: Step.SPLIT,
    walks.CLIP: Step.CLIP,
    walks.PLAIN: Step.PLAIN,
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
    centred = proved.centred
    proofs: _Proofs = proved.proofs
    proofs = [pair for pair in proofs if pair[0].condition != "invariance"]
    if centred is None or not proofs:
        centred = centre(problem, network)
        proofs = _record(obligations(centred, eps1, eps2), budget)
    return _certificate(problem, network, (eps1, eps2), None, centred, proofs)


def certify_attraction(
    problem: Problem, network: Network, proved: Attraction, budget: Budget
) -> Certificate | None:
    """Return the certificate of a `proved` region, or None if time left it without its eps."""
    if (claim := proved.claim) is None or claim.eps1 is None:
        return None
    sublevel = Sublevel(proved.box, proved.level) if proved.box and proved.level else None
    proofs = _record(claim.obligations(), budget)
    return _certificate(problem, network, (claim.eps1, claim.eps2), sublevel, claim.loop, proofs)


def _record(proved: list[Obligation], budget: Budget) -> _Proofs:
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


def _certificate(
    problem: Problem,
    network: Network,
    constants: tuple[float, float],
    sublevel: Sublevel | None,
    centred: Centred,
    proofs: _Proofs,
) -> Certificate:
    groups = defaultdict(list)
    for obligation, proof in proofs:
        groups[obligation.condition, obligation.mode].append((obligation, proof))
    covers = []
    for (condition, _), group in groups.items():
        if condition == "invariance":
            covers += [_cover([pair], wall) for wall, pair in enumerate(group)]
        else:
            covers.append(_cover(group, None))
    fingerprints = problem_fingerprint(problem), network_fingerprint(network)
    misses = frozenset(float(abs(miss)) for miss in centred.misses)
    return Certificate(*fingerprints, *constants, sublevel, misses, tuple(covers))


def _cover(proofs: _Proofs, wall: int | None) -> Cover:
    slabs, cone = [], None
    for obligation, proof in proofs:
        trees, domain = tuple(map(_words, proof.trees)), obligation.query.domain
        if isinstance(domain, Box):
            slabs.append((domain, trees[0] if trees else _WHOLE))
        else:
            basis = np.eye(domain.size) if proof.basis is None else proof.basis
            cone = Cone(basis, trees, np.empty(0) if proof.shares is None else proof.shares)
    secant = any(obligation.query.secant is not None for obligation, _ in proofs)
    return Cover(obligation.condition, obligation.mode, wall, secant, tuple(slabs), cone)


def _words(log: NDArray[np.int32]) -> Tree:
    return (log & ~7 | _LOOKUP[log & 7]).astype(np.uint32)
