import sys

import numpy as np
import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.errors import LyapcertError
from lyapcert.engines.pwl.milp import big_m as module
from tests.support.programs import SQUARE, needs_lirpa, norm_network


@needs_lirpa
def test_the_default_uses_auto_lirpa_where_it_pays():
    names = [module.big_m("auto", units, Budget()).name for units in (50, 400, 2000, 60_000)]
    assert names == ["lp", "crown+lp", "crown", "interval"]


def test_without_auto_lirpa_the_default_works_and_its_methods_say_how_to_install_it(monkeypatch):
    monkeypatch.setattr(module, "find_spec", lambda name: name != "auto_LiRPA")
    assert [module.big_m("auto", n, Budget()).name for n in (400, 2000)] == ["lp", "interval"]
    with pytest.raises(LyapcertError, match="pip install --no-deps auto_LiRPA"):
        module.big_m("crown", 10, Budget())


@needs_lirpa
def test_a_package_that_breaks_on_import_is_passed_over_or_named(monkeypatch, tmp_path):
    (tmp_path / "auto_LiRPA.py").write_text("raise AttributeError('no torch.jit.script')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "auto_LiRPA", None)
    del sys.modules["auto_LiRPA"]
    assert module.big_m("auto", 400, Budget()).name == "lp"
    with pytest.raises(LyapcertError, match=r"no torch\.jit\.script.*--bounds lp"):
        module.big_m("crown", 10, Budget())


@needs_lirpa
def test_a_package_that_breaks_in_use_is_passed_over_or_named(monkeypatch, caplog):
    monkeypatch.setattr("lyapcert.adapters.lirpa.graph_bounds", lambda *_: 1 / 0)
    graph = norm_network(np.eye(2)).graph
    (found,) = module.big_m("auto", 2000, Budget()).bounder(graph, [SQUARE])
    assert found.upper[-1] == pytest.approx(2) and "ZeroDivisionError" in caplog.text
    with pytest.raises(LyapcertError, match="ZeroDivisionError"):
        module.big_m("crown", 10, Budget()).bounder(graph, [SQUARE])
