"""`lyapcert.vnnlib`: one instance, or a whole instances.csv."""

import os
from collections import Counter
from concurrent.futures import wait
from contextlib import nullcontext
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from lyapcert.adapters.files import write_atomically
from lyapcert.adapters.networks import load_for_property
from lyapcert.adapters.vnnlib import (
    PARTIAL_LISTS,
    Instance,
    assignment_text,
    read_instances,
    read_property,
    table_text,
)
from lyapcert.analyses.satisfiability import Satisfiability, solve, undecided
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, LyapcertError, OutOfTime
from lyapcert.core.result import Result, Verdict
from lyapcert.inputs import NetworkLike, PathLike, check_outputs, refuse_network
from lyapcert.session import Progress, keeping, session, verb


@dataclass(frozen=True)
class Row:
    """The answer to one instance: unsat, sat, timeout, unknown or error."""

    network: Path
    property: Path
    answer: str
    seconds: float = 0.0
    note: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Table(Result):
    """`proved` if every instance is unsat, `unknown` if one is undecided, and else `refuted`."""

    rows: tuple[Row, ...]

    def __str__(self) -> str:
        lines = (
            f"{r.answer:8}{r.seconds:7.2f} s  {r.network}  {r.property}  {r.note}"
            for r in self.rows
        )
        return "\n".join([*map(str.rstrip, lines), super().__str__()])


@verb
def vnnlib(
    network: NetworkLike,
    property: PathLike | None = None,
    *,
    result: PathLike | None = None,
    scheduler: Any = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Satisfiability | Table:
    """Decide a VNN-LIB `property` of `network`: `proved` is unsat and `refuted` is sat.

    Without a property, `network` is the path of an instances.csv, and all its rows are run.

    Args:
        result: A file to write: VNN-COMP's result, or the table as CSV.
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, to work on.
    """
    with session(timeout, threads, progress, scheduler) as budget:
        if property is not None:
            return _one(network, property, result, budget)
        if not isinstance(network, str | os.PathLike) or ".csv" not in Path(network).suffixes:
            raise InputError("Give a network and a VNN-LIB property, or one instances.csv.")
        return _many(network, result, budget)


def _one(
    network: NetworkLike, path: PathLike, result: PathLike | None, budget: Budget
) -> Satisfiability:
    check_outputs(
        result, inputs=(path, network) if isinstance(network, str | os.PathLike) else (path,)
    )
    text, found = "error\n", None
    try:
        refuse_network(path, "the VNN-LIB property")
        with budget.applied():
            asked = read_property(path)
            read = load_for_property(network, asked)
            # Only now are the files of external weights known, which not even "error" may replace.
            target, result = result, None
            check_outputs(target, inputs=(read,))
            result = target
            found = solve(read, asked, budget)
        witness = found.counterexample
        text = f"{found.answer}\n" + (
            assignment_text(asked, witness.x, witness.y) if witness else ""
        )
    except OutOfTime as cause:
        text, found = "timeout\n", undecided(str(cause)[0].lower() + str(cause)[1:-1], budget)
    finally:
        if result is not None:
            with keeping(found) if found else nullcontext():
                write_atomically(result, text)
    return found


def _many(path: PathLike, result: PathLike | None, budget: Budget) -> Table:
    instances = read_instances(path)
    check_outputs(result, inputs=(path, *(p for i in instances for p in (i.network, i.property))))
    rows = [Row(i.network, i.property, "timeout", note="it was not run") for i in instances]
    cluster = budget.cluster
    futures = [cluster.submit(_remotely, i, Path.cwd()) for i in instances] if cluster else []
    for index, instance in enumerate(instances):
        budget.progress(f"instance {index + 1} of {len(instances)}")
        while cluster and not (
            budget.expired or futures[index].done() or cluster.lost(futures[index])
        ):
            wait([futures[index]], 0.05)
        if cluster and not futures[index].cancel() and not cluster.lost(futures[index]):
            rows[index] = futures[index].result()
        elif not budget.expired:
            rows[index] = _row(
                instance, Budget(budget.deadline, budget.threads, interrupt=budget.interrupt)
            )
        if result is not None:
            write_atomically(
                result, table_text([[f.name for f in fields(Row)], *map(astuple, rows)])
            )
    counts = Counter(row.answer for row in rows)
    verdict = Verdict.REFUTED if "sat" in counts else Verdict.PROVED
    summary = ", ".join(f"{count} {answer}" for answer, count in counts.most_common()) + "."
    if verdict == Verdict.PROVED and (lacking := PARTIAL_LISTS.get(Path(path).name)):
        verdict = Verdict.UNKNOWN
        summary += f" This is no proof of stability: the exported list leaves out {lacking}."
    return Table(
        verdict=verdict if set(counts) <= {"sat", "unsat"} else Verdict.UNKNOWN,
        summary=summary,
        rows=tuple(rows),
    )


def _remotely(instance: Instance, folder: Path) -> Row:
    return _row(instance, Budget(), folder)


def _row(instance: Instance, budget: Budget, folder: Path = Path()) -> Row:
    network, asked = instance.network, instance.property
    try:
        found = verb(_one)(folder / network, folder / asked, None, budget.within(instance.timeout))
    except LyapcertError as error:
        return Row(network, asked, "error", note=str(error))
    return Row(network, asked, found.answer, round(found.seconds, 4), found.reason or "")
