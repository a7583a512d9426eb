"""`ga.open` on Zarr stores that zarr-python, TensorStore and others wrote, and on damaged ones."""

import json
import pickle
import shutil
import warnings

import dask
import google_crc32c
import numpy as np
import pytest
import tensorstore
import zarr
from numcodecs import Delta
from numpy.testing import assert_allclose, assert_array_equal
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
    numcodecs,
)

import gpuarrays as ga
from gpuarrays.codecs import checksums
from gpuarrays.errors import (
    ArgumentError,
    CorruptTileError,
    CorruptTileWarning,
    FallbackError,
    FileChangedError,
    FormatError,
    MissingFileError,
)
from tests.support import files, zarrs
from tests.support.files import digest, public_files

NO_FALLBACK = {"gpuarrays.fallback.codec": "raise"}
ZSTD, CRC = ZstdCodec(), Crc32cCodec()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.zarr"


def sharded(path, shape, chunk, shard, codecs, dtype="u2", at="end", **options):
    """Written by zarr-python, with a chunk and a shard that are left out."""
    values = np.random.default_rng(0).integers(8, 99, shape).astype(dtype)
    values[tuple(map(slice, chunk))] = values[tuple(slice(n, 2 * n) for n in shard)] = 7
    sharding = ShardingCodec(chunk_shape=chunk, codecs=codecs, index_location=at)
    layout = {"chunks": shard, "serializer": sharding, "compressors": None, "fill_value": 7}
    zarr.create_array(path, data=values, **layout, **options)
    return values


def test_public_stores_match_their_manifest(reader, public_data, monkeypatch):
    monkeypatch.delattr(zarr.Array, "__getitem__")
    for path, entry in public_files(public_data, "ome-zarr"):
        for series, expected in enumerate([entry, *entry["other_series"]]):
            slide, levels = reader.open(path, series=series), expected["levels"]
            found = [(list(x.shape), x.dtype.name, digest(reader.host(x))) for x in slide]
            assert found == [(e["shape"], e["dtype"], e["sha256"]) for e in levels], path
            assert slide.axes == levels[0]["axes"].lower()
            assert slide.mpp == (entry["mpp"] and tuple(entry["mpp"]))
        assert list(reader.open(path).labels) == ["nuclei"] * len(entry["other_series"])


@pytest.mark.parametrize(
    ("shape", "chunk", "shard", "codecs", "options"),
    [
        ((70, 90), (16, 9), (32, 27), [BytesCodec()], {}),
        ((70, 90), (16, 9), (32, 27), [BytesCodec(endian="big"), CRC], {"at": "start"}),
        ((70, 90, 3), (15, 15, 3), (30, 30, 3), [BytesCodec(), ZSTD, CRC], {"dtype": "u1"}),
        ((3, 11, 40, 50), (2, 4, 16, 16), (2, 8, 16, 32), [BytesCodec(), ZSTD, CRC], {}),
        ((9, 40, 50), (4, 16, 16), (4, 32, 32), [BytesCodec()], {"dtype": "c8"}),
        (
            (70, 90),
            (16, 16),
            (32, 32),
            [BytesCodec(), ZstdCodec(level=9, checksum=True)],
            {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        ),
    ],
)
def test_shards_are_read_without_zarr_python(
    reader, out, monkeypatch, shape, chunk, shard, codecs, options
):
    values = sharded(out, shape, chunk, shard, codecs, **options)
    monkeypatch.delattr(zarr.Array, "__getitem__")
    with dask.config.set(NO_FALLBACK):
        slide = pickle.loads(pickle.dumps(reader.open(out)))
        assert_array_equal(reader.host(slide[0]), values, strict=True)
        crop = tuple(slice(n // 3, n - 1) for n in shape)
        assert_array_equal(reader.host(slide[0][crop]), values[crop])
        assert_array_equal(reader.host(reader.open(out, chunks=21)[0]), values)


def test_tensorstores_shards(reader, out):
    values = files.picture(70, 90).transpose(2, 0, 1)
    layout = tensorstore.ChunkLayout(read_chunk_shape=(3, 16, 16), write_chunk_shape=(3, 32, 64))
    spec = {"driver": "zarr3", "kvstore": f"file://{out}"}
    options = {"shape": values.shape, "dtype": tensorstore.uint8, "chunk_layout": layout}
    tensorstore.open(spec, create=True, **options).result().write(values).result()
    with dask.config.set(NO_FALLBACK):
        assert_array_equal(reader.host(reader.open(out)[0]), values)


@pytest.mark.parametrize("shards", [None, (4, 32, 32)])
@pytest.mark.parametrize("compressor", ["blosclz", "bz2"])
def test_rare_codecs_are_decoded_on_the_host_visibly(kernels, out, compressor, shards):
    values = np.random.default_rng(0).integers(0, 9, (5, 70, 90)).astype("u2")
    with warnings.catch_warnings(action="ignore"):  # Of codecs that are not in the specification.
        codec = BloscCodec(cname=compressor) if compressor == "blosclz" else numcodecs.BZ2()
        zarr.create_array(out, data=values, chunks=(2, 16, 16), shards=shards, compressors=codec)
    assert_array_equal(kernels.host(kernels.open(out)[0]), values)
    reason = "blosclz" if compressor == "blosclz" else "zarr-python reads it"
    with dask.config.set(NO_FALLBACK), pytest.raises(FallbackError, match=reason):
        kernels.open(out)[0].compute()


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "order": "F", "dtype": ">u2"},
        {"zarr_format": 2, "compressors": None, "fill_value": None},
        {"compressors": BloscCodec(), "shards": (32, 32)},
        {"filters": TransposeCodec(order=(1, 0)), "shards": (32, 32)},
        {"zarr_format": 2, "filters": [Delta("<u2")]},
        {"compressors": [ZSTD, BloscCodec()], "shards": (32, 32)},
        {"dimension_names": ["x", "y"]},
        {"dimension_names": ["x", "y"], "shards": (32, 32)},
    ],
)
def test_regions_and_thumbnails_of_any_array(reader, out, options):
    values = np.random.default_rng(0).integers(0, 999, (70, 90)).astype("u2")
    zarr.create_array(out, shape=(70, 90), chunks=(16, 16), **{"dtype": "u2"} | options)[:] = values
    slide = reader.open(out, chunks=40)
    assert_array_equal(reader.host(slide[0]), values, strict=True)
    upright = np.transpose if slide.axes == "xy" else np.asarray
    assert_array_equal(
        upright(reader.host(slide.read_region((3, 5), (20, 9)))), upright(values)[5:14, 3:23]
    )
    means = values.reshape(7, 10, 9, 10).mean(axis=(1, 3))
    assert_allclose(reader.host(slide.thumbnail(9)), means, atol=0.501)


def image(path, axes, transforms, shapes=((2, 41, 61), (2, 21, 31)), **others):
    group = zarr.create_group(path)
    for number, shape in enumerate(shapes):
        group.create_array(f"s/{number}", data=np.full(shape, number, "u1"))
    datasets = [
        {"path": f"s/{n}", "coordinateTransformations": t} for n, t in enumerate(transforms)
    ]
    group.attrs["ome"] = {"multiscales": [{"axes": axes, "datasets": datasets, **others}]}
    return group


def scale(*factors):
    return {"type": "scale", "scale": factors}


def test_units_transforms_and_unusual_names(out, tmp_path):
    axes = [
        {"name": "Depth", "type": "space", "unit": "millimeter"},
        {"name": "row", "type": "space", "unit": "nanometer"},
        {"name": "column", "type": "space", "unit": "nanometer"},
    ]
    moved = {"type": "translation", "translation": [0, 1000, 0]}
    transforms = [[scale(1, 250, 100), moved], [scale(1, 500, 200)]]
    image(out, axes, transforms, coordinateTransformations=[scale(2, 2, 2)])
    slide = ga.open(out / "zarr.json")
    assert (slide.axes, slide.downsamples) == ("zyx", (1, 2))
    assert slide.spacing == pytest.approx({"z": 2000, "y": 0.5, "x": 0.2})
    ga.to_zarr(slide, tmp_path / "b.zarr", levels=2)
    dataset = zarrs.read(tmp_path / "b.zarr")[0]["multiscales"][0]["datasets"][1]
    assert dataset["coordinateTransformations"][1]["translation"] == pytest.approx([0, 2.25, 0.1])


def test_scales_that_the_shapes_contradict_are_not_downsamples(out):
    image(out, [*"cyx"], [[scale(1, 1, 1)]] * 2)
    slide = ga.open(out)
    assert (slide.axes, slide.mpp, slide.channel_names) == ("cyx", None, None)
    assert slide.downsamples == pytest.approx([1, 1.96], abs=0.01)


@pytest.mark.parametrize(
    ("shape", "names", "axes"),
    [
        ((9, 9, 3), None, "yxc"),
        ((3, 9, 3), None, "qyx"),
        ((2, 9, 9, 5), None, "qqyx"),
        ((9, 9, 30), ["y", "x", "wavelength"], "yxc"),
        ((9, 9, 8), ["row", "col", "channel"], "yxc"),
        ((3, 9, 9), ["band", "Y", None], "cyx"),
        ((10, 9, 3), ["time", "lat", "lon"], "tyx"),
        ((9, 9), ["time", "channel"], "yx"),
    ],
)
def test_the_axes_of_a_plain_array(out, shape, names, axes):
    zarr.create_array(out, shape=shape, dtype="u1", dimension_names=names)
    assert ga.open(out).axes == axes


def test_an_image_that_has_changed_opens_as_it_is_now(out):
    ga.to_zarr(np.ones((1, 9, 9)), out, axes="tyx")
    assert ga.open(out)[0].shape == (1, 9, 9)
    zarr.open_array(out / "0").append(np.ones((1, 9, 9)))
    assert ga.open(out)[0].sum().compute() == 2 * 81
    layout = {"chunks": (1, 9, 9), "chunk_key_encoding": {"name": "default", "separator": "."}}
    zarr.create_array(out / "0", data=np.ones((2, 9, 9)), overwrite=True, **layout)
    assert ga.open(out)[0].sum().compute() == 2 * 81


@pytest.mark.parametrize("at_url", [False, True])
@pytest.mark.parametrize("codecs", [[BloscCodec()], [BloscCodec(), BloscCodec()]])
@pytest.mark.parametrize("rows", [slice(None), slice(50, 60)])
def test_a_shard_with_its_table_first_that_is_cut_short(out, web, rows, codecs, at_url):
    sharded(out, (64, 64), (16, 16), (64, 64), [BytesCodec(), *codecs], at="start")
    (out / "c/0/0").write_bytes((out / "c/0/0").read_bytes()[:2000])
    with pytest.raises(CorruptTileError, match="cut short"):
        ga.open(f"{web.url}/a.zarr" if at_url else out)[0][rows].compute()


def test_a_plate_gives_its_fields_as_series(out):
    zarr.create_group(out, attributes={"ome": {"plate": {"wells": [{"path": "A/1"}]}}})
    zarr.create_group(
        out / "A/1", attributes={"ome": {"well": {"images": [{"path": p} for p in "01"]}}}
    )
    for number in range(2):
        image(out / f"A/1/{number}", [*"yx"], [[]], [(5 + number, 9)])
    assert ga.open(out, series=1)[0].shape == (6, 9)
    with pytest.raises(ArgumentError, match="has 2 series"):
        ga.open(out, series=2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (zarr.create_group, "no image"),
        (
            lambda path: zarr.create_array(path, shape=(10**12, 9), chunks=(9, 9), dtype="u1"),
            "large",
        ),
        (lambda path: zarr.create_array(path, data=np.arange(5)), "no image"),
        (lambda path: zarr.create_array(path, shape=(2, 2), dtype=str), "no image"),
        (
            lambda path: zarr.create_array(path, shape=(9, 9), chunks=(2**20,) * 2, dtype="u1"),
            "GiB",
        ),
        (lambda path: image(path, [*"yx"], [[], []]), "no array 's/0' with axes 'yx'"),
        (lambda path: image(path, [*"cyx"], [[], [], []]), "no array 's/2'"),
        (lambda path: image(path, [*"cyx"], []), "cannot be read"),
        (lambda path: image(path, [*"cyx"], [[]], datasets=[{"path": "../b"}]), "cannot be read"),
        (lambda path: image(path, [], [[]], coordinateSystems=[]), "has no coordinateSystems"),
        (lambda path: (path.mkdir(), (path / "zarr.json").write_text('{"zarr')), "cannot be read"),
    ],
)
def test_what_is_no_image_is_refused(out, make, cause):
    make(out)
    with pytest.raises(FormatError, match=cause) as raised:
        ga.open(out)
    assert str(out) in str(raised.value)


def test_checksums_of_every_length_and_alignment(kernels):
    rng = np.random.default_rng(0)
    data, lengths = rng.integers(0, 256, 70_000, "u1"), np.r_[0:10, 126:131, 255:258, 4097, 65_537]
    offsets = rng.integers(0, 99, len(lengths))
    expected = [
        google_crc32c.value(data[at:][:n].tobytes()) for at, n in zip(offsets, lengths, strict=True)
    ]
    found = checksums.of_stretches("crc32c", kernels.xp.asarray(data), offsets, lengths)
    assert kernels.host(found).tolist() == expected


@pytest.mark.parametrize("codec", ["zstd", "none", "gzip", "copy"])
def test_any_damage_to_a_shard_is_an_error(reader, tmp_path, out, codec):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", (40, 64, 3), (32, 32))
    ga.to_zarr(reader.open(path), out, codec=codec, chunks=None if codec == "copy" else 32)
    shard, rng = out / "0/c/0/0/0", np.random.default_rng(0)
    sound = shard.read_bytes()
    flipped = [bytearray(sound) for _ in range(8)]
    for data, at in zip(flipped, [0, 5, -1, -20, *rng.integers(len(sound), size=4)], strict=True):
        data[at] ^= 1 << rng.integers(8)
    for number, data in enumerate(
        [*flipped, sound[:-1], sound[:9], b"", sound[7:], bytes(len(sound))]
    ):
        copy = shutil.copytree(out, tmp_path / str(number))
        (copy / "0/c/0/0/0").write_bytes(data)
        with pytest.raises(CorruptTileError, match=rf"{copy}, level 0: (tile|chunk) .* is corrupt"):
            reader.open(copy)[0].compute()


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_a_damaged_chunk_can_be_filled_and_the_others_still_read(reader, out, format):
    values = files.picture(64, 96, 1)
    ga.to_zarr(values, out, format=format, chunks=32)
    with (out / ("0/c/0/0" if format == "0.5" else "0/0/0")).open("r+b") as file:
        file.seek(40)
        file.write(b"junk")
    assert_array_equal(reader.host(reader.open(out)[0][:, 32:]), values[:, 32:])
    values[:32, :32] = 0
    with pytest.warns(CorruptTileWarning, match=r"tile 0 |chunk \(0, 0\)"):
        assert_array_equal(reader.host(reader.open(out, on_error="fill")[0]), values)


@pytest.mark.parametrize("dtype", ["u1", "u4"])
def test_chunks_of_another_size_than_declared_are_refused(reader, out, dtype):
    ga.to_zarr(np.ones((40, 40), "u2"), out, format="array")
    metadata = json.loads((out / "zarr.json").read_text())
    (out / "zarr.json").write_text(json.dumps(metadata | {"data_type": np.dtype(dtype).name}))
    with pytest.raises(CorruptTileError):
        reader.open(out)[0].compute()


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_a_store_that_is_replaced_or_removed_is_not_read_as_empty(device, out, format):
    ga.to_zarr(np.ones((9, 9)), out, format=format)
    slide = device.open(out)
    ga.to_zarr(np.full((9, 9), 25.0), out, format=format, overwrite=True)
    with pytest.raises(FileChangedError):
        slide[0].compute()
    slide = device.open(out)
    assert slide[0].mean().compute() == 25
    shutil.rmtree(out)
    with pytest.raises(MissingFileError):
        slide[0].compute()


def test_operations_run_on_a_converted_slide(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    expected = ga.ndimage.gaussian_filter(pixels, 2, axes=(0, 1), output="f4").transpose(2, 0, 1)
    for codec in ("zstd", "copy"):
        ga.to_zarr(device.open(path), tmp_path / codec, codec=codec, shards="64 KiB")
        slide = device.open(tmp_path / codec, chunks=100)
        smooth = ga.ndimage.gaussian_filter(slide[0], 2, axes=(1, 2), output="f4")
        assert_allclose(device.host(smooth), expected, atol=1e-3)
        assert_allclose(device.host(ga.stats.mean(slide[0], axis=(1, 2))), pixels.mean(axis=(0, 1)))
        assert (device.host(slide.read_region((-9, -9), (5, 5))) == 255).all()


def test_a_store_is_cut_into_the_blocks_that_are_asked_for(out):
    zarr.create_array(out, data=np.ones((128, 192), "u1"), chunks=(32, 32))
    assert ga.open(out, device="cpu", chunks=64)[0].numblocks == (2, 3)
    assert ga.open(out, device="cpu")[0].numblocks == (1, 1)
