"""What each release stored still opens, and the names in its manual still exist."""

import hashlib
import inspect
import json
import pkgutil
import re
import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import typer
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.errors import CorruptTileError, DestinationExistsError, ResumeError
from gpuarrays.writing.staging import digest as digest_of
from tests.support import zarrs
from tests.support.files import digest

RELEASES = sorted((Path(__file__).parents[1] / "released").iterdir())
IN_PARTIALS = (np.arange(64 * 48) % 251).astype("u1").reshape(64, 48)


def listed(file):
    return [
        pytest.param(release / name, expected, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, expected in json.loads((release / file).read_text()).items()
    ]


def contents_of(reader, slide):
    def digests(levels):
        return [digest(reader.host(level)) for level in levels]

    return {
        "axes": slide.axes,
        "mpp": slide.mpp and list(slide.mpp),
        "channel_names": slide.channel_names and list(slide.channel_names),
        "properties": slide.properties,
        "icc_profile": slide.icc_profile and hashlib.sha256(slide.icc_profile).hexdigest(),
        "levels": digests(slide),
        "associated": {name: digests([image])[0] for name, image in slide.associated.items()},
        "labels": {name: digests(label) for name, label in slide.labels.items()},
    }


@pytest.mark.parametrize(("store", "expected"), listed("stores.json"))
def test_a_store_opens_whole(reader, store, expected):
    assert contents_of(reader, reader.open(store)) == expected


@pytest.mark.parametrize(("store", "expected"), listed("stores.json"))
def test_a_store_that_has_lost_a_shard_says_so(tmp_path, store, expected):
    copy = shutil.copytree(store, tmp_path / store.name)
    for array in [copy / "c", copy / "0", *copy.glob("labels/*/0")]:
        for chunk in [path for path in array.rglob("[0-9]*") if path.is_file()][:1]:
            chunk.unlink()
    slide = ga.open(copy)
    for image in (slide, *(slide.labels[name] for name in expected["labels"])):
        with pytest.raises(CorruptTileError, match="is missing"):
            image[0].compute()


@pytest.mark.parametrize(("path", "parameters"), listed("names.json"))
def test_a_name_keeps_its_parameters(path, parameters):
    if path.name.startswith("gpuarrays "):
        command = typer.main.get_command(app).commands[path.name.split()[1]]
        # The list is of all the flags that the command's help mentions.
        texts = (f"{each.opts} {each.help}" for each in command.params)
        assert {*parameters} <= {"--help", *re.findall(r"--[\w-]+", " ".join(texts))}
        return
    if ".dali." in path.name:
        pytest.importorskip("nvidia.dali")
    value = pkgutil.resolve_name(f"gpuarrays{path.name.removeprefix('ga')}")
    if parameters:
        now = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
        assert [each.name for each in now if each.name in parameters] == parameters
        added = [each for each in now if each.name not in parameters]
        assert all(each.default is not each.empty for each in added)
        positional = [each.name for each in now if each.kind is each.POSITIONAL_OR_KEYWORD]
        assert positional[: len(parameters)] == parameters[: len(positional)]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def partials(request, tmp_path):
    return shutil.copytree(request.param / "partial", tmp_path / "partial")


def test_a_partial_folder_with_the_only_whole_image_is_moved_into_place(partials):
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        ga.to_zarr(IN_PARTIALS + 1, partials / "whole.zarr")
    assert_array_equal(zarrs.read(partials / "whole.zarr")[1][0], IN_PARTIALS)


@pytest.mark.parametrize("name", ["half.zarr", "whole.zarr"])
def test_the_call_that_left_a_partial_folder_finishes(partials, name):
    job = json.loads((record := partials / f"{name}.partial/job.json").read_text())
    job["job"]["source"] = digest_of([dask.base.tokenize(IN_PARTIALS)])  # It varies with dask.
    record.write_text(json.dumps(job))
    ga.to_zarr(IN_PARTIALS, partials / name, chunks=32, shards="1 KiB")
    assert_array_equal(zarrs.read(partials / name)[1][0], IN_PARTIALS)
    assert not record.parent.exists()


def test_another_call_leaves_an_unfinished_partial_folder_alone(partials):
    before = zarrs.contents(partials)
    with pytest.raises(ResumeError, match="another source"):
        ga.to_zarr(IN_PARTIALS + 1, partials / "half.zarr")
    assert before.items() <= zarrs.contents(partials).items()
