import itertools
import os
import signal

import pytest
from distributed import Client, LocalCluster, get_task_stream

import lyapcert
from lyapcert.engines.search import rounds
from tests.support.models import mlp_model
from tests.support.properties import boxed, instance
from tests.support.searches import long_proof

# Dask leaves the sockets of a killed worker for the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 100}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL) as cluster,
        Client(cluster) as client,
    ):
        yield client


def at_report(number, action):
    count = itertools.count(1)
    return lambda _: next(count) == number and action()


def test_workers_give_the_answers_of_one_machine(client):
    for eps2 in (0.01, 0.3):
        here = lyapcert.verify(*long_proof(eps2))
        there = lyapcert.verify(*long_proof(eps2), scheduler=client.scheduler.address)
        assert (there.verdict, there.nodes, there.summary) == (
            here.verdict,
            here.nodes,
            here.summary,
        )
    assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 4


def test_the_part_of_a_killed_worker_is_redone(client):
    victim = next(iter(client.run(os.getpid).values()))
    kill = at_report(1, lambda: os.kill(victim, signal.SIGKILL))
    result = lyapcert.verify(*long_proof(), scheduler=client, progress=kill)
    assert victim not in client.run(os.getpid).values()
    assert (result.verdict, result.nodes) == ("proved", lyapcert.verify(*long_proof()).nodes)


def test_work_goes_on_here_when_the_client_is_closed(client):
    other = Client(client.scheduler.address, set_as_default=False)
    result = lyapcert.verify(
        *long_proof(), scheduler=other, progress=at_report(1, other.close), timeout=60
    )
    assert "the work went on here" in result.summary
    assert (result.verdict, result.nodes) == ("proved", lyapcert.verify(*long_proof()).nodes)


def test_a_closed_client_is_bad_input(client):
    with Client(client.scheduler.address, set_as_default=False) as other:
        pass
    with pytest.raises(lyapcert.InputError, match="client is closed"):
        lyapcert.verify(*long_proof(), scheduler=other)


def test_work_goes_on_here_when_the_last_worker_is_gone():
    options = {"n_workers": 1, "processes": False, "protocol": "tcp://", **LOCAL}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as only:
        leave = at_report(1, lambda: cluster.scale(0))
        result = lyapcert.verify(*long_proof(), scheduler=only, progress=leave, timeout=60)
    assert result.verdict == "proved" and "The last Dask worker died" in result.summary


def test_an_address_that_is_no_schedulers_is_bad_input():
    with pytest.raises(lyapcert.InputError, match="No Dask scheduler answers"):
        lyapcert.verify(*long_proof(), scheduler="nonsense://127.0.0.1")


def test_a_list_of_instances_is_spread_over_the_workers(client, tmp_path):
    for name, goal in (("a", "(>= Y_0 2)"), ("b", "(>= Y_0 0)")):
        instance(tmp_path, mlp_model([[[1.0]]]), boxed(1, 1, goal), name)
    (tmp_path / "instances.csv").write_text("a.onnx,a.vnnlib,60\nb.onnx,b.vnnlib,60\n")
    with get_task_stream(client) as stream:
        table = lyapcert.vnnlib(tmp_path / "instances.csv", scheduler=client)
    assert [row.answer for row in table.rows] == ["unsat", "sat"] and len(stream.data) == 2


def test_a_proof_from_the_workers_has_a_certificate_that_checks(client, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_FIRST_EFFORT", 1e4)
    problem, model = long_proof(states=4)
    with get_task_stream(client) as stream:
        lyapcert.verify(problem, model, scheduler=client, certificate=tmp_path / "proof")
    assert len(stream.data) > 16
    assert lyapcert.check(problem, model, tmp_path / "proof").verdict == "proved"
