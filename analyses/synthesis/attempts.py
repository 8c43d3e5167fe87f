"""Verifying candidates as they would be written, and keeping the best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lyapcert.adapters.onnx import model_from_graph, read_network
from lyapcert.analyses.synthesis.system import Candidate
from lyapcert.analyses.verification.analysis import Verification, verify
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict

_WORTH_PROVING = 1.003
"""A candidate's rate must be this multiple of what is needed, or of what is already proved."""


@dataclass(frozen=True, eq=False)
class Proof:
    """A network, as read from its ONNX model, and its proof."""

    network: Network
    verification: Verification

    @property
    def rate(self) -> float:
        answer = self.verification
        return answer.rate.lower if answer.rate else answer.eps2 or 0.0


def stored(candidate: Candidate, problem: Problem) -> Network:
    """Return what a reader of the candidate's file gets."""
    return read_network(model_from_graph(candidate.lyapunov(problem)))


class Attempts:
    """What the candidates so far have come to.

    Attributes:
        best: The candidate with the highest estimated rate.
        proof: The proof with the highest rate.
        counterexamples: The states at which candidates failed.
    """

    def __init__(self, problem: Problem, budget: Budget, best_rate: bool, first: Candidate) -> None:
        self.problem, self.budget, self.best_rate = problem, budget, best_rate
        self.best = first
        self.proof: Proof | None = None
        self.counterexamples: list[Floats] = []

    def reached(self, rate: float = -math.inf) -> bool:
        """Whether there is a proof which, if the best rate is sought, is of at least `rate`."""
        return self.proof is not None and (not self.best_rate or self.proof.rate >= rate)

    def consider(self, candidates: Iterator[Candidate], until: float = -math.inf) -> None:
        """Verify each promising candidate, stopping once `until` is `reached`."""
        needed = self.problem.eps2 or 0.0
        while not (self.reached(until) or self.budget.expired):
            if (candidate := next(candidates, None)) is None:
                return
            if candidate.rate > self.best.rate:
                self.best = candidate
            self.budget.progress(
                f"a network of {candidate.graph.kinks} units decays at {candidate.rate:.4g}; "
                f"worst violation of dV / V so far {needed - self.best.rate:.3g}"
            )
            if candidate.rate > _WORTH_PROVING * (self.proof.rate if self.proof else needed):
                self.verify(candidate)

    def verify(self, candidate: Candidate) -> None:
        """Keep the candidate's proof if it is the best, or else its counterexample."""
        network = stored(candidate, self.problem)
        answer = verify(self.problem, network, self.budget, best_rate=self.best_rate)
        if answer.counterexample is not None:
            self.counterexamples.append(answer.counterexample.x)
        if answer.verdict == Verdict.PROVED:
            proof = Proof(network, answer)
            self.proof = proof if self.proof is None or proof.rate > self.proof.rate else self.proof

    def relaxed(self) -> Attempts:
        """Return attempts at any rate at all, starting from the best candidate of these."""
        attempts = Attempts(replace(self.problem, eps2=None), self.budget, True, self.best)
        if self.best.rate > 0:
            attempts.verify(self.best)
        return attempts
