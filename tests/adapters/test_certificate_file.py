import base64
import json
import zlib
from dataclasses import asdict, replace

import numpy as np
import pytest

from lyapcert import InputError
from lyapcert.adapters import certificate_file
from lyapcert.adapters.certificate_file import read_certificate, write_certificate
from lyapcert.core.certificate import Sublevel
from tests.support.certificates import certified, saturated


@pytest.fixture(scope="module")
def certificate():
    problem, model = saturated()
    return replace(certified(problem, model)[1], sublevel=Sublevel(problem.region, 1 / 3))


@pytest.fixture
def path(certificate, tmp_path):
    write_certificate(certificate, tmp_path / "proof.cert")
    return tmp_path / "proof.cert"


def packed(data):
    return base64.b64encode(zlib.compress(data)).decode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_number_survives_saving_and_reformatting(certificate, path, encoding):
    text = json.dumps(json.loads(path.read_bytes()), indent=1, sort_keys=True)
    path.write_text(text, encoding, newline="\r\n")
    np.testing.assert_equal(asdict(read_certificate(path)), asdict(certificate))


def test_a_truncated_file_is_refused(path):
    content = path.read_bytes().rstrip()
    for length in range(len(content) - 1, -1, -17):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"proof\.cert: not a certificate"):
            read_certificate(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"version": True}, "version"),
        ({"format": "onnx"}, "format"),
        ({"eps2": 0}, "eps2"),
        ({"eps2": float("nan")}, "eps2"),
        ({"eps1": "1"}, "eps1"),
        ({"comment": ""}, "comment"),
    ],
)
def test_a_faulty_key_is_named(path, changes, message):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        read_certificate(path)


@pytest.mark.parametrize(
    "tree", ["", "not base64", packed(b"odd"), packed(bytes(8))[:-4], "AAAA", "é"]
)
def test_a_damaged_tree_is_refused(path, tree):
    document = json.loads(path.read_text())
    document["covers"][0]["cone"]["faces"][0] = tree
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="damaged"):
        read_certificate(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[" * 100_000, "nests too deeply"),
        (b"[" + b"[]," * 2**20 + b"0]", "at most"),
        (b'{"version": ' + b"1" * 100_000 + b"}", "not a certificate"),
        (b"\x08\x08\x12\xff", "not a certificate"),
        (b"[]", "top level"),
    ],
    ids=["deep", "many", "digits", "binary", "list"],
)
def test_other_files_are_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_certificate(path)


def test_the_limit_on_words_is_shared_by_all_trees(certificate, path, monkeypatch):
    words = sum(len(tree) for cover in certificate.covers for tree in cover.trees)
    monkeypatch.setattr(certificate_file, "MAX_WORDS", words)
    read_certificate(path)
    monkeypatch.setattr(certificate_file, "MAX_WORDS", words - 1)
    with pytest.raises(InputError, match="more than"):
        read_certificate(path)
    with pytest.raises(InputError, match="too many"):
        write_certificate(certificate, path)


def test_a_huge_file_is_refused(path):
    with path.open("ab") as stream:
        stream.truncate(2**36)
    with pytest.raises(InputError, match="at most 64 MiB"):
        read_certificate(path)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "none"):
        with pytest.raises(InputError, match="cannot be read"):
            read_certificate(path)
