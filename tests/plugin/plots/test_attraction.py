import json

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.image import imread

import lyapcert
from lyapcert.cli import main
from tests.support.loops import random_loop
from tests.support.models import norm_model, saved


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
