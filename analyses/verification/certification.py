"""Turning a proved claim into a certificate: its statement, and the search's trees as hints."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lyapcert.adapters.fingerprints import network_fingerprint, problem_fingerprint
from lyapcert.analyses.verification.analysis import Verification
from lyapcert.analyses.verification.obligations import Claim, Obligation
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import (
    LEAF,
    Certificate,
    Condition,
    ConeHint,
    Cover,
    InnerCertificate,
    NeighbourhoodHint,
    Slab,
    Step,
    Sublevel,
    Tree,
)
from lyapcert.core.errors import LyapcertError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.engines import search
from lyapcert.engines.search import walks

type _Key = tuple[Condition, int | None, int | None]
type _Proofs = Sequence[tuple[Obligation, search.Proof | None]]

recording_search = partial(search.decide, record=True)

_STEPS = {
    walks.CLOSED: Step.BOUND,
    walks.STALLED: Step.ENUMERATE,
    walks.SPLIT: Step.SPLIT,
    walks.CLIP: Step.CLIP,
    walks.PLAIN: Step.PLAIN,
}
_STEP_BITS = 7
_LOOKUP = np.array([_STEPS.get(kind, _STEP_BITS) for kind in range(_STEP_BITS + 1)])
_GRACE_SECONDS = 0.7
"""How long trees are still recorded once the budget has ended."""


def certify(
    problem: Problem, network: Network, proved: Verification, budget: Budget
) -> Certificate:
    """Return the certificate of a `proved` result, bound to `problem` and `network`."""
    if proved.claim is None:
        raise ValueError("A proved result holds its claim.")
    statement = _statement(proved.claim, proved.level, proved.proofs, budget)
    if (inner := getattr(proved, "inner", None)) is not None:
        second = _statement(inner.claim, inner.claim.level, inner.proofs, budget)
        query, proof = inner.containment
        containment = _cover(("containment", None, None), [(query, proof)])
        statement = replace(
            statement,
            covers=(*statement.covers, containment),
            inner=InnerCertificate(inner.claim.loop.network, second),
        )
    return replace(
        statement, problem=problem_fingerprint(problem), network=network_fingerprint(network)
    )


def _statement(claim: Claim, level: float | None, proofs: _Proofs, budget: Budget) -> Certificate:
    """`level` is that of the stored V."""
    loop, bounded = claim.loop, claim.box is not None and 0 < (level or 0) < math.inf
    return Certificate(
        problem="",
        network="",
        eps1=claim.eps1,
        eps2=claim.eps2,
        sublevel=Sublevel(claim.box, level) if claim.box and level and bounded else None,
        misses=None if loop.stored else frozenset(float(abs(miss)) for miss in loop.misses),
        covers=_covers(claim, proofs, budget),
        degree=2 if claim.degree == 2 else 1,
        throughout=claim.throughout,
        floor=claim.floor if loop.stored else 0.0,
        radius=None if loop.disturbed else claim.radius,
        widening=loop.widening,
        avoids=bool(claim.avoid),
        initial=claim.initial is not None,
    )


def _covers(claim: Claim, proofs: _Proofs, budget: Budget) -> tuple[Cover, ...]:
    """Gather the hints for each condition. Those that `proofs` lacks are searched for again."""
    known = {_key(obligation) for obligation, _ in proofs}
    missing = [found for found in claim.obligations() if _key(found) not in known]
    groups = defaultdict(list)
    for obligation, proof in (*proofs, *_record(missing, budget)):
        groups[_key(obligation)].append((obligation.query, proof))
    covers = {key: _cover(key, group) for key, group in groups.items()}
    for (condition, mode), found in claim.neighbourhoods.items():
        if found.reach is not None:
            key = condition, mode, None
            cover = covers.get(key, Cover(*key, secant=True))
            covers[key] = replace(cover, neighbourhood=NeighbourhoodHint(found.reach, found.core))
    return tuple(covers.values())


def _key(obligation: Obligation) -> _Key:
    return obligation.condition, obligation.mode, obligation.wall


def _record(proved: list[Obligation], budget: Budget) -> _Proofs:
    """Prove `proved` once more. If time runs out, the checker has to do without the trees."""
    budget = budget.at_least(_GRACE_SECONDS)
    decision = recording_search([obligation.query for obligation in proved], budget)
    if decision.verdict == Verdict.PROVED:
        return list(zip(proved, decision.proofs, strict=True))
    if decision.verdict == Verdict.REFUTED:
        raise LyapcertError("No certificate was written: repeating the proof refuted it.")
    return [(obligation, None) for obligation in proved]


def _cover(key: _Key, proofs: Sequence[tuple[Query, search.Proof | None]]) -> Cover:
    slabs, cone = [], None
    # The recentred and the stored flow ask about the same wall, and one tree serves both.
    for query, proof in proofs if key[2] is None else proofs[:1]:
        trees, domain = tuple(map(_words, proof.trees if proof else ())), query.domain
        if isinstance(domain, Box):
            whole = np.array([Step.ENUMERATE], np.uint32) if proof else LEAF
            slabs.append(Slab(domain, trees[0] if trees else whole, proof.basis if proof else None))
        elif proof is not None:
            basis = np.eye(domain.size) if proof.basis is None else proof.basis
            cone = ConeHint(basis, trees, np.empty(0) if proof.shares is None else proof.shares)
    secant = any(query.secant is not None for query, _ in proofs)
    return Cover(*key, secant, tuple(slabs), cone)


def _words(log: NDArray[np.int32]) -> Tree:
    return (log & ~_STEP_BITS | _LOOKUP[log & _STEP_BITS]).astype(np.uint32)
