"""Certificates as JSON, with each tree compressed."""

import base64
import json
import math
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lyapcert.adapters.files import PathLike, write_atomically
from lyapcert.adapters.onnx import model_from_graph, read_network
from lyapcert.core.arrays import Floats
from lyapcert.core.certificate import (
    Certificate,
    Condition,
    ConeHint,
    Cover,
    InnerCertificate,
    NeighbourhoodHint,
    Slab,
    Sublevel,
    Tree,
)
from lyapcert.core.errors import InputError
from lyapcert.core.sets import Box

FORMAT, VERSION = "lyapcert-certificate", 2
MAX_BYTES = 2**26
MAX_WORDS = 2**25
"""The most words in all the trees of a file."""
MAX_ITEMS = 2**20
"""The most JSON values in a file, counted by their commas and opening brackets."""

_WORD = np.dtype("<u4")
_REMEDY = "Write it again with --certificate."
_QUICKLY = Field(fail_fast=True)
_Positive = Annotated[float, Field(gt=0)]
_Size = Annotated[float, Field(ge=0)]
_Vector = Annotated[list[float], _QUICKLY]


class _Keys(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Header(_Keys, extra="ignore"):
    format: Literal["lyapcert-certificate"]
    version: int


class _Box(_Keys):
    lower: _Vector
    upper: _Vector

    @property
    def box(self) -> Box:
        return Box(np.array(self.lower), np.array(self.upper))


class _Sublevel(_Box):
    level: _Positive


class _Slab(_Box):
    tree: str
    basis: _Vector | None = None


class _Cone(_Keys):
    basis: _Vector
    faces: Annotated[list[str], _QUICKLY]
    shares: _Vector


class _Neighbourhood(_Keys):
    reach: _Vector
    core: _Size


class _Cover(_Keys):
    condition: Condition
    mode: int | None
    wall: int | None
    secant: bool
    slabs: Annotated[list[_Slab], _QUICKLY]
    cone: _Cone | None
    neighbourhood: _Neighbourhood | None = None


class _Claim(_Keys):
    """The defaults are for version 1, which lacks those keys."""

    problem: str
    network: str
    eps1: _Positive | None
    eps2: _Positive
    sublevel: _Sublevel | None
    misses: _Vector | None
    covers: Annotated[list[_Cover], _QUICKLY]
    degree: Literal[1, 2] = 1
    throughout: bool = False
    floor: _Size = 0.0
    radius: _Size | None = None
    widening: _Size = 0.0
    avoids: bool = False
    initial: bool = False


class _Inner(_Claim):
    onnx: str


class _Document(_Header, _Claim, extra="forbid"):
    inner: _Inner | None = None


def write_certificate(certificate: Certificate, path: PathLike) -> None:
    """Write `certificate` atomically, unless `read_certificate` would refuse its size."""
    document = {"format": FORMAT, "version": VERSION, **_claim_keys(certificate), "inner": None}
    if (inner := certificate.inner) is not None:
        model = model_from_graph(inner.network.graph).SerializeToString()
        document["inner"] = {**_claim_keys(inner.certificate), "onnx": _text(model)}
    content = json.dumps(document, allow_nan=False).encode() + b"\n"
    words = sum(map(len, certificate.trees))
    if words > MAX_WORDS or _too_large(content):
        raise InputError(
            f"{path}: the claim is proved, but in {words:,} steps, too many for a certificate. A "
            "smaller eps1 or eps2 gives a shorter proof."
        )
    write_atomically(path, content)


def _claim_keys(certificate: Certificate) -> dict[str, Any]:
    sublevel, misses = certificate.sublevel, certificate.misses
    return {name: getattr(certificate, name) for name in _Claim.model_fields} | {
        "sublevel": sublevel and {**_box_keys(sublevel.box), "level": sublevel.level},
        "misses": None if misses is None else sorted(misses),
        "covers": [_cover_keys(cover) for cover in certificate.covers],
    }


def _cover_keys(cover: Cover) -> dict[str, Any]:
    slabs = [
        {**_box_keys(slab.box), "tree": _packed(slab.tree)}
        | ({} if slab.basis is None else {"basis": slab.basis.ravel().tolist()})
        for slab in cover.slabs
    ]
    cone = cover.cone and {
        "basis": cover.cone.basis.ravel().tolist(),
        "faces": [_packed(tree) for tree in cover.cone.faces],
        "shares": cover.cone.shares.ravel().tolist(),
    }
    near = cover.neighbourhood
    neighbourhood = near and {"reach": near.reach.tolist(), "core": near.core}
    return {**vars(cover), "slabs": slabs, "cone": cone, "neighbourhood": neighbourhood}


def _box_keys(box: Box) -> dict[str, list[float]]:
    return {"lower": box.lower.tolist(), "upper": box.upper.tolist()}


def _packed(tree: Tree) -> str:
    return _text(zlib.compress(tree.astype(_WORD).tobytes(), 3))


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _too_large(content: bytes) -> bool:
    return len(content) > MAX_BYTES or sum(map(content.count, b",[{")) > MAX_ITEMS


def read_certificate(path: PathLike) -> Certificate:
    """Read a certificate of any version up to this one. Only its form is checked here."""
    try:
        with Path(path).open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    if _too_large(content):
        raise InputError(
            f"{path}: a certificate holds at most {MAX_BYTES >> 20} MiB and {MAX_ITEMS:,} values."
        )
    try:
        document = json.loads(content)
        version = _Header.model_validate(document).version
        if not 1 <= version <= VERSION:
            raise InputError(
                f"{path}: this certificate has version {version}, and this lyapcert reads up "
                f"to version {VERSION}. Upgrade lyapcert."
            )
        return _certificate(_Document.model_validate(document))
    except InputError:
        raise
    except ValidationError as faults:
        fault = faults.errors(include_url=False)[0]
        where = ".".join(map(str, fault["loc"])) or "the top level"
        cause = f"{where!r:.80}: {fault['msg']}"
    except RecursionError:
        cause = "it nests too deeply"
    except (ValueError, zlib.error, DecodeError) as error:
        cause = str(error)
    raise InputError(f"{path}: not a certificate, or a damaged one ({cause}). {_REMEDY}")


def _square(entries: list[float]) -> Floats:
    return np.reshape(entries, (math.isqrt(len(entries)),) * 2)


def _certificate(document: _Document) -> Certificate:
    room = MAX_WORDS

    def unpacked(text: str) -> Tree:
        nonlocal room
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(text, validate=True), _WORD.itemsize * room + 1)
        if len(data) > _WORD.itemsize * room:
            raise ValueError(f"its trees hold more than {MAX_WORDS:,} words")
        if not inflater.eof or inflater.unused_data:
            raise ValueError("a tree's data does not end where it should")
        room -= len(data) // _WORD.itemsize
        return np.frombuffer(data, _WORD)

    def cover(keys: _Cover) -> Cover:
        slabs = tuple(
            Slab(slab.box, unpacked(slab.tree), _square(slab.basis) if slab.basis else None)
            for slab in keys.slabs
        )
        cone = None
        if keys.cone is not None:
            basis = _square(keys.cone.basis)
            cone = ConeHint(
                basis, tuple(map(unpacked, keys.cone.faces)), np.array(keys.cone.shares)
            )
        near = keys.neighbourhood
        neighbourhood = NeighbourhoodHint(np.array(near.reach), near.core) if near else None
        return Cover(keys.condition, keys.mode, keys.wall, keys.secant, slabs, cone, neighbourhood)

    def claim(keys: _Claim, inner: InnerCertificate | None = None) -> Certificate:
        parts: dict[str, Any] = {name: getattr(keys, name) for name in _Claim.model_fields} | {
            "sublevel": keys.sublevel and Sublevel(keys.sublevel.box, keys.sublevel.level),
            "misses": None if keys.misses is None else frozenset(keys.misses),
            "covers": tuple(map(cover, keys.covers)),
        }
        return Certificate(**parts, inner=inner)

    if document.inner is None:
        return claim(document)
    model = onnx.load_from_string(base64.b64decode(document.inner.onnx, validate=True))
    network = read_network(model, name="the certificate's inner function")
    return claim(document, InnerCertificate(network, claim(document.inner)))
