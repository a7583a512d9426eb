"""The chunks, shards and levels of volumes."""

import json
import math
import shutil
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DestinationExistsError, ResumeError
from gpuarrays.model import Description
from gpuarrays.writing.image import Image
from gpuarrays.writing.options import Options
from gpuarrays.writing.pyramid import Pyramid, Tiling, scales_of
from gpuarrays.writing.staging import Staging
from gpuarrays.writing.zarr.container import Zarr
from tests.support import pyramids, zarrs
from tests.support.zarrs import read

VOLUME = np.random.default_rng(0).integers(0, 60_000, (37, 45, 51), "u2")
SMALL = {"chunks": 8, "shards": "8 KiB"}
CUBES = {"axes": "zyx", "mpp": (1, 1, 1), "levels": 3, **SMALL}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.zarr"


def steps_of(ome):
    """Between each level and the next, as the scales declare them."""
    datasets = ome["multiscales"][0]["datasets"]
    scales, origins = (
        np.array([each["coordinateTransformations"][n][key] for each in datasets])
        for n, key in enumerate(("scale", "translation"))
    )
    assert_allclose(origins - origins[0], (scales - scales[0]) / 2)
    return np.rint(scales[1:] / scales[:-1]).astype(int).tolist()


def halved_axes(path, reduce=pyramids.means):
    """Those of each level, which is checked against the one before."""
    ome, levels = read(path)
    for fine, coarse, step in zip(levels[:-1], levels[1:], steps_of(ome), strict=True):
        assert_allclose(coarse, reduce(fine, step), rtol=1e-6 * (fine.dtype.kind == "f"))
    names = [axis["name"] for axis in ome["multiscales"][0]["axes"]]
    return ["".join(np.compress(np.greater(step, 1), names)) for step in steps_of(ome)]


def planned(shape, steps=(1, 1, 1), dtype="u2", edge=512, size=48 << 20, chunks=None):
    described = Description().with_steps(dict(zip("zyx", steps, strict=True)))
    image = Image(np.broadcast_to(np.zeros((), dtype), shape), "zyx", described)
    options, scales = (
        Options("0.5", "zstd", chunks, None, size),
        scales_of(image, None, volumes=True),
    )
    return Pyramid.multiscale(image, options, Tiling(edge), scales=scales).levels


@pytest.mark.parametrize(
    ("mpp", "expected"),
    [
        ((1, 1, 1), ["zyx"] * 3),
        ((0.5, 0.5, 2), ["yx", "yx", "zyx"]),
        ((1, 1, 1.4), ["zyx"] * 3),
        ((1, 1, 1.5), ["yx", "zyx", "zyx"]),
        ((4, 4, 1), ["z", "z", "zyx"]),
        ((1, 4, 2), ["x", "zx", "zyx"]),
        (None, ["zyx"] * 3),
        (0.5, ["yx"] * 3),
    ],
)
def test_each_axis_is_halved_once_it_is_the_finest(reader, out, mpp, expected):
    array = da.from_array(reader.xp.asarray(VOLUME), (10, 45, 30))
    ga.to_zarr(array, out, axes="zyx", mpp=mpp, levels=4, chunks=9, shards="32 KiB")
    assert halved_axes(out) == expected
    assert_array_equal(read(out)[1][0], VOLUME)
    assert zarr.open_array(out / "0").chunks == (9, 9, 9)


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_other_readers_read_a_volume_with_times_and_channels(reader, out, public_data, format):
    values = np.random.default_rng(0).random((2, 19, 21, 35, 3), "f4")
    options = {"format": format, "codec": "gzip", "chunks": 11, "shards": "64 KiB", "levels": 3}
    ga.to_zarr(reader.xp.asarray(values), out, axes="tzyxc", mpp=(1, 1, 2), **options)
    assert halved_axes(out) == ["yx", "zyx"]
    assert zarr.open_array(out / "0").chunks == (1, 1, 11, 11, 11)
    zarrs.validate(public_data, out, "strict_image")
    levels, io = read(out)[1], pytest.importorskip("ome_zarr.io")
    assert_array_equal(levels[0], np.moveaxis(values, -1, 1))
    (node,) = pytest.importorskip("ome_zarr.reader").Reader(io.parse_url(out))()
    images = pytest.importorskip("ngff_zarr").from_ngff_zarr(out).images
    for n, level in enumerate(levels):
        own = reader.host(reader.open(out)[n])
        for found in (zarrs.by_tensorstore(out / str(n)), node.data[n], images[n].data, own):
            assert_array_equal(found, level)
    assert [images[2].scale[axis] for axis in "zyx"] == [4, 4, 4]
    assert [images[2].translation[axis] for axis in "zyx"] == [1, 1.5, 1.5]


@pytest.mark.parametrize(
    ("shape", "steps", "options", "chunk", "coarsest"),
    [
        ((1000, 2048, 2048), (1, 1, 1), {"dtype": "u1"}, (64, 128, 128), (125, 256, 256)),
        ((300, 512, 512), (4, 1, 1), {}, (64, 64, 64), (150, 64, 64)),
        (
            (300, 512, 512),
            (1, 1, 1),
            {"dtype": "f4", "edge": 1024},
            (64, 128, 128),
            (150, 256, 256),
        ),
        ((20, 1024, 1024), (5, 1, 1), {}, (20, 128, 128), (20, 256, 256)),
        ((900, 2048, 2048), (1, 1, 1), {"chunks": 1024}, (16, 1024, 1024), (113, 256, 256)),
        ((900, 2048, 2048), (1, 1, 1), {"chunks": {"z": 1}}, (1, 512, 512), (113, 256, 256)),
        ((900, 2048, 2048), (1, 1, 1), {"chunks": {"z": 512}}, (512, 32, 32), (113, 256, 256)),
        (
            (99, 8192, 8192),
            (1, 1, 1),
            {"chunks": {"y": 4096, "x": 4096}},
            (1, 4096, 4096),
            (4, 256, 256),
        ),
        ((16, 1024, 1024), (1, 1, 1), {}, (1, 512, 512), (16, 512, 512)),
        ((41, 20_000, 30_000), (1, 1, 1), {}, (1, 512, 512), (41, 313, 469)),
    ],
)
def test_the_default_chunks_and_levels(shape, steps, options, chunk, coarsest):
    levels = planned(shape, steps, **options)
    assert (levels[0].chunk, levels[-1].shape) == (chunk, coarsest)


@given(
    shape=st.tuples(st.integers(40, 3000), *[st.integers(1, 4000)] * 2),
    steps=st.tuples(*[st.floats(0.1, 10)] * 3),
    chunks=st.none() | st.tuples(*[st.integers(1, 150)] * 3),
    size=st.integers(2**16, 2**28),
)
def test_shards_are_whole_chunks_that_halve_and_keep_to_their_size(shape, steps, chunks, size):
    levels = planned(shape, steps, size=size, chunks=chunks)
    assert max(levels[-1].shape) <= 256
    for level, coarser in zip(levels, [*levels[1:], None], strict=True):
        assert not np.mod(level.shard, level.chunk).any()
        assert math.prod(level.shard) <= max(size // 2, 8 * math.prod(level.chunk))
        if coarser:
            assert tuple(map(sum, level.shrunk(coarser.step))) == coarser.shape


@pytest.mark.parametrize("format", ["0.5", "0.4", "array"])
@pytest.mark.parametrize("depth", [5, 37])
@pytest.mark.parametrize("chunks", [(7, 2, 99, 10), {"x": 10, "z": 7, "c": 2}])
def test_chunks_may_have_a_size_for_each_axis(reader, out, format, depth, chunks):
    values = np.stack([VOLUME[:depth], VOLUME[:depth] // 2, VOLUME[:depth] // 3], 1)
    more = {} if format == "array" else {"levels": 2, "labels": {"a": VOLUME[:depth] > 9999}}
    array = reader.xp.asarray(values)
    ga.to_zarr(array, out, axes="zcyx", format=format, chunks=chunks, shards="64 KiB", **more)
    if format == "array":
        assert zarr.open_array(out).chunks == (min(7, depth), 2, 45, 10)
        assert_array_equal(zarrs.by_tensorstore(out), values)
        return
    assert zarr.open_array(out / "0").chunks == (2, min(7, depth), 45, 10)
    assert zarr.open_array(out / "labels/a/0").chunks == (1, min(7, depth), 45, 10)
    assert halved_axes(out) == ["zyx" if depth > 5 else "yx"]
    assert_array_equal(read(out)[1][0], values.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("axes", "chunk"), [("zyx", (8, 8, 8)), ("xyz", (8, 8, 8)), (None, (1, 8, 8))]
)
def test_a_plain_array_is_a_volume_if_it_has_z(out, axes, chunk):
    ga.to_zarr(VOLUME, out, format="array", axes=axes, **SMALL)
    assert zarr.open_array(out).chunks == chunk
    assert_array_equal(zarrs.by_tensorstore(out), VOLUME)


@pytest.mark.parametrize(
    ("chunks", "words"),
    [
        ((8, 8), "2 sizes, but the image has the axes 'zyx'"),
        ({"c": 1}, "a size for 'c'"),
        ((8, 0, 8), "a size in chunks"),
        ((8, 1.5, 8), "a size in chunks"),
        ("8,8,8", "chunks"),
        ((2000, 2000, 2000), "too large"),
    ],
)
def test_wrong_chunks_write_nothing(out, chunks, words):
    with pytest.raises(ArgumentError, match=words):
        ga.to_zarr(da.zeros((2000, 2000, 2000), dtype="u1"), out, axes="zyx", chunks=chunks)
    assert not list(out.parent.iterdir())


def test_a_stack_of_unknown_kind_is_a_volume_only_once_it_is_said_to_be(tmp_path, out):
    tifffile.imwrite(source := tmp_path / "a.tif", VOLUME)
    for opened, options, expected in (
        ({}, {}, "yx"),
        ({}, {"axes": "zyx"}, "zyx"),
        ({}, {"mpp": (1, 1, 1)}, "zyx"),
        ({"axes": "zyx"}, {}, "zyx"),
        ({"axes": "tyx"}, {}, "yx"),
    ):
        ga.to_zarr(ga.open(source, **opened), out, levels=2, overwrite=True, **options)
        assert halved_axes(out) == [expected]
        assert zarr.open_array(out / "0").chunks[0] == (37 if "z" in expected else 1)


@pytest.mark.parametrize("name", ["BallBinary30x30x30.nrrd", "BallBinary30x30x30_gz.nrrd"])
def test_the_command_converts_a_real_volume_and_then_skips_it(public_data, tmp_path, name):
    source, out = public_data / "slides/nrrd" / name, tmp_path / f"{name[:-5]}.ome.zarr"
    for outcome in ("converted", "skipped"):
        result = zarrs.convert(source, tmp_path, "--chunks", "4,8,16", "--levels", 3)
        assert outcome in result.output
    assert (halved_axes(out), zarr.open_array(out / "0").chunks) == (["zyx"] * 2, (4, 8, 16))
    assert_array_equal(read(out)[1][0], ga.open(source, device="cpu")[0])
    zarrs.convert(source, out, "--chunks", "z=5,x=6", "--overwrite")
    assert zarr.open_array(out / "0").chunks == (5, 30, 6)
    assert zarrs.convert(source, out, "--chunks", "4x4").exit_code == 2


@pytest.mark.parametrize("later", [False, True])
def test_labels_get_the_levels_of_their_volume(reader, out, public_data, later):
    labels = {"cells": VOLUME[:19, :9] % 3, "flat": VOLUME[0, :9] % 3}
    given = {name: reader.xp.asarray(values) for name, values in labels.items()}
    options = CUBES | {"mpp": (2, 2, 1), "labels": {} if later else given}
    ga.to_zarr(VOLUME[:19, :9], out, **options)
    for name, values in labels.items():
        path = out / "labels" / name
        if later:
            ga.to_zarr(given[name], path, **SMALL)
        zarrs.validate(public_data, path, "label")
        assert halved_axes(path, pyramids.modes) == ["z", "zyx"]
        assert_array_equal(read(path)[1][0].squeeze(), values)
        assert zarr.open_array(path / "0").chunks == (8 if name == "cells" else 1, 8, 8)
        slide = reader.open(out)
        (batch,) = slide.patches(2, locations=[(0, 0)], level=2, labels=slide.labels[name])
        assert_array_equal(reader.host(batch.labels[0]), read(path)[1][2][:, :2, :2])


@pytest.mark.parametrize("round_down", [False, True])
def test_labels_get_the_levels_of_another_programs_volume(out, round_down):
    factors = [(1, 1, 1), (2, 1, 1), (2, 4, 4), (8, 8, 4)]
    levels = pyramids.write(out, VOLUME[None], (1, 2, 2), factors, round_down=round_down)
    labels = np.random.default_rng(0).integers(0, 99, (5, 6, 13)).repeat(8, 0).repeat(8, 1)
    labels = labels.repeat(4, 2)[:37, :45, :51]
    ga.to_zarr(labels, out / "labels/a", chunks=3, shards="8 KiB")
    ome, found = read(out / "labels/a")
    assert ome["multiscales"][0]["datasets"] == read(out)[0]["multiscales"][0]["datasets"]
    for level, own, (z, y, x) in zip(levels, found, factors, strict=True):
        assert_array_equal(own, labels[None, ::z, ::y, ::x][*map(slice, level.shape)], strict=True)


def test_labels_halve_y_and_x_if_halving_cannot_give_the_images_levels(out):
    pyramids.write(out, VOLUME[None], (1, 1, 1), [(1, 1, 1), (3, 3, 3)])
    ga.to_zarr(VOLUME % 3, out / "labels/a")
    assert halved_axes(out / "labels/a", pyramids.modes) == ["yx"]


@pytest.mark.parametrize("stored", [{"rowsperstrip": 45}, {"rowsperstrip": 5}, {"tile": (16, 16)}])
def test_planes_are_read_once(tmp_path, out, reads, stored):
    tifffile.imwrite(tmp_path / "a.tif", VOLUME, compression="zlib", **stored)
    slide = ga.open(tmp_path / "a.tif", device="cpu", axes="zyx", chunks="16 KiB")
    ga.to_zarr(slide, out, levels=3, **SMALL)
    height, width = stored.get("tile") or (stored["rowsperstrip"], 51)
    cuts = (
        len(z) * len({*np.floor_divide(y, height)}) * len({*np.floor_divide(x, width)})
        for _, (z, y, x) in reads
    )
    assert sum(cuts) <= 1.6 * 37 * math.ceil(45 / height) * math.ceil(51 / width)
    assert sum(region.size for _, region in reads) == VOLUME.size
    assert_array_equal(read(out)[1][0], VOLUME)


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_a_volume_resumes(reader, tmp_path, out, caplog, format):
    array, options = reader.xp.asarray(VOLUME), CUBES | {"mpp": (2, 2, 1), "format": format}
    ga.to_zarr(array, tmp_path / "whole.zarr", **options)
    zarrs.interrupt(array, out, **options)
    ga.to_zarr(array, out, **options)
    assert "resuming with 6 of" in caplog.text
    for found, expected in zip(read(out)[1], read(tmp_path / "whole.zarr")[1], strict=True):
        assert_array_equal(found, expected)


def test_shards_that_follow_other_blocks_are_not_reused(tmp_path, out, caplog):
    tifffile.imwrite(source := tmp_path / "a.tif", VOLUME, tile=(16, 16))
    first, second = (
        ga.ndimage.minimum_filter(ga.open(source, device="cpu", chunks=chunks)[0], 9)
        for chunks in ((32, 16, 16), (8, 16, 32))
    )
    zarrs.interrupt(first, out, **CUBES)
    ga.to_zarr(second, out, **CUBES)
    assert "starting again" in caplog.text
    assert_array_equal(read(out)[1][0], second)


def test_a_partial_folder_of_planes_is_never_mixed_with_a_volume(out):
    with mock.patch.object(Zarr, "holds_volumes", False):
        zarrs.interrupt(VOLUME, out, **CUBES)
    (record,) = out.parent.glob("*.partial/job.json")
    assert "layout" not in json.loads(record.read_text())["job"]["options"]
    before = zarrs.contents(out.parent)
    with pytest.raises(ResumeError, match="laid out otherwise"):
        ga.to_zarr(VOLUME, out, **CUBES)
    assert zarrs.contents(out.parent) == before
    ga.to_zarr(VOLUME, out, overwrite=True, **CUBES)
    assert halved_axes(out) == ["zyx"] * 2
    shutil.rmtree(out)
    zarrs.interrupt(VOLUME, out, **CUBES)
    with mock.patch.object(Zarr, "holds_volumes", False), pytest.raises(ResumeError):
        ga.to_zarr(VOLUME, out, **CUBES)


def test_a_whole_image_of_planes_in_a_partial_folder_is_moved_into_place(out):
    with (
        mock.patch.object(Zarr, "holds_volumes", False),
        mock.patch.object(Staging, "_move", side_effect=KeyError),
        pytest.raises(KeyError),
    ):
        ga.to_zarr(VOLUME, out, **CUBES)
    with pytest.raises(DestinationExistsError):
        ga.to_zarr(VOLUME, out, **CUBES)
    assert halved_axes(out) == ["yx"] * 2


def test_a_cluster_writes_a_volume(out):
    settings = {"n_workers": 2, "processes": False, "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster):
        array = da.from_array(VOLUME, (5, 45, 51))
        ga.to_zarr(array, out, labels={"a": array > 30_000}, **CUBES | {"shards": "32 KiB"})
    assert halved_axes(out) == halved_axes(out / "labels/a", pyramids.modes) == ["zyx"] * 2
