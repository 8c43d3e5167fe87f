import json

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from matplotlib.image import imread

import lyapcert
from lyapcert import InputError, Problem
from lyapcert.cli import main
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.network import Network
from lyapcert.plots.stability import Request, Scene, plot_stability
from tests.support.loops import random_loop
from tests.support.models import norm_model, saved


def one_norm(states, name="V.onnx"):
    builder = Builder(states)
    magnitudes = builder.affine(builder.input, np.eye(states), left=-1.0)
    return Network(builder.finish(builder.affine(magnitudes, np.ones((1, states)))), name)


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Return the state-space axes of a plot and its artists by label, without rendering."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def draw(problem, witness=None, slice=None, **proved):
        x = None if witness is None else np.array(witness)
        scene = Scene(problem, one_norm(problem.states), counterexample=x, **proved)
        plot_stability(Request.of(tmp_path / "plot.png", slice, problem), scene, Budget())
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
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("x1", "x3")
    assert "x2 = 0.25" in axes.get_title()
    assert artists["counterexample"].get_xydata().tolist() == [[1, -2]]
    assert "a condition fails (sampled)" in artists


def test_one_state_is_plotted_against_v_and_zoomed_to_a_close_counterexample(draw):
    problem = Problem(time="discrete", modes=[{"A": [[2]]}], region={"lower": -1, "upper": 1})
    axes, artists = draw(problem, [-1e-6])
    assert artists["counterexample"].get_xydata().tolist() == [[-1e-6, 1e-6]]
    assert axes.get_xlim() == pytest.approx((-1.5e-6, 1.5e-6))


@pytest.mark.parametrize(("name", "magic"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml")])
def test_the_suffix_picks_the_format_and_a_name_is_not_mathematics(tmp_path, name, magic):
    problem = Problem(time="discrete", modes=[{"A": np.zeros((2, 2))}], state_names=["a", "b"])
    lyapcert.verify(problem, one_norm(2, r"$\bad{$.onnx"), plot=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"plot": "a"}, r"\.png"),
        ({"slice": "x1,x2"}, "--plot"),
        *(
            ({"plot": "a.png", "slice": bad}, "two states of x1, x2, x3")
            for bad in ("x1", "x1,x1", "x1,y", "x1,x2,x3=nan", "x1,x2,x2=1", 3, (0, 1))
        ),
    ],
)
def test_a_bad_request_is_refused(keywords, message):
    problem = Problem(time="discrete", modes=[{"A": np.zeros((3, 3))}])
    with pytest.raises(InputError, match=message):
        lyapcert.verify(problem, one_norm(3), **keywords)


def bistable(*others):
    """The basin is |a| < 1, and the states beyond it run out of the region."""
    dynamics = {"a": "a^3 - a"} | {name: f"-0.1*{name}" for name in others}
    return Problem(time="continuous", dynamics=dynamics, region={"lower": -2, "upper": 2})


def test_the_basin_is_simulated_and_each_run_arrives_or_is_marked(draw):
    problem = bistable("b")
    axes, artists = draw(problem, level=0.5, box=problem.region)
    basin = axes.collections[0].get_paths()[0].vertices
    assert np.abs(basin).max(0) == pytest.approx([1, 2], abs=0.05)
    assert {"simulated basin (estimate)", "leaves the region"} <= artists.keys()
    for line in axes.lines:
        points = line.get_xydata()[np.isfinite(line.get_xydata()).all(1)]
        if line.get_label() == "trajectories":
            assert np.abs(points[-1]).max() < 0.02
        elif line.get_label() == "leaves the region":
            assert abs(points[0, 0]) > 1 and abs(points[-1, 0]) > 2


def test_every_pair_of_states_is_shown_unless_a_slice_is_chosen(draw):
    problem = bistable("b", "c")
    axes, _ = draw(problem)
    assert [(a.get_xlabel(), a.get_ylabel()) for a in axes.figure.axes[:3]] == [
        ("", "b"),
        ("a", "c"),
        ("b", ""),
    ]
    axes, _ = draw(problem, slice="c, a, b=0.5")
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("c", "a") and "b = 0.5" in axes.get_title()


def green_share(path):
    red, green, blue = np.moveaxis(imread(path)[..., :3], -1, 0)
    return ((green > red + 0.1) & (green > blue)).mean()


@pytest.mark.parametrize(("states", "time"), [(1, "discrete"), (3, "continuous")])
def test_the_proved_set_is_tinted(tmp_path, states, time):
    loop = random_loop(0, states, time)
    lyapcert.attraction(loop.problem, loop.model, plot=tmp_path / "set.png")
    assert green_share(tmp_path / "set.png") > 0.02


def test_the_command_gives_the_level_and_a_picture(tmp_path):
    problem, model = tmp_path / "p.yaml", saved(norm_model(np.eye(2)), tmp_path / "V.onnx")
    problem.write_text(
        "time: discrete\nmodes: [{A: [[0.5, 0], [0, 0.5]]}]\nregion: {lower: -1, upper: 1}"
    )
    line = ["attraction", str(problem), str(model), "--json", "--plot"]
    answer = json.loads(CliRunner().invoke(main, [*line, str(tmp_path / "set.png")]).stdout)
    assert 2 <= answer["level"] < 2.1 and answer["box"]["upper"] == [1, 1]
    assert green_share(tmp_path / "set.png") > 0.2
    assert CliRunner().invoke(main, [*line, str(tmp_path / "set.txt")]).exit_code == 2
