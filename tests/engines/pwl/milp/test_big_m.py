import pytest

from lyapcert.core.budget import Budget
from lyapcert.core.errors import LyapcertError
from lyapcert.engines.pwl.milp import big_m as module
from tests.support.programs import needs_lirpa


@needs_lirpa
def test_the_default_uses_auto_lirpa_where_it_pays():
    names = [module.big_m("auto", units, Budget()).name for units in (50, 400, 2000, 60_000)]
    assert names == ["lp", "crown+lp", "crown", "interval"]


def test_without_auto_lirpa_the_default_works_and_its_methods_say_how_to_install_it(monkeypatch):
    monkeypatch.setattr(module, "find_spec", lambda name: name != "auto_LiRPA")
    assert [module.big_m("auto", n, Budget()).name for n in (400, 2000)] == ["lp", "interval"]
    with pytest.raises(LyapcertError, match="pip install --no-deps auto_LiRPA"):
        module.big_m("crown", 10, Budget())
