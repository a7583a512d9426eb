"""Looks at Zarr stores through other people's readers, and kills conversions."""

import collections
import itertools
import json
import os
import signal
import sys
import traceback
import warnings
import zipfile
from contextlib import contextmanager, suppress
from unittest import mock

import dask
import numpy as np
import pytest
import tensorstore
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.codecs import register_with_zarr
from gpuarrays.writing.staging import Attempt

register_with_zarr()  # A checkout that is not installed has no entry point for our codec.

SMALL = {"chunks": 32, "shards": "16 KiB"}
"""Options that give a small image several shards and chunks."""


def ome_of(group):
    return group.attrs.get("ome", group.attrs)


def read(path, **options):
    """The OME attributes and the levels, as zarr-python reads them."""
    group = zarr.open_group(str(path), mode="r", **options)
    ome = ome_of(group)
    return ome, [group[entry["path"]][...] for entry in ome["multiscales"][0]["datasets"]]


def by_tensorstore(path):
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec, read=True).result().read().result()


def write_array(path, metadata, key, values, *, by):
    """An array with just this metadata, of which TensorStore or zarr-python writes a part."""
    is_v3 = "codecs" in metadata
    if by == "tensorstore":
        spec = {"driver": "zarr3" if is_v3 else "zarr", "kvstore": f"file://{path}"}
        array = tensorstore.open(spec | {"metadata": metadata}, create=True).result()
    else:
        path.mkdir()
        kind = {"zarr_format": 3, "node_type": "array"} if is_v3 else {"zarr_format": 2}
        (path / ("zarr.json" if is_v3 else ".zarray")).write_text(json.dumps(metadata | kind))
        array = zarr.open_array(path)
    array[key] = values


def quads(level):
    """The four values under each pixel of the next level, along a new first axis."""
    padding = [(0, 0)] * (level.ndim - 2) + [(0, n % 2) for n in level.shape[-2:]]
    padded = np.pad(level, padding, mode="edge")
    return np.stack([padded[..., y::2, x::2] for y in (0, 1) for x in (0, 1)])


def check_means(levels):
    for fine, coarse in itertools.pairwise(levels):
        means = quads(fine).mean(axis=0, dtype="f8")
        if fine.dtype.kind == "f":
            assert_allclose(coarse, means, rtol=2 * np.finfo(fine.dtype).eps)
        else:
            assert_array_equal(coarse, np.rint(means))


def modes(level):
    commonest = [collections.Counter(q).most_common(1)[0][0] for q in quads(level).reshape(4, -1).T]
    return np.reshape(commonest, quads(level).shape[1:])


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def zipped(members, path, method=zipfile.ZIP_STORED, top="", *, zip64=False):
    """A zip file of a folder, or of the bytes for each name. ZIP64 makes the headers longer."""
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in (members if isinstance(members, dict) else contents(members)).items():
            with archive.open(top + name, "w", force_zip64=zip64) as member:
                member.write(data)
    return path


def opens(path, **options):
    with suppress(FileNotFoundError, zarr.errors.BaseZarrError):
        return zarr.open(str(path), mode="r", **options) is not None
    return False


def validate(public_data, path, schema):
    jsonschema, referencing = map(pytest.importorskip, ("jsonschema", "referencing"))
    v3 = (path / "zarr.json").exists()
    text = (path / ("zarr.json" if v3 else ".zattrs")).read_text()
    document = json.loads(text, parse_constant=pytest.fail)
    folder = public_data / "ngff-schemas" / ("0.5" if v3 else "0.4")
    schemas = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.schema")}
    dialect = referencing.jsonschema.DRAFT202012
    registry = referencing.Registry().with_resources(
        (each["$id"], dialect.create_resource(each)) for each in schemas.values()
    )
    validator = jsonschema.Draft202012Validator(schemas[schema], registry=registry)
    validator.validate(document["attributes"] if v3 else document)


def killed(work, watch, step):
    """Do `work` in a child that dies at a step, and return whether it got that far.

    `watch` arranges for its argument to be called before each change to the storage.
    """
    steps = itertools.count()

    def note():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            watch(note)
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def watch_files(note):
    changes = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}
    sys.addaudithook(lambda event, _: event in changes and note())


def watch_s3(s3, note):
    call = type(s3)._call_s3

    async def noting(self, method, *arguments, **named):
        if method.startswith(("put", "copy", "delete", "upload", "complete")):
            note()
        return await call(self, method, *arguments, **named)

    type(s3)._call_s3 = noting


@contextmanager
def stopping_after(shards):
    """A conversion that runs in here fails, with that many shards written."""
    put, written = Attempt.put, itertools.count()

    def put_or_fail(*arguments):
        if next(written) >= shards:
            raise ZeroDivisionError
        put(*arguments)

    with dask.config.set(scheduler="sync"), mock.patch.object(Attempt, "put", put_or_fail):
        yield


def interrupt(image, out, **options):
    with stopping_after(6), pytest.raises(ZeroDivisionError) as raised:
        ga.to_zarr(image, out, **options)
    assert "for a resume" in raised.value.__notes__[0]


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False)
