"""What `to_zarr` writes, as zarr-python, TensorStore, ome-zarr-py and the schemas see it."""

import base64
import collections
import itertools
import shutil
from fractions import Fraction

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.codecs import encode
from gpuarrays.errors import ArgumentError, FallbackError
from gpuarrays.writing.pyramid import choose_chunk, choose_shard
from tests.support import files, readers, zarrs
from tests.support.zarrs import SMALL, read

STORAGE = [
    *(("0.5", codec) for codec in ("zstd", "gzip", "none")),
    *(("0.4", codec) for codec in ("blosc", "zlib", "zstd", "gzip", "none")),
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a [1].zarr"


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((211, 130, 3), "yxc", "u1"),
        ((65, 410), "yx", "f4"),
        ((33, 70, 2), "yxc", "f2"),
        ((2, 3, 2, 30, 103), "zctyx", ">i2"),
        ((60, 7), "xy", "?"),
        ((1, 1), "yx", "u8"),
    ],
)
def test_every_level_is_right(reader, out, shape, axes, dtype):
    values = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 200, shape).astype(dtype)
    native = values.astype(values.dtype.newbyteorder("="))
    array = da.from_array(values if reader.xp is np else reader.xp.asarray(native), 45)
    ga.to_zarr(array, out, axes=axes, levels=4, downsample="mean", **SMALL)
    ome, levels = read(out)
    stored = [axis for axis in "tczyx" if axis in axes]
    assert [axis["name"] for axis in ome["multiscales"][0]["axes"]] == stored
    assert_array_equal(levels[0], native.transpose([axes.index(a) for a in stored]), strict=True)
    assert len(levels) == 4
    zarrs.check_means(levels)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(("format", "codec"), STORAGE)
def test_other_readers_read_each_format_and_codec(reader, out, public_data, format, codec):
    values = files.picture(150, 111).astype("u2") * 257
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        options = {"format": format, "codec": codec, "levels": 2, "chunks": 37, "shards": "16 KiB"}
        ga.to_zarr(reader.xp.asarray(values), out, axes="yxc", **options)
    _, levels = read(out)
    assert_array_equal(levels[0], values.transpose(2, 0, 1))
    zarrs.check_means(levels)
    for number, level in enumerate(levels):
        assert_array_equal(zarrs.by_tensorstore(out / str(number)), level, strict=True)
        assert_array_equal(reader.host(reader.open(out)[number]), level, strict=True)
    zarrs.validate(public_data, out, "strict_image")


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_ome_zarr_py_reads_an_image_with_its_labels(tmp_path, format):
    io, reading = map(pytest.importorskip, ("ome_zarr.io", "ome_zarr.reader"))
    pixels, out = files.picture(600, 90), tmp_path / "a.zarr"
    labels = {"cells": pixels[..., 0] // 60}
    ga.to_zarr(pixels, out, axes="yxc", mpp=0.5, channels=[*"abc"], labels=labels, format=format)
    image, _, cells = reading.Reader(io.parse_url(out))()
    assert [level.shape for level in image.data] == [(3, 600, 90), (3, 300, 45)]
    assert_array_equal(image.data[0], pixels.transpose(2, 0, 1))
    assert image.metadata["channel_names"] == [*"abc"]
    assert image.metadata["coordinateTransformations"][1][0]["scale"] == [1, 1, 1]
    assert_array_equal(cells.data[0], labels["cells"][None])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", "i8", "u8"])
def test_integer_means_are_exact_at_the_ends_of_the_range(reader, out, dtype):
    info = np.iinfo(dtype)
    ends = np.array([info.min, info.min + 1, info.min + 2, 0, 1, info.max - 1, info.max], dtype)
    values = np.random.default_rng(0).choice(ends, (30, 31))
    ga.to_zarr(reader.xp.asarray(values), out, levels=2, downsample="mean")
    sums = zarrs.quads(values).astype(object).sum(axis=0)
    assert read(out)[1][1].tolist() == [[round(Fraction(n, 4)) for n in row] for row in sums]


@pytest.mark.parametrize(
    ("dtype", "asked"),
    [*((dtype, None) for dtype in ("?", "i4", ">u4", "i8", "u8")), ("u1", "mode"), ("f4", "mode")],
)
def test_values_that_number_objects_are_not_averaged(reader, tmp_path, out, dtype, asked):
    values = np.random.default_rng(0).choice([0, 8, 100], (70, 51)).astype(dtype)
    native = values.astype(values.dtype.newbyteorder("="))
    array = values if reader.xp is np else reader.xp.asarray(native)
    ga.to_zarr(array, out, levels=3, downsample=asked, **SMALL)
    ga.to_zarr(reader.open(out), tmp_path / "again.zarr", levels=3)
    for ome, levels in map(read, (out, tmp_path / "again.zarr")):
        assert ome["multiscales"][0]["type"] == "mode"
        for fine, coarse in itertools.pairwise(levels):
            assert_array_equal(coarse, zarrs.modes(fine))


def test_a_way_to_downsample_has_to_suit_the_output(tmp_path, out):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path), out)
    for image, destination, options in (
        (pixels[..., 0], out / "labels/a", {"downsample": "mean"}),
        (pixels, tmp_path / "b", {"downsample": "mode", "format": "array"}),
        (ga.open(path), tmp_path / "b", {"downsample": "mode", "codec": "copy"}),
        (ga.open(path), tmp_path / "b", {"downsample": "median"}),
    ):
        with pytest.raises(ArgumentError, match=r"downsample|coarser levels"):
            ga.to_zarr(image, destination, **options)
    assert not (tmp_path / "b").exists()


def test_chunks_of_5_go_into_shards_of_20(device, out):
    values = np.arange(1600, dtype="f8").reshape(40, 40)
    ga.to_zarr(da.from_array(device.xp.asarray(values), 5), out, chunks=10, shards="3200 B")
    assert zarr.open_array(out / "0").shards == (20, 20)
    assert_array_equal(read(out)[1][0], values)


def test_a_slide_keeps_its_pixel_size_and_its_brightness(device, sample, out):
    slide = device.open(sample)
    ga.to_zarr(slide, out, shards="12 MiB")
    ome, levels = read(out)
    assert_array_equal(levels[0], device.host(slide[0]).transpose(2, 0, 1))
    assert [max(level.shape) for level in levels] == [6144, 3072, 1536, 768, 384]
    assert abs(np.diff([level.mean() for level in levels])).max() < 0.1
    scale, translation = ome["multiscales"][0]["datasets"][2]["coordinateTransformations"]
    assert_allclose([scale["scale"], translation["translation"]], [[1, 2, 2], [0, 0.75, 0.75]])
    assert [(c["label"], c["color"], c["window"]["end"]) for c in ome["omero"]["channels"]] == [
        ("red", "FF0000", 255),
        ("green", "00FF00", 255),
        ("blue", "0000FF", 255),
    ]


@pytest.mark.parametrize("format", ["0.5", "0.4", "array"])
def test_a_slide_keeps_its_profile_and_properties(tmp_path, out, format):
    profile, text = bytes(range(256)) * 9, "Aperio Image Library\n|MPP = 0.25|Note = <b>\\ é"
    path, _ = files.jpeg_tiff(tmp_path / "a.svs", tags={270: text, 34675: profile})
    slide = ga.open(path)
    ga.to_zarr(slide, out, format=format, properties=True)
    ga.to_zarr(ga.open(out), tmp_path / "again.zarr", properties=True)
    for copy in map(ga.open, (out, tmp_path / "again.zarr")):
        assert (copy.icc_profile, copy.mpp) == (profile, (0.25, 0.25))
        assert (copy.properties, copy.channel_names) == (slide.properties, slide.channel_names)
    if format == "0.4":
        assert base64.b64decode(zarr.open_group(out / "icc_profile").attrs["base64"]) == profile
        assert all(each.parent.name.isdigit() for each in out.rglob(".zarray"))
    else:
        assert zarrs.by_tensorstore(out / "icc_profile").tobytes() == profile


@pytest.mark.parametrize("options", [{}, {"format": "0.4"}, {"codec": "copy"}])
def test_photographs_are_left_out_unless_asked_for(device, public_data, out, options):
    slide = device.open(public_data / "slides/svs/CMU-1-Small-Region.svs")
    for asked, kept in ((False, []), (["macro"], ["macro"]), (True, list(slide.associated))):
        ga.to_zarr(slide, out, associated=asked, overwrite=True, **options)
        found = device.open(out).associated
        assert (list(found), (out / "associated").exists()) == (kept, bool(kept))
    for name in kept:
        assert_array_equal(device.host(found[name]), device.host(slide.associated[name]))


@pytest.mark.parametrize("fill", [2.5, np.nan, np.inf])
def test_windows_span_the_finite_values_of_level_0(reader, out, public_data, fill):
    values = np.full((100, 40, 2), fill)
    values[3, 2, 1], values[99, 39, 1] = -1, 9
    ga.to_zarr(reader.xp.asarray(values), out, axes="yxc", mpp=(0.25, 0.5), levels=3, **SMALL)
    ome, _ = read(out)
    flat, ranged = (channel["window"] for channel in ome["omero"]["channels"])
    assert ranged == {"min": -1, "max": 9, "start": -1, "end": 9}
    assert flat["start"] < flat["end"]
    scale = ome["multiscales"][0]["datasets"][0]["coordinateTransformations"][0]["scale"]
    assert scale == [1, 0.5, 0.25]
    zarrs.validate(public_data, out, "strict_image")


def test_channels_and_depth_can_be_described(reader, out):
    values = np.arange(2 * 3 * 40 * 50, dtype="u2").reshape(2, 3, 40, 50)
    channels = ["DAPI", {"name": "GFP", "color": "#00ff00", "window": (5, 70_000)}]
    array = da.from_array(reader.xp.asarray(values), (1, 1, 40, 50))
    ga.to_zarr(array, out, axes="czyx", mpp=(1, 2, 3), channels=channels, chunks=32, shards="2 KiB")
    dapi, gfp = read(out)[0]["omero"]["channels"]
    assert dapi["window"] == {"min": 0, "max": 65_535, "start": 0, "end": 5_999}
    assert (gfp["label"], gfp["color"], gfp["window"]["max"]) == ("GFP", "00FF00", 70_000)
    assert ga.open(out).spacing == {"c": None, "z": 3, "y": 2, "x": 1}


def test_another_writers_image_keeps_its_channels_time_and_labels(public_data, out):
    source = public_data / "slides/ome-zarr/labels-v05.ome.zarr"
    ga.to_zarr(ga.open(source), out)
    (theirs, (pixels, _)), (ours, levels) = read(source), read(out)
    assert_array_equal(levels[0], pixels)
    assert ours["multiscales"][0]["axes"] == theirs["multiscales"][0]["axes"]
    assert [(c["label"], c["color"]) for c in ours["omero"]["channels"]] == [
        ("DAPI", "0000FF"),
        ("GFP", "00FF00"),
    ]
    nuclei = read(source / "labels/nuclei")[1][0]
    assert_array_equal(read(out / "labels/nuclei")[1][0], nuclei[None, None])


@pytest.mark.parametrize("format", ["0.5", "0.4"])
@pytest.mark.parametrize("later", [False, True])
def test_labels_are_reduced_without_averaging(reader, out, public_data, format, later):
    pixels, rng = files.picture(70, 45), np.random.default_rng(0)
    labels = {"cells": rng.choice([0, 7, 2**40], (70, 45)), "mask": pixels[..., 0] > 99}
    lazy = {name: da.from_array(reader.xp.asarray(values), 25) for name, values in labels.items()}
    options = {"axes": "yxc", "mpp": 2, "format": format, "levels": 3}
    ga.to_zarr(pixels, out, labels={} if later else lazy, **options, **SMALL)
    slide = reader.open(out)
    for name in lazy if later else ():
        ga.to_zarr(lazy[name], out / "labels" / name, **SMALL)
    assert zarrs.ome_of(zarr.open_group(out / "labels"))["labels"] == list(labels)
    for name, values in labels.items():
        zarrs.validate(public_data, out / "labels" / name, "label")
        ome, levels = read(out / "labels" / name)
        assert ome["multiscales"][0]["datasets"] == read(out)[0]["multiscales"][0]["datasets"]
        assert_array_equal(levels[0], values[None])
        for fine, coarse in itertools.pairwise(levels):
            assert_array_equal(coarse, zarrs.modes(fine))
        assert_array_equal(reader.host(slide.labels[name][2]), levels[2])


def test_a_label_image_stays_one_when_it_is_converted_alone(out, tmp_path):
    cells = np.indices((40, 40)).sum(axis=0) % 2 * 8
    ga.to_zarr(cells * 1.0, out, labels={"cells": cells})
    ga.to_zarr(ga.open(out).labels["cells"], tmp_path / "b.zarr", levels=2)
    assert_array_equal(read(tmp_path / "b.zarr")[1][1], zarrs.modes(cells))


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((1000,), "i8", None),
        ((70, 90, 3), "u1", None),
        ((70, 90), "c16", None),
        ((33, 40), "c8", "xy"),
        ((2, 1, 2, 2, 40, 9), "?", None),
        ((35, 41, 2, 7), "f4", "yxcz"),
    ],
)
def test_a_plain_array_keeps_its_shape(reader, out, shape, dtype, axes):
    values = np.random.default_rng(0).integers(0, 3, shape) * (1 + 2j if dtype[0] == "c" else 1)
    values = values.astype(dtype)
    ga.to_zarr(
        da.from_array(reader.xp.asarray(values), 50), out, format="array", axes=axes, **SMALL
    )
    assert_array_equal(zarr.open_array(out)[...], values, strict=True)
    assert_array_equal(zarrs.by_tensorstore(out), values, strict=True)
    if len(shape) > 1:
        assert_array_equal(reader.host(reader.open(out)[0]), values, strict=True)


def test_each_block_is_computed_once(out):
    calls = collections.Counter()

    def expensive(block, block_id=None):
        calls[block_id] += 1
        return block

    array = da.ones((400, 250), dtype="u1", chunks=90).map_blocks(expensive, meta=np.uint8([[]]))
    ga.to_zarr(array, out, labels={"mask": array > 0}, levels=4, **SMALL)
    assert list(calls.values()) == [1] * array.npartitions


def test_labels_made_from_a_filtered_slide_do_not_compute_it_again(tmp_path, out, reads):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    image = ga.map_overlap(np.invert, ga.open(path, device="cpu")[0][..., 0], depth=0)
    ga.to_zarr(image, out, labels={"a": image > 100, "b": image > 200}, **SMALL)
    assert sum(region.size for _, region in reads) == image.size
    assert_array_equal(read(out / "labels/b")[1][0], ~pixels[..., 0] > 200)


def test_a_stores_own_labels_stay_where_they_are(tmp_path, out):
    ga.to_zarr(np.ones((40, 40)), out, channels=[{"window": (0, 2)}], labels={"a": np.eye(40) > 0})
    half = zarr.create_array(out / "labels/a/0", data=np.eye(20, dtype="u1"), overwrite=True)
    image, label = zarr.open_group(out), zarr.open_group(out / "labels/a")
    ome = label.attrs["ome"]
    scale, translation = ome["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    scale["scale"], translation["translation"] = [2, 2], [50, 50]
    label.attrs["ome"], image.attrs["stain"] = ome, {"kind": "H&E"}
    ga.to_zarr(ga.open(out), tmp_path / "b.zarr", properties=True)
    copied, (level,) = read(tmp_path / "b.zarr/labels/a")
    assert copied["multiscales"][0]["datasets"] == ome["multiscales"][0]["datasets"]
    assert_array_equal(level, half)
    assert ga.open(tmp_path / "b.zarr").properties == {"zarr.stain": '{"kind": "H&E"}'}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("format", ["0.5", "0.4"])
@pytest.mark.filterwarnings("ignore:Object at METADATA.ome.xml")
def test_a_label_joins_consolidated_metadata(out, format):
    ga.to_zarr(np.eye(9), out, format=format)
    zarr.consolidate_metadata(out)
    ga.to_zarr(np.eye(9) > 0, out / "labels/a")
    assert_array_equal(zarr.open_consolidated(out, mode="r")["labels/a/0"], np.eye(9))


def test_labels_may_be_kept_elsewhere_through_a_link(out, tmp_path):
    ga.to_zarr(np.eye(9), out)
    (tmp_path / "scratch").mkdir()
    (out / "labels").symlink_to(tmp_path / "scratch")
    ga.to_zarr(np.eye(9) > 0, out / "labels/a")
    assert list(ga.open(out).labels) == ["a"]


def test_labels_are_never_written_as_an_ordinary_image(public_data, tmp_path, out):
    ga.to_zarr(np.ones((9, 9)), out, format="array")
    coins = shutil.copytree(public_data / "slides/ome-zarr/coins.ome.zarr", tmp_path / "c.zarr")
    mask = np.eye(480, 640, dtype="u1") * 100
    for image, cause in (
        (out, "plain array"),
        (coins, "c.zarr/0/labels"),
        (tmp_path / "d.zarr", "first"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            ga.to_zarr(mask, image / "labels/a")
    ga.to_zarr(mask, coins / "0/labels/a")
    assert [
        np.unique(level.compute()).tolist() for level in ga.open(coins, device="cpu").labels["a"]
    ] == [[0, 100]] * 3


def test_a_filtered_slide_is_read_once_and_so_are_wide_strips(tmp_path, out, reads):
    pixels = files.picture(64, 500)
    tifffile.imwrite(tmp_path / "a.tif", pixels, rowsperstrip=16, compression="zlib")
    tifffile.imwrite(tmp_path / "b.tif", pixels, tile=(32, 32))
    for name in ("a.tif", "b.tif"):
        reads.clear()
        level = 255 - ga.open(tmp_path / name, device="cpu")[0]
        ga.to_zarr(level, out, axes="yxc", levels=3, overwrite=True, **SMALL)
        assert sum(region.size for _, region in reads) == pixels.size
        assert_array_equal(read(out)[1][0], 255 - pixels.transpose(2, 0, 1))


def test_a_stack_of_unknown_kind_is_written_as_z(tmp_path, out):
    stack = np.arange(5 * 20 * 30, dtype="u2").reshape(5, 20, 30)
    tifffile.imwrite(tmp_path / "a.tif", stack)
    ga.to_zarr(ga.open(tmp_path / "a.tif"), out)
    assert ga.open(out).axes == "zyx"
    assert_array_equal(read(out)[1][0], stack)


def test_the_host_compresses_chunks_too_large_for_the_kernels(kernels, out, monkeypatch):
    monkeypatch.setattr(encode, "_LARGEST_CHUNK", 1000)
    values = files.picture(50, 60, 1)
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}), pytest.raises(FallbackError):
        ga.to_zarr(kernels.xp.asarray(values), out)
    ga.to_zarr(kernels.xp.asarray(values), out)
    assert_array_equal(kernels.host(kernels.open(out)[0]), values)


@given(
    shape=st.lists(st.integers(1, 9000), min_size=2, max_size=4),
    edge=st.integers(1, 600),
    depth=st.integers(1, 70),
    most=st.integers(1, 2**26),
)
def test_shards_are_whole_chunks_that_halve_and_keep_to_their_size(shape, edge, depth, most):
    plane = (len(shape) - 2, len(shape) - 1)
    chunk = choose_chunk(shape, plane, 1, edge, 512, None, {})
    shard = choose_shard(
        shape, plane, chunk, [depth] * len(shape), most, (1, 1, 2, 2)[-len(shape) :]
    )
    assert not np.mod(shard, chunk).any()
    assert all(shard[axis] % 2 == 0 or shard[axis] >= shape[axis] for axis in plane)
    assert np.prod(shard) <= max(most, 4 * np.prod(chunk))


IMAGE = np.zeros((4, 4))


@pytest.mark.parametrize(
    ("array", "options"),
    [
        *((np.zeros((4, 4, 3)), {"axes": axes}) for axes in (None, "yx", "yxx", "yxq", "tzc", 3)),
        *((IMAGE, {"mpp": mpp}) for mpp in (0, -1, (1, 2, 3, 4), "fine", np.nan)),
        *((IMAGE, {"codec": codec}) for codec in ("lz4", "zlib", "blosc", "copy")),
        *((IMAGE, {"shards": size}) for size in (4096, "4096", "large")),
        *((IMAGE, {"channels": c}) for c in ([*"ab"], [{"color": "red"}], [{"window": 3}], [7])),
        *(
            (IMAGE, {"labels": {name: IMAGE > 0}})
            for name in ("", "../up", "zarr.json", ".z", "a.partial", 1)
        ),
        *((IMAGE, {"labels": {"a": label}}) for label in (IMAGE, IMAGE[:2] > 0, IMAGE[0] > 0)),
        (IMAGE, {"labels": IMAGE > 0}),
        (IMAGE, {"labels": {"a": IMAGE > 0}, "format": "array"}),
        (IMAGE, {"associated": ["label"]}),
        (IMAGE, {"format": "0.7"}),
        (IMAGE, {"chunks": 0}),
        (IMAGE, {"levels": 0}),
        (IMAGE, {"overwrite": "no"}),
        (IMAGE, {"storage_options": {"anon": True}}),
        (da.ones((4, 4)).map_blocks(lambda block: block / 2, dtype="u1"), {}),
        (np.zeros((4, 4), complex), {}),
        (np.zeros((0, 4)), {}),
    ],
)
def test_wrong_arguments_write_nothing(out, array, options):
    with pytest.raises(ArgumentError):
        ga.to_zarr(array, out, **options)
    assert not list(out.parent.iterdir())


def test_version_0_4_gives_bio_formats_its_pixel_size(tmp_path, out):
    options = {"axes": "cyx", "mpp": (0.5, 0.25), "channels": ["DAPI", "<b>"], "format": "0.4"}
    ga.to_zarr(np.ones((2, 40, 50), "u2"), out, **options)
    ga.to_zarr(np.ones((40, 50), "u1"), out / "labels/a")
    (path,) = out.rglob("*.xml")
    assert path == out / "OME/METADATA.ome.xml"
    pixels = tifffile.xml2dict(path.read_text())["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeY"]) == (0.5, 0.25)
    assert [each["Name"] for each in pixels["Channel"]] == ["DAPI", "<b>"]
    assert "left out" not in zarrs.convert(out, tmp_path / "again.zarr").stderr
    readers.validate_ome_xml(path.read_text())


def test_a_chunk_that_c_blosc_would_refuse(out):
    with pytest.raises(ArgumentError, match="too large for codec='blosc'"):
        ga.to_zarr(da.zeros((30_000, 30_000), dtype="u1"), out, format="0.4", chunks=30_000)
