"""Saving what is left of stopped searches, and going on from there.

A verification is a series of decisions. Each is stored under the digest of its queries, so a run
on other input finds nothing of its own in the file and starts afresh. A refuted decision keeps its
witness, so a search for a level repeats none of the levels that failed.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lyapcert.adapters.checkpoint_file import read_checkpoint, write_checkpoint
from lyapcert.adapters.files import PathLike
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.query import Decision, Query
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope
from lyapcert.engines import search
from lyapcert.engines.search.tasks import Task

_PARTS = ("tasks", "basis", "shares", "log", "ends")


class Checkpoint:
    """An engine that is the search, starting from the file at `path` if there is one.

    Args:
        path: With None nothing is read or saved.
        record: Whether to keep the proofs.
    """

    def __init__(self, path: PathLike | None, record: bool = False) -> None:
        self._path, self._record, self._saved = path, record, False
        self._arrays = {} if path is None else read_checkpoint(path)

    def advice(self, budget: Budget) -> str | None:
        """Say where the work is, if `budget` stopped a search that has been saved."""
        if self._saved and budget.expired:
            return f"The work is saved in {self._path}. Run the same command to go on."
        return None

    def __call__(self, queries: Sequence[Query], budget: Budget) -> Decision:
        if self._path is None:
            return search.decide(queries, budget, self._record)
        key = digest(queries) + ("-recorded" if self._record else "")
        names = [f"{key}.{index}" for index in range(len(queries))]
        for index, (name, query) in enumerate(zip(names, queries, strict=True)):
            point = self._arrays.get(f"{name}.witness", np.empty(0))
            if point.shape == (query.graph.inputs,) and (witness := search.replay(query, point)):
                return Decision(Verdict.REFUTED, index, witness)
        known = all(f"{name}.{part}" in self._arrays for name in names for part in _PARTS)
        resume = [_unpacked(self._arrays, name, i) for i, name in enumerate(names)] if known else []
        decision = search.decide(queries, budget, self._record, resume)
        if decision.witness is not None:
            self._arrays[f"{names[decision.index or 0]}.witness"] = decision.witness.x.astype(float)
        remainders = decision.remainders
        if decision.verdict == Verdict.PROVED:
            proofs = decision.proofs or [search.Proof(())] * len(queries)
            remainders = tuple(search.Remainder(proof, ()) for proof in proofs)
        for name, remainder in zip(names, remainders, strict=False):
            self._arrays |= _packed(name, remainder)
        if budget.expired:
            write_checkpoint(self._path, self._arrays)
            self._saved = True
        return decision


def _packed(name: str, remainder: search.Remainder) -> dict[str, np.ndarray]:
    """A task is one row: bound, generation, whether on secants, and the two corners of its box."""
    trees, basis, shares = remainder.proof.trees, remainder.proof.basis, remainder.proof.shares
    rows = [[t.bound, t.generation, t.secant, *t.box.lower, *t.box.upper] for t in remainder.tasks]
    return {
        f"{name}.tasks": np.array(rows, float),
        f"{name}.basis": np.empty(0) if basis is None else basis,
        f"{name}.shares": np.empty(0) if shares is None else shares,
        f"{name}.log": np.concatenate([np.empty(0, np.int32), *trees]),
        f"{name}.ends": np.cumsum([len(tree) for tree in trees], dtype=np.int64),
    }


def _unpacked(arrays: Mapping[str, np.ndarray], name: str, index: int) -> search.Remainder:
    rows, basis, shares, log, ends = (arrays[f"{name}.{part}"] for part in _PARTS)
    tasks = tuple(
        Task(index, Box(*row[3:].reshape(2, -1)), float(row[0]), int(row[1]), secant=bool(row[2]))
        for row in rows
    )
    optional = (array if array.size else None for array in (basis, shares))
    proof = search.Proof(tuple(np.split(log, ends)[:-1]), *optional)
    return search.Remainder(proof, tasks)


def digest(queries: Sequence[Query]) -> str:
    """Return a SHA-256 that changes with anything that the answers to `queries` depend on."""
    total = hashlib.sha256()
    for query in queries:
        domain = query.domain
        bounds = (domain.lower, domain.upper) if isinstance(domain, Box) else (domain.size,)
        graphs = *_parts(query.graph, Gated), *_parts(query.secant, Secant)
        for part in ("query", query.strict, *bounds, *graphs):
            array = np.asarray(part)
            content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            total.update(repr((array.dtype.str, array.shape, len(content))).encode() + content)
    return total.hexdigest()


def _parts(graph: Graph | None, usual: type[Gated | Secant]) -> Iterator[object]:
    """Stored checkpoints fix this order, and that two-slope and `usual` units go unnamed."""
    if graph is None:
        return
    yield from ("graph", graph.inputs, graph.outputs)
    for stage in graph.stages:
        weight = stage.weight
        sparse = not isinstance(weight, np.ndarray)
        yield from (weight.data, weight.indices, weight.indptr) if sparse else (weight,)  # type: ignore[union-attr]
        yield from (stage.reads, stage.bias)
        if not isinstance(unit := stage.unit, TwoSlope | usual):
            yield type(unit).__name__
        match unit:
            case TwoSlope() | Gated() | Secant():
                yield from (unit.left, unit.right, unit.gates)
            case Smooth():
                yield unit.function.name
            case Product():
                yield unit.factors
        yield stage.irrational
        yield from (stage.exact.get("weight"), stage.exact.get("bias"))
