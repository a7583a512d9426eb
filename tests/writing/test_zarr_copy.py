"""``codec="copy"``: the scanner's JPEG tiles in OME-Zarr."""

import subprocess
import sys

import dask
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, CorruptTileError, CorruptTileWarning
from tests.support import files, ndpis, zarrs


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.zarr"


def rgb_with_shared_tables(path):
    """As Aperio writes them: nothing in a tile says that it is not YCbCr."""
    shape, tile = (150, 200, 3), (48, 48)
    streams = [files.encode(part, keep_rgb=True) for part in files.cut(files.picture(*shape), tile)]
    pixels, tables = files.paste([*map(files.decode, streams)], shape), files.tables_of(streams[0])
    bare = [files.without(stream, files.DQT, files.DHT, files.APP14) for stream in streams]
    bare = [files.with_component_ids(stream, b"\0\1\2") for stream in bare]
    return files.write_tiff(path, bare, shape, tile, files.RGB, tables), pixels.transpose(2, 0, 1)


def subsampled_with_a_missing_tile(path):
    _, pixels = files.jpeg_tiff(path, change=lambda s: s.__setitem__(1, b""), subsampling="4:2:0")
    pixels[:64, 64:128] = 255
    return path, pixels.transpose(2, 0, 1)


def grey_in_odd_tiles(path):
    return files.jpeg_tiff(path, (90, 700), (33, 35))


def strips_of_which_the_last_is_short(path):
    tifffile.imwrite(path, files.picture(100, 600), compression="jpeg", rowsperstrip=16)
    return path, tifffile.imread(path).transpose(2, 0, 1)


def pages_with_tables_of_their_own(path):
    pages = []
    with tifffile.TiffWriter(path) as tiff:
        for quality in (30, 90):
            stream = files.encode(files.picture(64, 64, seed=quality), quality=quality)
            pages.append(files.decode(stream))
            bare, tables = files.without(stream, files.DQT, files.DHT), files.tables_of(stream)
            layout = {"shape": (64, 64, 3), "dtype": "u1", "tile": (64, 64), "metadata": None}
            tiff.write(iter([bare]), compression="jpeg", jpegtables=tables, **layout)
    return path, np.stack(pages).transpose(3, 0, 1, 2)


def restart_intervals(path):
    page = ndpis.scan(files.picture(300, 360), mcus=5)
    return ndpis.write(path, [page]), page.pixels.transpose(2, 0, 1)


@pytest.mark.parametrize(
    "make",
    [
        rgb_with_shared_tables,
        subsampled_with_a_missing_tile,
        grey_in_odd_tiles,
        strips_of_which_the_last_is_short,
        pages_with_tables_of_their_own,
        restart_intervals,
    ],
)
def test_level_0_is_exact(reader, tmp_path, out, make):
    path, pixels = make(tmp_path / "a.tif")
    ga.to_zarr(reader.open(path), out, codec="copy", levels=3, shards="64 KiB")
    ga.to_zarr(reader.open(out), tmp_path / "again.zarr", codec="copy", levels=1)
    _, levels = zarrs.read(out)
    assert_array_equal(levels[0], pixels)
    assert_array_equal(zarrs.read(tmp_path / "again.zarr")[1][0], pixels)
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        for ours, theirs in zip(reader.open(out), levels, strict=True):
            assert_array_equal(reader.host(ours), theirs)
        assert_array_equal(reader.host(reader.open(out)[0][1:, ..., 5:55]), pixels[1:, ..., 5:55])


@pytest.mark.parametrize("quality", [30, 70, 95, None])
def test_the_output_is_small_and_its_levels_are_true(device, public_data, tmp_path, out, quality):
    source = public_data / "slides/svs/CMU-1-Small-Region.svs"
    if quality:
        pixels, source = tifffile.imread(source), tmp_path / "a.tif"
        options = {"compression": "jpeg", "compressionargs": {"level": quality}}
        tifffile.imwrite(source, pixels, tile=(256, 256), **options)
    ga.to_zarr(device.open(source), out, codec="copy")
    with tifffile.TiffFile(source) as tiff:
        level_0 = sum(tiff.pages.first.databytecounts)
    assert sum(map(len, zarrs.contents(out).values())) < 1.5 * level_0
    zarrs.validate(public_data, out, "strict_image")
    exact, *coarser = zarrs.read(out)[1]
    assert len(coarser) == 3
    for level in coarser:
        exact = zarrs.quads(exact).mean(axis=0)
        assert abs(level - exact).mean() < 7
        assert abs(level.mean() - exact.mean()) < 0.5


def test_a_sparse_slide_stays_small(tmp_path, out):
    def thin(streams):
        streams[:] = [stream if n in (0, 1, 16, 17) else b"" for n, stream in enumerate(streams)]

    path, _ = files.jpeg_tiff(tmp_path / "a.tif", (2048, 2048, 3), (128, 128), thin, quality=90)
    ga.to_zarr(ga.open(path), out, codec="copy", levels=2)
    assert sum(map(len, zarrs.contents(out).values())) < 1.5 * path.stat().st_size
    assert (zarrs.read(out)[1][1][:, 128:] == 255).all()


def test_a_tile_that_was_filled_is_not_copied(reader, tmp_path, out):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif", change=lambda s: s.__setitem__(6, b"junk"))
    with pytest.warns(CorruptTileWarning):
        ga.to_zarr(reader.open(path, on_error="fill"), out, codec="copy")
    pixels[64:128, 64:128] = 255
    assert_array_equal(zarrs.read(out)[1][0], pixels.transpose(2, 0, 1))


def test_a_chunk_is_the_scanners_bytes(tmp_path, out):
    streams = []
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", change=streams.extend)
    ga.to_zarr(ga.open(path), out, codec="copy")
    (shard,) = zarrs.contents(out / "0/c").values()
    assert all(stream in shard for stream in streams)


def test_zarr_python_finds_the_codec_by_its_entry_point(tmp_path, out):
    from importlib.metadata import entry_points

    if "gpuarrays.jpeg" not in entry_points(group="zarr.codecs").names:
        pytest.skip("gpuarrays is on the path, but not installed")
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path), out, codec="copy")
    script = "import zarr; print(zarr.open_array('a.zarr/0')[...].sum())"
    assert (
        int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == pixels.sum()
    )
    with pytest.raises(ArgumentError, match="cannot be changed"):
        zarr.open_array(out / "0", mode="r+")[0, 0, 0] = 1
    with pytest.raises(ValueError, match=r"gpuarrays\.jpeg"):
        zarrs.by_tensorstore(out / "0")


def test_what_cannot_be_copied_is_refused(device, tmp_path, out):
    tifffile.imwrite(tmp_path / "a.tif", files.picture(40, 40), compression="zlib")
    with pytest.raises(ArgumentError, match="has deflate of uint8; use another codec"):
        ga.to_zarr(device.open(tmp_path / "a.tif"), out, codec="copy")
    tifffile.imwrite(tmp_path / "c.tif", files.picture(40, 40), compression="jpeg2000")
    with pytest.raises(ArgumentError, match=r"has JPEG 2000 tiles.*to_tiff copies them"):
        ga.to_zarr(device.open(tmp_path / "c.tif"), out, codec="copy")
    path, _ = files.jpeg_tiff(tmp_path / "b.tif", change=lambda s: s.__setitem__(3, b"junk"))
    for options in ({"format": "0.4"}, {"format": "array"}, {"chunks": 64}, {"axes": "xyc"}):
        with pytest.raises(ArgumentError):
            ga.to_zarr(device.open(path), out, codec="copy", **options)
    with pytest.raises(CorruptTileError, match="tile 3"):
        ga.to_zarr(device.open(path), out, codec="copy")
    assert not out.exists()
