import math
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import lyapcert
from lyapcert.core.budget import available_cores
from lyapcert.session import session, verb


def test_the_default_is_every_core_and_no_deadline():
    with session() as budget:
        assert (budget.threads, budget.remaining) == (available_cores(), math.inf)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("timeout", 0),
        ("timeout", math.nan),
        ("timeout", "5"),
        ("threads", 0),
        ("threads", 1.5),
        ("progress", True),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(lyapcert.InputError, match=name), session(**{name: value}):
        pass


def test_ctrl_c_first_expires_the_budget_and_then_raises():
    before = signal.getsignal(signal.SIGINT)
    with session() as budget:
        signal.raise_signal(signal.SIGINT)
        assert (budget.expired, budget.reason) == (True, "it was interrupted")
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is before


def test_a_session_opens_outside_the_main_thread():
    def remaining():
        with session(timeout=1000) as budget:
            return budget.remaining

    with ThreadPoolExecutor(1) as pool:
        assert 0 < pool.submit(remaining).result() <= 1000


def test_blas_threads_are_limited_and_restored():
    def counts():
        return [pool["num_threads"] for pool in threadpool_info()]

    with threadpool_limits(2):
        before = counts()
        with session(threads=1):
            assert set(counts()) == {1}
        assert counts() == before


def test_a_verb_stamps_its_result():
    assert verb(lambda: lyapcert.Result(verdict="proved", summary=""))().seconds > 0


def test_a_missing_optional_package_gets_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "gurobipy", None)
    with pytest.raises(lyapcert.LyapcertError, match="pip install gurobipy"):
        verb(__import__)("gurobipy")
    with pytest.raises(ModuleNotFoundError):
        verb(__import__)("a_package_that_is_not_optional")
