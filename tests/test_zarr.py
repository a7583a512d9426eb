"""What `to_zarr` writes, as zarr-python and the OME-NGFF schemas see it."""

import collections
import itertools
import json

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DestinationExistsError
from gpuarrays.storage import host
from gpuarrays.writing import shards
from tests import files


def read(path):
    group = zarr.open_group(path, mode="r")
    ome = group.attrs["ome"]
    return ome, [group[entry["path"]][...] for entry in ome["multiscales"][0]["datasets"]]


def halved(level):
    """Means of 2 x 2, or of fewer at an odd edge."""
    for axis in (-2, -1):
        starts = np.arange(0, level.shape[axis], 2)
        counts = np.add.reduceat(np.ones(level.shape), starts, axis)
        level = np.add.reduceat(level.astype("f8"), starts, axis) / counts
    return level


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 4 << 20)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2101, 1300, 3), "yxc", "u1"),
        ((1025, 4100), "yx", "f4"),
        ((2, 3, 2, 30, 1030), "zctyx", "i2"),
        ((600, 7), "xy", "?"),
        ((1, 1), "yx", "u8"),
    ],
)
def test_every_level_is_right(device, tmp_path, shape, axes, dtype):
    values = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 200, shape).astype(dtype)
    ga.to_zarr(da.from_array(device.xp.asarray(values), 333), tmp_path / "a.zarr", axes=axes)
    ome, levels = read(tmp_path / "a.zarr")
    stored = [axis for axis in "tczyx" if axis in axes]
    assert [axis["name"] for axis in ome["multiscales"][0]["axes"]] == stored
    assert_array_equal(levels[0], values.transpose([axes.index(a) for a in stored]), strict=True)
    for fine, coarse in itertools.pairwise(levels):
        assert_array_equal(coarse, halved(fine) if dtype == "f4" else np.rint(halved(fine)))
    assert max(levels[-1].shape[-2:]) <= 512
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


def test_tiny_blocks_and_eager_arrays(device, tmp_path):
    values = np.arange(1600, dtype="f8").reshape(40, 40)
    eager = device.xp.asarray(values)
    for array in (da.from_array(eager, 5), eager):
        ga.to_zarr(array, tmp_path / "a.zarr", overwrite=True)
        assert_array_equal(read(tmp_path / "a.zarr")[1][0], values)


def test_a_slide_keeps_its_metadata_and_its_brightness(device, sample, tmp_path):
    slide = device.open(sample)
    ga.to_zarr(slide, tmp_path / "a.zarr")
    ome, levels = read(tmp_path / "a.zarr")
    assert_array_equal(levels[0], device.host(slide[0]).transpose(2, 0, 1))
    assert len(levels) == 5
    assert abs(np.diff([level.mean() for level in levels])).max() < 0.1
    scale, translation = ome["multiscales"][0]["datasets"][2]["coordinateTransformations"]
    assert_allclose([scale["scale"], translation["translation"]], [[1, 2, 2], [0, 0.75, 0.75]])
    assert [(c["label"], c["color"], c["window"]["end"]) for c in ome["omero"]["channels"]] == [
        ("red", "FF0000", 255),
        ("green", "00FF00", 255),
        ("blue", "0000FF", 255),
    ]


@pytest.mark.parametrize("fill", [2.5, np.nan, np.inf])
def test_metadata_follows_the_schemas(tmp_path, public_data, fill):
    jsonschema, referencing = map(pytest.importorskip, ("jsonschema", "referencing"))
    values = np.full((600, 20, 2), fill)
    values[:, :2, 1], values[:, 2:4, 1] = -1, 9
    ga.to_zarr(values, tmp_path / "a.zarr", axes="yxc", mpp=(0.25, 0.5))
    text = (tmp_path / "a.zarr/zarr.json").read_text()
    attributes = json.loads(text, parse_constant=pytest.fail)["attributes"]

    folder = public_data / "ngff-schemas/0.5"
    schemas = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.schema")}
    dialect = referencing.jsonschema.DRAFT202012
    registry = referencing.Registry().with_resources(
        (schema["$id"], dialect.create_resource(schema)) for schema in schemas.values()
    )
    jsonschema.Draft202012Validator(schemas["strict_image"], registry=registry).validate(attributes)
    ome = attributes["ome"]
    assert ome["omero"]["channels"][1]["window"] == {"min": -1, "max": 9, "start": -1, "end": 9}
    assert ome["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"] == [
        1,
        0.5,
        0.25,
    ]


@pytest.mark.usefixtures("small_shards")
def test_each_block_is_computed_once(tmp_path):
    calls = collections.Counter()

    def expensive(block, block_id=None):
        calls[block_id] += 1
        return block

    array = da.ones((4000, 2500), dtype="u1", chunks=900).map_blocks(expensive, meta=np.uint8([[]]))
    ga.to_zarr(array, tmp_path / "a.zarr")
    assert len(read(tmp_path / "a.zarr")[1]) == 4
    assert list(calls.values()) == [1] * array.npartitions


@pytest.mark.usefixtures("small_shards")
def test_a_failed_write_leaves_the_old_image_and_nothing_else(tmp_path):
    old = files.picture(20, 20, 1)
    ga.to_zarr(old, tmp_path / "a.zarr")
    metadata_seen = []

    def failing(block, block_id=None):
        metadata_seen.extend(tmp_path.glob("*partial*/**/zarr.json"))
        if block_id == (1, 1):
            raise ZeroDivisionError
        return block

    array = da.ones((4096, 4096), dtype="u1", chunks=2048).map_blocks(failing, meta=np.uint8([[]]))
    with pytest.raises(ZeroDivisionError):
        ga.to_zarr(array, tmp_path / "a.zarr", overwrite=True)
    assert not metadata_seen
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]
    assert_array_equal(read(tmp_path / "a.zarr")[1][0], old)


def test_what_exists_is_not_destroyed(tmp_path):
    pixels = files.picture(20, 20, 1)
    ga.to_zarr(pixels, tmp_path / "a.zarr")
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        ga.to_zarr(pixels + 1, tmp_path / "a.zarr")
    (tmp_path / "notes.txt").write_text("keep")
    for destination in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(DestinationExistsError, match="not Zarr"):
            ga.to_zarr(pixels, destination, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "keep"
    assert_array_equal(read(tmp_path / "a.zarr")[1][0], pixels)


@pytest.mark.parametrize(
    ("array", "options"),
    [
        *((np.zeros((4, 4, 3)), {"axes": axes}) for axes in (None, "yx", "yxx", "yxq", "tzc")),
        *((np.zeros((4, 4)), {"mpp": mpp}) for mpp in (0, -1, (1, 2, 3), "fine", np.nan)),
        (np.zeros((4, 4), complex), {}),
        (np.zeros((0, 4)), {}),
    ],
)
def test_wrong_arguments_write_nothing(tmp_path, array, options):
    with pytest.raises(ArgumentError):
        ga.to_zarr(array, tmp_path / "a.zarr", **options)
    assert not list(tmp_path.iterdir())


def test_a_destination_that_holds_the_source_is_refused(tmp_path):
    ga.to_zarr(np.ones((4, 4)), tmp_path / "a.zarr")
    path, _ = files.jpeg_tiff(tmp_path / "a.zarr/scan.tif")
    with pytest.raises(DestinationExistsError, match="is being read"):
        ga.to_zarr(ga.open(path)[0][..., 0] + 1, tmp_path / "a.zarr", overwrite=True)
    assert path.exists()


@pytest.mark.usefixtures("small_shards")
def test_strips_wider_than_a_shard_are_read_once(tmp_path, monkeypatch):
    pixels = files.picture(64, 5000)
    tifffile.imwrite(tmp_path / "a.tif", pixels, rowsperstrip=16, compression="zlib")
    read, read_runs = [], host.read_runs
    monkeypatch.setattr(
        host, "read_runs", lambda f, runs: read.append(runs.size) or read_runs(f, runs)
    )
    ga.to_zarr(ga.open(tmp_path / "a.tif", device="cpu"), tmp_path / "a.zarr")
    assert 0 < sum(read) <= (tmp_path / "a.tif").stat().st_size
    assert_array_equal(zarr.open_array(tmp_path / "a.zarr/0")[...], pixels.transpose(2, 0, 1))
