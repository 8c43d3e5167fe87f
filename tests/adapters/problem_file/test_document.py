import json

import pytest

from lyapcert.adapters.problem_file import document
from lyapcert.core.errors import InputError

DATA = {"time": "discrete", "modes": [{"A": [[0.5, 0], [-2, 1]]}], "eps2": 0.001}
TEXT = "time: discrete  # é\nmodes:\n  - A: [[0.5, 0], [-2, 1]]\neps2: 1e-3\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "system.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return document.read_document(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        f"---\n{TEXT}...\n",
        json.dumps(DATA, indent="\t"),
        json.dumps(DATA, separators=(",", ":")),
    ],
)
def test_every_way_of_saving_gives_the_same_data(read, content):
    assert read(content) == DATA


@pytest.mark.parametrize("text", ["1e-3", "1E3", "-1.5e+2", "+.5", "5.", "010", "9" * 30, "-0"])
def test_a_number_means_what_it_does_in_python(read, text):
    assert read(f"[{text}]") == [float(text)]


@pytest.mark.parametrize("text", ["1:30", "no", "2020-01-01", "0x10"])
def test_the_odd_scalars_of_yaml_1_1_stay_text(read, text):
    assert read(f"a: {text}") == {"a": text}


def test_anchors_and_merges_repeat_values(read):
    modes = read("- &first {A: &a [[1]], c: [2]}\n- {<<: *first, c: [3]}\n- {A: *a}")
    assert modes == [{"A": [[1]], "c": [2]}, {"A": [[1]], "c": [3]}, {"A": [[1]]}]


def chain(levels, width):
    links = [f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * width)}]" for i in range(levels)]
    return "\n".join(["a0: &a0 1", *links])


REFUSED = {
    "repeated key": ("eps1: 1\neps2: 1\neps1: 2", "line 3.*'eps1' appears twice"),
    "repeated JSON key": ('{"a": {"b": 1, "b": 2}}', "'b' appears twice"),
    "alias bomb": (chain(12, 10), "500,000 values"),
    "nesting": ("[" * 100 + "]" * 100, "nest 16 deep"),
    "endless nesting": ("[" * 1_000_000, "nest"),
    "invisible space": ("a:\xa01\nb: 2", r"\n.*a:\\xa01"),
    "nesting through aliases": (chain(20, 1), "nest 16 deep"),
    "cycle": ("&a [*a]", "alias must come after"),
    "tag": ("a: !!python/object/apply:print [1]", "tags are not read"),
    "list as key": ("[1]: 2", "plain name"),
    "tab": ("a:\n\t- 1", "line 2.*not tabs"),
    "open bracket": ("a: [1, 2\nb: 3", "line 2.*flow sequence at line 1"),
    "two documents": ("a: 1\n---\na: 2", "single document"),
    "other encoding": (TEXT.encode("latin-1"), "saved as UTF-8"),
    "size": ("#" * (document.MAX_BYTES + 1), "16 MiB"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, fault):
    content, message = REFUSED[fault]
    with pytest.raises(InputError, match=f"system.yaml.*{message}"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: cannot be read \(No such file"):
        document.read_document(tmp_path / "absent.yaml")
