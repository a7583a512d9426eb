"""Arrays in any layout and any common codec are read by our own reader, on disk and at a URL."""

import itertools
import pickle
import resource
import tracemalloc
import warnings
import zipfile
from collections import Counter

import dask
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import CorruptTileError, CorruptTileWarning
from tests.support import files, zarrs

NO_FALLBACK = {"gpuarrays.fallback.codec": "raise"}
DTYPES = ("?", "u1", "i2", "u2", "f2", "u4", "f4", "i8", "f8", "c8", "c16")
BLOSC = [
    {"cname": name, "clevel": 5, "shuffle": shuffle}
    for name, shuffle in (("lz4", 1), ("lz4hc", 2), ("zstd", 2), ("zlib", 0))
]
COMPRESSORS = [
    None,
    *({"id": name, "level": 2} for name in ("zstd", "gzip", "zlib")),
    {"id": "lz4"},
    *({"id": "blosc", **settings} for settings in BLOSC),
]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.zarr"


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def codec(name, /, **settings):
    return {"name": name, "configuration": settings} if settings else {"name": name}


def v3_compressor(compressor, dtype):
    settings = {key: value for key, value in compressor.items() if key != "id"}
    if compressor["id"] == "blosc":
        shuffle = ("noshuffle", "shuffle", "bitshuffle")[settings["shuffle"]]
        settings |= {"shuffle": shuffle, "typesize": dtype.itemsize, "blocksize": 0}
    if compressor["id"] in ("zlib", "lz4"):
        return {"name": f"numcodecs.{compressor['id']}", "configuration": settings}
    return codec(compressor["id"], **settings)


def random_store(path, rng):
    """Written by TensorStore or zarr-python, with a corner left out. Returns its values."""
    axes = rng.permutation([*"yx", *rng.permutation([*"czt"])[: rng.integers(4)]]).tolist()
    shape = [int(rng.integers(9, 60) if a in "yx" else rng.integers(1, 6)) for a in axes]
    chunk = [pick(rng, (7, 16, 20, 64) if a in "yx" else (1, 1, 2, 3)) for a in axes]
    chunk = [n if rng.random() < 0.2 else edge for n, edge in zip(shape, chunk, strict=True)]
    dtype, compressor = np.dtype(pick(rng, DTYPES)), pick(rng, COMPRESSORS)
    fill = {"b": True, "f": "NaN", "c": [1.0, -2.0]}.get(dtype.kind, 7)
    separator, big = pick(rng, "./"), rng.random() < 0.4
    if is_v2 := rng.random() < 0.4:
        fill = pick(rng, (fill, None))
        metadata = {
            "chunks": chunk,
            "dtype": dtype.newbyteorder(">" if big else "<").str,
            "order": pick(rng, "CF"),
            "compressor": compressor,
            "filters": None,
            "dimension_separator": separator,
        }
    else:
        codecs = [codec("transpose", order=rng.permutation(len(axes)).tolist())] * rng.integers(3)
        codecs.append(codec("bytes", endian="big" if big else "little"))
        codecs += [v3_compressor(compressor, dtype)] if compressor else []
        codecs += [codec("crc32c")] * rng.integers(2)
        if rng.random() < 0.6:
            order = rng.permutation(len(axes)).tolist() if rng.random() < 0.4 else []
            # zarr-python holds a transposed chunk against the shard as it is before the transpose.
            chunk = [pick(rng, (1, 2, 4, 8)) for _ in axes] if order else chunk
            sharding = codec(
                "sharding_indexed",
                chunk_shape=[chunk[axis] for axis in order] or chunk,
                codecs=codecs,
                index_codecs=[
                    codec("bytes", endian="little"),
                    *[codec("crc32c")] * rng.integers(2),
                ],
                index_location=pick(rng, ("start", "end")),
            )
            codecs = [codec("transpose", order=order)] * bool(order) + [sharding]
            chunk = [(8 if order else edge) * int(rng.integers(1, 4)) for edge in chunk]
        metadata = {
            "data_type": dtype.name,
            "chunk_grid": codec("regular", chunk_shape=chunk),
            "chunk_key_encoding": codec(pick(rng, ("default", "v2")), separator=separator),
            "codecs": codecs,
            "dimension_names": axes,
        }
    metadata |= {"shape": shape, "fill_value": fill}
    blank = complex(*fill) if isinstance(fill, list) else float(fill or 0)
    numbers = rng.integers(0, 2 if dtype.kind == "b" else 99, shape)
    values = (numbers * (1 + 2j) if dtype.kind == "c" else numbers).astype(dtype)
    written = tuple(slice(n // 2 * (a in "yx"), None) for a, n in zip(axes, shape, strict=True))
    expected = np.full(shape, blank).astype(dtype)
    expected[written] = values[written]

    theirs = "numcodecs" in str(metadata) or compressor == {"id": "lz4"}
    by = "zarr-python" if theirs or rng.random() < 0.3 else "tensorstore"
    zarrs.write_array(path, metadata, written, values[written], by=by)
    if is_v2:
        zarr.open_array(path).attrs["_ARRAY_DIMENSIONS"] = axes
    return expected


@pytest.mark.parametrize("seed", range(84))
def test_any_layout_gives_what_was_written(reader, out, web, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore"):  # Of codecs that are not in the specification.
        values = random_store(out, rng)
    monkeypatch.delattr(zarr.Array, "__getitem__")
    if seed >= 60:
        method = zipfile.ZIP_STORED if seed % 3 else zipfile.ZIP_DEFLATED
        out = zarrs.zipped(out, out.with_suffix(".zip"), method, zip64=rng.random() < 0.5)
    place = f"{web.url}/{out.name}" if seed % 4 == 0 else out
    slide = pickle.loads(pickle.dumps(reader.open(place)))
    crop = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in values.shape)
    with dask.config.set(NO_FALLBACK):
        assert_array_equal(reader.host(slide[0]), values, strict=True)
        assert_array_equal(reader.host(slide[0][crop]), values[crop], strict=True)
    plane, corners = (slide.axes.index("y"), slide.axes.index("x")), rng.integers(0, 5, (3, 2))
    for patch, (x, y) in zip(reader.host(slide.read_patches(corners, 5)), corners, strict=True):
        expected = np.moveaxis(values, plane, (0, 1))[y : y + 5, x : x + 5]
        assert_array_equal(np.moveaxis(patch, plane, (0, 1)), expected)


@pytest.mark.parametrize("channels", [1, 2, 5, 8])
def test_interleaved_channels_in_any_chunks_stay_on_the_device(reader, out, tmp_path, channels):
    values = np.random.default_rng(0).integers(0, 999, (70, 90, 5)).astype("u2")
    zarr.create_array(out, data=values, chunks=(32, 32, channels), dimension_names=[*"yxc"])
    slide = reader.open(out)
    with dask.config.set(NO_FALLBACK):
        assert_array_equal(reader.host(slide.read_patches([(30, 20)], 40))[0], values[20:60, 30:70])
        assert_array_equal(reader.host(slide[0][..., 3]), values[..., 3])
        ga.to_zarr(slide, tmp_path / "b.zarr", codec="none")
    assert_array_equal(zarrs.read(tmp_path / "b.zarr")[1][0], values.transpose(2, 0, 1))


@pytest.mark.parametrize(
    "options",
    [{"codec": "gzip"}, *({"format": "0.4", "codec": c} for c in ("zlib", "gzip", "zstd", "none"))],
    ids=str,
)
def test_our_own_outputs(reader, out, monkeypatch, options):
    ga.to_zarr(values := files.picture(70, 90, 1), out, **zarrs.SMALL | options)
    monkeypatch.delattr(zarr.Array, "__getitem__")
    with dask.config.set(NO_FALLBACK):
        assert_array_equal(reader.host(reader.open(out)[0]), values)


@pytest.mark.parametrize(("shards", "each"), [(None, 1), ((4, 64, 64), 2)])
def test_a_chunk_takes_one_request_and_a_shard_two(reader, out, web, shards, each):
    values = np.random.default_rng(0).integers(1, 99, (4, 128, 128)).astype("u1")
    array = zarr.create_array(out, data=values, chunks=(2, 32, 32), shards=shards)
    slide = reader.open(f"{web.url}/a.zarr")
    web.requests.clear()
    assert_array_equal(reader.host(slide[0][:, 9:]), values[:, 9:])
    counts = Counter(request.path for request in web.requests)
    assert list(counts.values()) == [each] * (4 if shards else array.nchunks)


@pytest.mark.parametrize("at_url", [False, True])
@pytest.mark.parametrize("compressors", ["auto", None])
@pytest.mark.parametrize("keep", [0, 1, -1])
def test_a_chunk_that_is_cut_short_is_one_error(reader, out, web, at_url, compressors, keep):
    values = np.random.default_rng(0).integers(1, 99, (4, 64, 64)).astype("u2")
    zarr.create_array(out, data=values, chunks=(4, 32, 32), compressors=compressors)
    (out / "c/0/1/0").write_bytes((out / "c/0/1/0").read_bytes()[:keep])
    place = f"{web.url}/a.zarr" if at_url else out
    with pytest.raises(CorruptTileError, match="in c/0/1/0"):
        reader.open(place)[0].compute()
    values[:, 32:, :32] = 0
    with pytest.warns(CorruptTileWarning) as caught:
        assert_array_equal(reader.host(reader.open(place, on_error="fill")[0]), values)
    assert [warning.category for warning in caught].count(CorruptTileWarning) == 1


def test_a_table_at_a_url_cannot_ask_for_any_amount_of_memory(out, web):
    index = [codec("bytes", endian="little")]
    sharding = codec("sharding_indexed", chunk_shape=[8, 8], codecs=index, index_codecs=index)
    layout = {"chunks": (8, 8), "serializer": sharding, "compressors": None}
    zarr.create_array(out, data=np.ones((8, 8), "u1"), **layout)
    (out / "c/0/0").write_bytes(bytes(64) + np.array([0, 1 << 40], "<i8").tobytes())
    with pytest.raises(CorruptTileError, match="table is wrong"):
        ga.open(f"{web.url}/a.zarr", device="cpu")[0].compute()


@pytest.mark.parametrize("at_url", [False, True])
def test_a_file_far_longer_than_its_chunk_is_not_read(reader, out, web, monkeypatch, at_url):
    zarr.create_array(out, data=(values := np.ones((64, 64), "u1")), chunks=(32, 32))
    (out / "c/0/0").write_bytes(long := bytes(32 << 20))
    slide = reader.open(f"{web.url}/a.zarr" if at_url else out, on_error="fill")
    read = type(out).read_bytes  # The server shares this process, and must not count.
    monkeypatch.setattr(
        type(out), "read_bytes", lambda path: long if path == out / "c/0/0" else read(path)
    )
    values[:32, :32] = 0
    with pytest.warns(CorruptTileWarning, match="c/0/0 has over"):
        assert_array_equal(reader.host(slide[0]), values)
    with pytest.warns(CorruptTileWarning):
        assert peak_of(lambda: slide.read_region((0, 0), (64, 64))) < len(long) // 4


def test_the_padding_of_channels_takes_no_memory(out):
    values = np.random.default_rng(0).integers(0, 99, (1024, 1024, 3), "u1")
    zarr.create_array(out, data=values, chunks=(64, 64, 64))
    slide = ga.open(out, device="cpu")
    assert_array_equal(slide.read_region((0, 0), (1024, 1024)), values)
    assert_array_equal(slide.read_patches([(50, 60)], 20)[0], values[60:80, 50:70])
    assert peak_of(lambda: slide.read_region((0, 0), (1024, 1024))) < 16 * values.nbytes


@pytest.mark.parametrize("edge", [8, 384])
def test_more_chunks_than_descriptors(reader, out, edge):
    tile = np.random.default_rng(0).integers(1, 255, (edge, edge), "u1")
    zarr.create_array(
        out, shape=(20 * edge, 30 * edge), chunks=tile.shape, dtype="u1", compressors=None
    )
    for row, column in itertools.product(range(20), range(30)):
        (out / f"c/{row}").mkdir(parents=True, exist_ok=True)
        (tile ^ (row + column)).tofile(out / f"c/{row}/{column}")
    slide, limits = reader.open(out, chunks=-1), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        found = reader.host(slide[0])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_array_equal(found, zarrs.by_tensorstore(out))
