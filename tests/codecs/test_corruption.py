"""A damaged tile is named, harms no other, and takes no kernel out of bounds."""

import pickle
import re
import shutil

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import CorruptTileError, CorruptTileWarning, FileChangedError, FormatError
from tests.support import files, mutate, sanitised

NOISE = np.random.default_rng(0).integers(0, 255, 10_000, np.uint8).tobytes()
DAMAGE = {
    "all noise": lambda s: NOISE[: len(s)],
    "all zeros": lambda s: bytes(len(s)),
    "noise in the scan": lambda s: s[:700] + NOISE[:600] + s[1300:],
    "zeros in the scan": lambda s: s[:700] + bytes(600) + s[1300:],
    "zeros to the end": lambda s: s[:900] + bytes(len(s)),
    "zeros up to the end marker": lambda s: s[:900] + bytes(len(s)) + s[-2:],
    "marker in the scan": lambda s: s[:900] + b"\xff\xd3" + s[902:],
    "cut in the scan": lambda s: s[:900],
    "cut and closed": lambda s: s[:900] + b"\xff\xd9",
    "cut in the header": lambda s: s[:100],
    "no tables": lambda s: files.without(s, files.DQT),
    "frame too small": lambda s: files.encode(files.picture(64, 32)),
    "frame too large": lambda s: files.encode(files.picture(64, 128)),
    "grey among colour": lambda s: files.encode(files.picture(64, 64, 1)),
}


@pytest.mark.usefixtures("no_help_from_the_host")
@pytest.mark.parametrize("restarts", [0, 4])
@pytest.mark.parametrize("kind", DAMAGE)
def test_one_damaged_tile(reader, tmp_path, kind, restarts):
    def damage(streams):
        streams[7] = DAMAGE[kind](streams[7])

    path, pixels = files.jpeg_tiff(
        tmp_path / "a.tif", change=damage, restart_marker_blocks=restarts
    )
    named = rf"{re.escape(str(path))}, level 0: tile 7 \(row 1, column 2\)"
    level = reader.open(path)[0]
    with pytest.raises(CorruptTileError, match=named):
        level.sum().compute()
    for around in (np.s_[:64], np.s_[128:], np.s_[:, :128], np.s_[60:70, 192:]):
        assert_array_equal(reader.host(level[around]), pixels[around])

    with pytest.warns(CorruptTileWarning, match=named):
        filled = reader.host(reader.open(path, on_error="fill")[0][70:])
    pixels[64:128, 128:192] = 255
    assert_array_equal(filled, pixels[70:])


@pytest.mark.parametrize("compression", ["zlib", "zstd", "lzw", "png", "jpeg2000"])
def test_a_damaged_tile_of_a_host_codec(reader, tmp_path, compression):
    path, pixels = tmp_path / "a.tif", files.picture(64, 96)
    tifffile.imwrite(path, pixels, tile=(32, 32), compression=compression)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[4])
        file.write(NOISE[: tiff.pages[0].databytecounts[4]])
    with pytest.raises(CorruptTileError, match="level 0: tile 4"):
        reader.open(path)[0].compute()
    assert_array_equal(reader.host(reader.open(path)[0][:32]), pixels[:32])


@pytest.mark.parametrize("kind", ["12-bit", "cmyk"])
def test_a_damaged_scan_of_a_rare_kind_of_jpeg(tmp_path, kind):
    path, options = tmp_path / "a.tif", {"tile": (64, 64), "compression": "jpeg"}
    if kind == "cmyk":
        tifffile.imwrite(path, files.picture(64, 128, 4), photometric="separated", **options)
    else:
        tifffile.imwrite(
            path, files.picture(64, 128, 1) * np.uint16(16), bitspersample=12, **options
        )
    assert_array_equal(ga.open(path, device="cpu")[0].compute(), tifffile.imread(path))
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        length = tiff.pages[0].databytecounts[1]
        file.seek(tiff.pages[0].dataoffsets[1] + length // 2)
        file.write(NOISE[: length // 2 - 2])
    with pytest.raises(CorruptTileError, match="level 0: tile 1 "):
        ga.open(path, device="cpu")[0].compute()


def test_a_damaged_restart_interval_of_an_ndpi_file(reader, public_data, tmp_path):
    path = shutil.copyfile(public_data / "slides/ndpi/test3-TRITC.ndpi", tmp_path / "a.tif")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        pixels, length = tiff.asarray()[:32], tiff.pages[0].databytecounts[1]
        file.seek(tiff.pages[0].dataoffsets[1] + length // 2)
        file.write(NOISE[: length // 2 - 2])
    with pytest.raises(CorruptTileError, match="level 0: tile 1 "):
        reader.open(path)[0][:32].compute()
    assert_array_equal(reader.host(reader.open(path)[0][16:32]), pixels[16:])


@pytest.mark.parametrize(
    "tags",
    [{324: [8, 2**31]}, {324: [8, 0]}, {325: [768, 2**32 - 1]}, {325: [768, 700]}],
    ids=["beyond the end", "at offset 0", "too long", "too short"],
)
def test_a_wrong_index_entry(reader, tmp_path, tags):
    pixels = files.picture(16, 32)
    tiles = [tile.tobytes() for tile in files.cut(pixels, (16, 16))]
    path = tmp_path / "a.tif"
    files.write_tiff(path, tiles, pixels.shape, (16, 16), files.RGB, tags={259: [1]} | tags)
    with pytest.raises(CorruptTileError, match="tile 1 "):
        reader.open(path)[0].compute()
    with pytest.warns(CorruptTileWarning):
        filled = reader.host(reader.open(path, on_error="fill")[0])
    pixels[:, 16:] = 255
    assert_array_equal(filled, pixels)


@pytest.mark.parametrize("count", [19, 24])
def test_an_index_with_the_wrong_number_of_tiles(tmp_path, count):
    streams = [files.encode(files.picture(64, 64))] * count
    path = files.write_tiff(tmp_path / "a.tif", streams, (200, 300, 3), (64, 64))
    with pytest.raises(FormatError, match=f"needs 20 tiles, and its index lists {count}"):
        ga.open(path)


@pytest.mark.parametrize("subifds", [None, 1])
def test_a_file_that_has_lost_its_later_levels(tmp_path, subifds):
    path, pixels = tmp_path / "a.tif", files.picture(128, 128)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, tile=(32, 32), subifds=subifds, metadata=None)
        tiff.write(pixels[::2, ::2], tile=(32, 32), subfiletype=1, metadata=None)
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(FormatError, match=r"a\.tif has lost levels.*cut off.*on_error='fill'"):
        ga.open(path)
    with pytest.warns(ga.errors.TruncatedFileWarning, match=r"a\.tif has lost levels"):
        slide = ga.open(path, device="cpu", on_error="fill")
    assert_array_equal(slide[0][:64].compute(), pixels[:64])


@pytest.mark.parametrize("bigtiff", [False, True])
def test_a_file_that_has_lost_only_its_xml(tmp_path, bigtiff):
    path, pixels = tmp_path / "a.tif", files.picture(64, 64)
    tifffile.imwrite(path, pixels, ome=True, bigtiff=bigtiff, metadata={"PhysicalSizeX": 0.5})
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(FormatError, match=r"a\.tif has lost .* metadata"):
        ga.open(path)
    with pytest.warns(ga.errors.TruncatedFileWarning):
        assert_array_equal(ga.open(path, device="cpu", on_error="fill")[0].compute(), pixels)


@pytest.mark.parametrize("page", [0, 1])
def test_a_file_that_has_lost_the_end_of_a_list_of_levels(tmp_path, page):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(np.zeros((2, 64, 64), "u1"), subifds=1)
        tiff.write(np.zeros((2, 32, 32), "u1"), subfiletype=1)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        levels = tiff.pages[page].tags["SubIFDs"]
        levels.overwrite(levels.value * 3)  # It moves to the end of the file.
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(FormatError, match="has lost levels"):
        ga.open(path)


def test_a_level_whose_directory_is_overwritten(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        for edge in (128, 64):
            tiff.write(files.picture(edge, edge), tile=(32, 32), metadata=None)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[1].offset)
        file.write(b"\xff" * 40)
    with pytest.raises(FormatError, match=r"a\.tif .*damaged"):
        ga.open(path)


@pytest.mark.parametrize("keep", [0, 3, 4, 9, 2000, -40])
def test_a_file_that_is_cut_off(tmp_path, keep):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(FormatError, match=r"a\.tif"):
        ga.open(path)


def test_a_file_that_changes_after_opening(reader, tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif")
    level = reader.open(path)[0]
    level.compute()
    _, new = files.jpeg_tiff(path, quality=30)
    with pytest.raises(FileChangedError, match=r"a\.tif"):
        level.compute()
    assert reader.open(path)[0].name != level.name
    assert_array_equal(reader.host(reader.open(path)[0]), new)


@pytest.mark.parametrize("name", ga.errors.__all__)
def test_errors_survive_the_trip_from_a_worker(name):
    error = pickle.loads(pickle.dumps(getattr(ga.errors, name)("why")))
    assert (type(error).__name__, str(error)) == (name, "why")


def test_mutated_streams(kernels, tmp_path):
    assert mutate.run(tmp_path, rounds=28).total() == 28 * 66


def test_mutated_restart_intervals(kernels, tmp_path):
    assert mutate.run_bare(tmp_path, rounds=16).total() > 16 * 30


@pytest.mark.slow
def test_mutated_streams_under_address_sanitizer():
    assert "reported" in sanitised.run("tests.support.mutate", 84)
