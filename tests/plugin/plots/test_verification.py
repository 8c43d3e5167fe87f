import numpy as np
import pytest
from matplotlib.figure import Figure

from lyapcert import InputError, Problem
from lyapcert.core.builder import Builder
from lyapcert.core.network import Network
from lyapcert.plots.verification import plot_verification


def one_norm(states, name="V.onnx"):
    builder = Builder(states)
    magnitudes = builder.affine(builder.input, np.eye(states), left=-1.0)
    return Network(builder.finish(builder.affine(magnitudes, np.ones((1, states)))), name)


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Return the state-space axes of a plot and its artists by label, without rendering."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def draw(problem, witness=None):
        plot_verification(tmp_path / "plot.png", problem, one_norm(problem.states), witness)
        axes = figures[-1].axes[0]
        return axes, {artist.get_label(): artist for artist in axes.get_children()}

    return draw


def test_curves_lie_where_they_belong(draw):
    modes = [{"A": np.eye(2) / 2, "P": [[side, -2 * side]]} for side in (1, -1)]
    _, artists = draw(Problem(time="discrete", modes=modes, region={"lower": -1, "upper": 1}))

    def points(label):
        return np.vstack(artists[label].get_segments())

    assert points("mode boundaries") @ [1, -2] == pytest.approx(0, abs=1e-9)
    assert np.abs(points("pieces of V")).min(1) == pytest.approx(0, abs=1e-9)
    assert np.abs(points("region")).max(1) == pytest.approx(1, abs=0.01)
    assert all(np.ptp(np.abs(c).sum(1)) < 0.01 for c in artists["level sets of V"].get_segments())
    assert "a condition fails (sampled)" not in artists


def test_more_states_are_sliced_through_the_counterexample(draw):
    axes, artists = draw(Problem(time="discrete", modes=[{"A": 1e200 * np.eye(3)}]), [1, 0.25, -2])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("$x_{1}$", "$x_{3}$")
    assert "$x_{2}$ = 0.25" in axes.get_title()
    assert artists["counterexample"].get_xydata().tolist() == [[1, -2]]
    assert "a condition fails (sampled)" in artists


def test_one_state_is_plotted_against_v_and_zoomed_to_a_close_counterexample(draw):
    problem = Problem(time="discrete", modes=[{"A": [[2]]}], region={"lower": -1, "upper": 1})
    axes, artists = draw(problem, [-1e-6])
    assert artists["counterexample"].get_xydata().tolist() == [[-1e-6, 1e-6]]
    assert axes.get_xlim() == pytest.approx((-1.5e-6, 1.5e-6))


@pytest.mark.parametrize(("name", "magic"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_the_suffix_picks_the_format_and_a_name_is_not_mathematics(tmp_path, name, magic):
    problem = Problem(time="discrete", modes=[{"A": np.zeros((2, 2))}])
    plot_verification(tmp_path / name, problem, one_norm(2, r"$\bad{$.onnx"))
    assert (tmp_path / name).read_bytes().startswith(magic)


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.png"):
        plot_verification(
            tmp_path / "a", Problem(time="discrete", modes=[{"A": [[0]]}]), one_norm(1)
        )
