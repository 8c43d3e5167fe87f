import base64
import json
import shutil
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert.adapters.certificate_file import read_certificate, write_certificate
from lyapcert.checker import Rejected, check_proof
from lyapcert.cli import main
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Step
from tests.support.certificates import (
    HEXAGON,
    drifting,
    octagons,
    saturated,
    slivers,
    small_steps,
    switched,
    with_cover,
)
from tests.support.models import mlp_model, norm_model, saved
from tests.support.searches import long_proof
from tests.support.sketches import Sketch

EXAMPLES = Path(__file__).parents[3] / "examples"
STORED = Path(__file__).parents[2] / "data"
SYSTEM, V = EXAMPLES / "system.yaml", EXAMPLES / "V.onnx"


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--threads", "1"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "proof.cert"


@pytest.fixture
def written(path):
    result = run("verify", SYSTEM, V, "--certificate", path, "--json")
    assert json.loads(result.stdout)["certificate"] == str(path)
    return path


def test_the_command_states_the_theorem(written):
    result = run("check", SYSTEM, V, written)
    assert result.exit_code == 0
    assert "dV(x) <= -0.1 V(x) at every state." in result.stdout


def test_a_dropped_leaf_is_rejected_and_refutes_nothing(written):
    certificate = read_certificate(written)
    cone = certificate.covers[-1].cone
    longest = max(cone.faces, key=len)
    for leaf in np.flatnonzero(longest == Step.BOUND):
        faces = tuple(np.delete(face, leaf) if face is longest else face for face in cone.faces)
        write_certificate(with_cover(certificate, -1, cone=replace(cone, faces=faces)), written)
        result = run("check", SYSTEM, V, written, "--json")
        assert (result.exit_code, json.loads(result.stdout)["rejected"]) == (3, True)
    assert "lacks a leaf" in result.stdout


def test_a_changed_weight_a_changed_eps2_and_a_truncated_file_are_rejected(path):
    problem, model = switched()
    lyapcert.verify(problem, model, certificate=path)
    with pytest.raises(lyapcert.InputError, match="another network"):
        lyapcert.check(problem, norm_model(np.nextafter(HEXAGON, 2)), path)
    with pytest.raises(lyapcert.InputError, match="another problem"):
        lyapcert.check(problem.replace(eps2=0.09), model, path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eps2": 0.9}))
    assert lyapcert.check(problem, model, path).reason.startswith("decrease under mode 0")
    path.write_bytes(path.read_bytes()[:-9])
    result = run("check", SYSTEM, V, path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "damaged" in result.stderr


def test_a_timeout_is_unknown_but_no_rejection(written):
    result = lyapcert.check(SYSTEM, V, written, timeout=1e-9)
    assert (result.verdict, result.rejected) == ("unknown", False)


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {"engine": "milp"}),
        ({}, {"best_rate": True}),
        ({"eps1": None, "eps2": None}, {}),
        ({"eps2": None}, {"best_rate": True}),
    ],
)
def test_verify_certifies_the_best_constants_that_it_reports(keys, options, path):
    case = switched(**keys)
    result = lyapcert.verify(*case, certificate=path, threads=1, **options)
    checked = lyapcert.check(*case, path)
    assert checked.verdict == "proved"
    assert checked.eps1 == result.eps1
    assert checked.eps2 == (result.rate.lower if result.rate else result.eps2)


def test_attraction_certifies_its_set(path):
    case = saturated(reach=8)
    result = lyapcert.attraction(*case, certificate=path, threads=1)
    checked = lyapcert.check(*case, path)
    assert (checked.verdict, checked.level) == ("proved", result.level)
    assert checked.residual == result.residual > 0
    assert checked.to_json()["box"] == result.to_json()["box"]


def test_synthesize_certifies_the_file_that_it_writes(path, tmp_path):
    output = tmp_path / "found.onnx"
    assert run("synthesize", SYSTEM, "-o", output, "--certificate", path).exit_code == 0
    assert run("check", SYSTEM, output, path).exit_code == 0


def test_finetune_certifies_the_tuned_controller_and_not_the_original(path, tmp_path):
    problem, model = saturated(reach=0.25)
    weak = mlp_model([[[-0.0625, 0]]], [[0.00625]], dtype=np.float32)
    problem = problem.replace(controller={"onnx": weak, "lower": [-0.4], "upper": [0.5]})
    files = {"output": tmp_path / "V.onnx", "controller_out": tmp_path / "policy.onnx"}
    result = lyapcert.finetune(problem, model, certificate=path, threads=1, **files)
    controller = {"onnx": files["controller_out"], "lower": [-0.4], "upper": [0.5]}
    assert result.certificate == path
    tuned = problem.replace(controller=controller)
    assert lyapcert.check(tuned, files["output"], path).verdict == "proved"
    with pytest.raises(lyapcert.InputError, match="another problem"):
        lyapcert.check(problem, files["output"], path)


def test_nothing_is_written_without_a_proof(path):
    result = run("verify", SYSTEM, EXAMPLES / "V_flawed.onnx", "--certificate", path)
    assert result.exit_code == 1
    assert "No certificate was written" in result.stdout
    assert not path.exists()


@pytest.mark.parametrize("verb", [lyapcert.verify, lyapcert.attraction, lyapcert.finetune])
def test_an_input_is_never_the_certificate(verb, tmp_path):
    problem, model = switched()
    network = saved(model, tmp_path / "V.onnx")
    with pytest.raises(lyapcert.InputError, match="also an input"):
        verb(problem, network, certificate=network)


def test_batch_normalization_is_accepted(path):
    s = Sketch((1, 2))
    normal = s.BatchNormalization("x", [1.0, 1.0], [0.0, 0.0], [0.0, 0.0], [2.0, 3.0])
    model = s.model(s.MatMul(s.Abs(normal), np.ones((2, 1))))
    problem = switched(eps2=0.01)[0]
    lyapcert.verify(problem, model, certificate=path)
    assert lyapcert.check(problem, model, path).verdict == "proved"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eps1": 0.58}))
    assert lyapcert.check(problem, model, path).reason.startswith("positivity")


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("attraction", saturated(reach=8)),
        ("flow", saturated("continuous", reach=8)),
        ("global", switched("continuous")),
        ("recentred", saturated()),
        ("secants", small_steps()),
        ("shares", octagons()),
        ("slivers", slivers()),
    ],
)
def test_certificates_of_version_1_still_check(name, case):
    """Release 0.1 wrote the stored files, which are never to be written again."""
    assert lyapcert.check(*case, STORED / f"version1-{name}.cert").verdict == "proved"


def test_a_certificate_of_version_1_for_a_drifting_plant_is_rejected():
    result = lyapcert.check(*drifting(), STORED / "version1-drift.cert")
    assert result.rejected and "end only within" in result.reason


def test_a_certificate_that_ignored_the_disturbance_is_refused():
    problem, model = saturated(disturbance={"lower": -0.1, "upper": 0.1})
    with pytest.raises(lyapcert.InputError, match="another problem"):
        lyapcert.check(problem, model, STORED / "version1-recentred.cert")


def test_a_checkpoint_of_version_1_is_taken_up(tmp_path):
    checkpoint = shutil.copy(STORED / "version1.checkpoint", tmp_path)
    resumed = lyapcert.verify(*long_proof(), checkpoint=checkpoint, threads=1)
    assert resumed.verdict == "proved"
    assert resumed.nodes < 0.7 * lyapcert.verify(*long_proof(), threads=1).nodes


def test_progress_counts_up_to_a_known_total_on_any_number_of_threads(path):
    lyapcert.verify(*long_proof(), certificate=path)
    problem, network = long_proof()[0], lyapcert.inputs.load_network(long_proof()[1])
    lines, certificate = [], read_certificate(path)
    checked = check_proof(problem, network, certificate, Budget(threads=3, progress=lines.append))
    counts = np.array([line.replace(",", "").split()[:3:2] for line in lines], int)
    assert (counts[:, 1] == checked.leaves).all() and counts[-1, 0] == checked.leaves
    assert len(counts) > 3 and (np.diff(counts[:, 0]) >= 0).all()
    with pytest.raises(Rejected):
        check_proof(problem, network, replace(certificate, eps2=0.3), Budget(threads=3))


def test_checking_loads_no_solver_compiler_or_search(written):
    script = (
        "import atexit, sys, lyapcert.cli;"
        "atexit.register(lambda: print(*sys.modules));"
        "lyapcert.cli.main()"
    )
    command = [sys.executable, "-c", script, "check", SYSTEM, V, written]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    barred = ("numba", "llvmlite", "highspy", "gurobipy", "clarabel", "scs", "scipy.optimize")
    barred += ("torch", "lyapcert.analyses", "lyapcert.encoders", "lyapcert.engines.")
    assert "lyapcert.checker" in modules
    assert [name for name in modules if name.startswith(barred)] == []


def _places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from _places(value)


def mutated(rng, content):
    """Change one byte, one value of the JSON, or one bit of a tree."""
    if rng.random() < 0.25:
        at = rng.integers(len(content))
        return content[:at] + rng.bytes(rng.integers(2)) + content[at + 1 :]
    document = json.loads(content)
    places = list(_places(document))
    (node, key), (other, name) = (places[i] for i in rng.integers(len(places), size=2))
    old = node[key]
    values = [None, True, 0, -1, 1e308, -1e308, 5e-324, 10**400, "", [], {}, [[1]]]
    values += 4 * [json.loads(json.dumps(other[name]))]
    values += 8 * [old * rng.choice([0.5, 2, -1]) if isinstance(old, float) else old]
    if isinstance(old, str) and old.startswith("eF"):
        words = np.frombuffer(zlib.decompress(base64.b64decode(old)), "<u4").copy()
        words[rng.integers(len(words))] ^= 1 << rng.integers(10)
        values += 40 * [base64.b64encode(zlib.compress(words.tobytes())).decode()]
    values += 4 * [old[::-1] if isinstance(old, list) else old]
    node[key] = values[rng.integers(len(values))]
    if rng.random() < 0.2:
        del node[key]
    return json.dumps(document).encode()


def test_no_mutation_crashes_or_proves_a_false_claim(path):
    problem, model = saturated(reach=8)
    result = lyapcert.attraction(problem, model, certificate=path, threads=1)
    network, rng, outcomes = lyapcert.inputs.load_network(model), np.random.default_rng(0), set()
    false = json.loads(path.read_bytes())
    false["sublevel"]["level"] = 3 * result.upper
    for _ in range(100):
        path.write_bytes(mutated(rng, json.dumps(false).encode()))
        try:
            checked = lyapcert.check(problem, network, path)
        except lyapcert.InputError:
            outcomes.add("refused")
            continue
        outcomes.add(checked.verdict)
        assert checked.rejected or checked.level < result.upper
    assert outcomes >= {"refused", "unknown"}
