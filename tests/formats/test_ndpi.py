"""Hamamatsu NDPI: restart intervals are tiles, and equal OpenSlide's and tifffile's."""

import shutil
import struct

import dask
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import (
    ArgumentError,
    CorruptTileError,
    CorruptTileWarning,
    FormatError,
    GPUArraysError,
)
from tests.support import files, ndpis
from tests.support.files import SAMPLINGS, picture
from tests.support.ndpis import (
    CAPTURE_MODE,
    FILTER_SET,
    HIGH_WORDS,
    LENS,
    SETTINGS,
    STARTS,
    Z_OFFSET,
)

pytestmark = pytest.mark.usefixtures("no_help_from_the_host")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan [1] é"


def host_may_decode():
    return dask.config.set({"gpuarrays.fallback.codec": "allow"})


def by_openslide(path, location, size):
    with pytest.importorskip("openslide").OpenSlide(path) as slide:
        assert slide.properties["openslide.vendor"] == "hamamatsu"
        return np.asarray(slide.read_region(location, 0, size))[..., :3]


@pytest.mark.parametrize("gap", [0, 1 << 32])
def test_short_text_lies_outside_its_entry(tmp_path, gap):
    names, pixels = ("Cy5", "A", "DAPI"), files.picture(16, 64, 1)
    pages = [ndpis.scan(pixels, tags={ndpis.FILTER_SET: name, 272: "C9"}) for name in names]
    slide = ga.open(ndpis.write(tmp_path / "a.ndpi", pages, gap=gap))
    assert (slide.channel_names, slide.properties["tiff.Model"]) == (names, "C9")
    assert slide.properties["hamamatsu.FilterSet"] == "Cy5"


def test_a_scanners_file(reader, public_data, path):
    ((source, entry),) = files.public_files(public_data, "ndpi")
    slide = reader.open(shutil.copyfile(source, path))
    found = [files.digest(reader.host(slide[n])) for n in range(len(slide))]
    assert found == [level["sha256"] for level in entry["levels"]]
    for other in entry["other_series"]:
        image = reader.host(slide.associated[other["name"].lower()])
        assert files.digest(image) == other["levels"][0]["sha256"]
    assert slide.mpp == pytest.approx(entry["mpp"])


def test_properties_equal_openslides(public_data):
    ((source, _),) = files.public_files(public_data, "ndpi")
    with pytest.importorskip("openslide").OpenSlide(source) as slide:
        theirs = {k: v for k, v in slide.properties.items() if k.startswith("hamamatsu.")}
    expected = {key: value for key, value in theirs.items() if ";" not in key}
    assert len(expected) > 50
    assert expected.items() <= ga.open(source, device="cpu").properties.items()


@pytest.mark.parametrize("sampling", [*SAMPLINGS, "grey"])
@pytest.mark.parametrize(("shape", "mcus"), [((48, 192), 3), ((45, 187), 1), ((45, 187), 12)])
def test_each_interval_is_decoded_alone(reader, path, sampling, shape, mcus):
    samples, sampling = (1, "4:4:4") if sampling == "grey" else (3, sampling)
    page = ndpis.scan(picture(*shape, samples), mcus, subsampling=sampling)
    level = reader.open(ndpis.write(path, [page]))[0]
    assert_array_equal(reader.host(level), page.pixels)
    assert_array_equal(reader.host(level[5:43, 20:170]), page.pixels[5:43, 20:170])
    with tifffile.TiffFile(path, is_ndpi=True) as tiff:
        tiles = [tile[0] for tile, _, _ in tiff.pages.first.segments()]
    assert_array_equal(files.paste(tiles, shape).squeeze(), page.pixels)


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:2"])
def test_built_files_equal_openslide(reader, path, sampling):
    """OpenSlide cannot read 4:2:0."""
    ndpis.write(path, [ndpis.scan(picture(64, 256), subsampling=sampling)])
    assert_array_equal(reader.host(reader.open(path)[0]), by_openslide(path, (0, 0), (256, 64)))


def test_levels_photographs_and_metadata(reader, path):
    settings = b"\xef\xbb\xbfProduct = C13220\r\n\r\n;Note=x\r\nStray=\xb5m\r\n"
    tags = {SETTINGS: settings, 65422: -1200, 65427: "case 7"}
    levels = [ndpis.scan(picture(64, 128), tags=tags), ndpis.whole(picture(16, 32), {LENS: 5})]
    macro, mask = ndpis.whole(picture(30, 90), {LENS: -1}), picture(10, 30, 1)
    mapped = ndpis.Page(mask.shape, b"", [mask.tobytes()], {LENS: -2, 259: 1, STARTS: None})
    slide = reader.open(ndpis.write(path, [*levels, macro, mapped]))
    assert (slide.axes, slide.mpp, slide.downsamples) == ("yxc", (0.25, 0.5), (1, 4))
    assert slide.channel_names == ("red", "green", "blue")
    for n, level in enumerate(levels):
        assert_array_equal(reader.host(slide[n]), level.pixels)
    assert_array_equal(reader.host(slide.associated["macro"]), macro.pixels)
    assert_array_equal(reader.host(slide.associated["map"]), mask)
    fields = {k.removeprefix("hamamatsu."): v for k, v in slide.properties.items()}
    assert (fields["Product"], fields["SourceLens"]) == ("C13220", "20")
    assert (fields["XOffsetFromSlideCentre"], fields["Reference"]) == ("-1200", "case 7")
    with pytest.raises(ArgumentError, match="no series 1"):
        ga.open(path, series=1)


def test_focal_planes(reader, path):
    """Each has tables of its own. The coarsest level has only one plane, and is left out."""
    pages = {
        (step, z): ndpis.scan(
            picture(32 // step, 64, seed=q)[:, ::step], 2, {Z_OFFSET: z}, quality=q
        )
        for z, q in ((0, 90), (-1500, 50), (1500, 70))
        for step in (1, 2)
    }
    slide = reader.open(ndpis.write(path, [*pages.values(), ndpis.whole(picture(8, 16))]))
    assert (slide.axes, len(slide), slide.spacing["z"]) == ("zyxc", 2, 1.5)
    for n, step in enumerate((1, 2)):
        expected = [pages[step, z].pixels for z in (-1500, 0, 1500)]
        assert_array_equal(reader.host(slide[n]), expected)
        assert_array_equal(reader.host(slide[n][1:]), expected[1:])


def test_filter_sets_are_channels(reader, path):
    pages = [
        ndpis.scan(picture(16, 64, 1, seed=z + len(name)), tags={FILTER_SET: name, Z_OFFSET: z})
        for z in (0, 500)
        for name in ("TRITC", "DAPI")
    ]
    slide = reader.open(ndpis.write(path, pages))
    assert (slide.axes, slide.channel_names) == ("czyx", ("TRITC", "DAPI"))
    expected = [[page.pixels for page in pages[c::2]] for c in range(2)]
    assert_array_equal(reader.host(slide[0]), expected)


@pytest.mark.parametrize("shape", [(16, 66_048), (65_544, 64)])
def test_an_edge_that_jpeg_cannot_hold(reader, path, shape):
    part = ndpis.scan(picture(8, 64), 8).pixels
    ndpis.write(path, [ndpis.repeated(picture(8, 64), shape, 8)])
    level = reader.open(path)[0]
    assert level.shape == (*shape, 3)
    corner = reader.host(level[-16:, -64:])
    assert_array_equal(corner, np.tile(part, (2, 1, 1)))
    assert_array_equal(corner, by_openslide(path, (shape[1] - 64, shape[0] - 16), (64, 16)))


def test_directories_beyond_4_gib(reader, path):
    pages = [ndpis.scan(picture(32, 64)), ndpis.whole(picture(16, 32))]
    slide = reader.open(ndpis.write(path, pages, gap=5 << 30))
    for n, page in enumerate(pages):
        assert_array_equal(reader.host(slide[n]), page.pixels)
    assert_array_equal(pages[0].pixels, by_openslide(path, (0, 0), (64, 32)))


@pytest.mark.parametrize("tags", [{}, {HIGH_WORDS: None}], ids=["high words", "wrapped"])
def test_a_level_of_over_4_gib(reader, path, tags):
    page = ndpis.scan(picture(64, 128), tags=tags)
    for at in (27, 20, 11, 4):
        page.intervals.insert(at, 3 << 30)
    assert_array_equal(reader.host(reader.open(ndpis.write(path, [page]))[0]), page.pixels)


def test_ndpi_tags_in_a_plain_tiff_file(reader, path):
    page = ndpis.scan(picture(32, 64))
    stream = page.header + b"".join(page.intervals)
    files.write_tiff(path, [stream], page.shape, 32, tags={271: "Hamamatsu", 65420: [1]})
    assert_array_equal(reader.host(reader.open(path, chunks=8)[0]), page.pixels)


WRONG_STARTS = {
    "missing": None,
    "zeros": lambda starts: 0 * starts,
    "too few": lambda starts: starts[:-3],
    "of the markers": lambda starts: starts - 2,
    "drifting": lambda starts: starts + np.arange(len(starts)) // 20,
    "shuffled": lambda starts: np.random.default_rng(0).permutation(starts),
    "beyond the end": lambda starts: starts + (starts > starts[9]) * 2**30,
}


@pytest.mark.parametrize("kind", WRONG_STARTS)
def test_markers_are_searched_for(reader, path, kind, monkeypatch):
    monkeypatch.setattr("gpuarrays.formats.tiff.ndpi.intervals._SEARCH_BYTES", 7)
    page = ndpis.scan(picture(64, 128), tags={STARTS: WRONG_STARTS[kind]})
    assert_array_equal(reader.host(reader.open(ndpis.write(path, [page]))[0]), page.pixels)


@pytest.mark.parametrize(
    "options",
    [{"restart_marker_blocks": 5}, {"restart_marker_rows": 2}, {"progressive": True}],
    ids=str,
)
def test_intervals_that_are_no_tiles(reader, path, options):
    page = ndpis.whole(picture(56, 128), **{"restart_marker_blocks": 4} | options)
    with host_may_decode():
        assert_array_equal(reader.host(reader.open(ndpis.write(path, [page]))[0]), page.pixels)


@pytest.mark.parametrize("build", [ndpis.scan, ndpis.whole])
def test_a_stream_that_is_larger_than_its_page(reader, path, build):
    page = build(picture(64, 128), tags={256: 70, 257: 30})
    level = reader.open(ndpis.write(path, [page]))[0]
    assert_array_equal(reader.host(level), page.pixels[:30, :70])


def test_the_stream_wins_over_the_capture_mode(reader, path):
    page = ndpis.scan(picture(32, 64), tags={CAPTURE_MODE: 7})
    slide = reader.open(ndpis.write(path, [page]))
    assert_array_equal(reader.host(slide[0]), page.pixels)
    assert slide.channel_names == ("red", "green", "blue")


def test_jpeg_xr_of_16_bits(reader, path):
    """Its tags claim 8-bit RGB."""
    pixels = picture(32, 48, 1) * np.uint16(200)
    tags = {259: 22610, 262: files.RGB, CAPTURE_MODE: 7, STARTS: None}
    page = ndpis.Page((32, 48, 3), b"", [imagecodecs.jpegxr_encode(pixels)], tags)
    with host_may_decode():
        assert_array_equal(reader.host(reader.open(ndpis.write(path, [page]))[0]), pixels)


@pytest.mark.parametrize("fluorescence", [{}, {FILTER_SET: "DAPI", CAPTURE_MODE: 1}])
@pytest.mark.parametrize(("tags", "lost"), [({}, 1), ({STARTS: None}, 2)])
def test_an_interval_overwritten_with_noise(reader, path, tags, lost, fluorescence):
    """Without McuStarts, the next one cannot be found either."""
    page = ndpis.scan(picture(64, 128), tags=tags | fluorescence)
    noise = np.random.default_rng(0).integers(0, 255, len(page.intervals[6]), np.uint8)
    page.intervals[6] = noise.tobytes()
    ndpis.write(path, [page])
    with host_may_decode():
        with pytest.raises(CorruptTileError, match=r"level 0: tile 6 \(row 1, column 2\)"):
            reader.open(path)[0].compute()
        with pytest.warns(CorruptTileWarning):
            filled = reader.host(reader.open(path, on_error="fill")[0])
    page.pixels[8:16, 64 : 64 + 32 * lost] = 0 if fluorescence else 255
    assert_array_equal(filled, page.pixels)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({256: 256}, "its JPEG stream only 128 x 64"),
        ({256: 2**20, 257: 2**12}, "its JPEG stream only"),
        ({257: 2**20}, "bytes cannot hold"),
        ({256: 2**30, 257: 2**30}, "too large to be true"),
        ({256: 2**22, 257: 2**22}, "the limit is"),
        ({256: 70_001}, "no restart markers that cut it"),
        ({256: 70_000, 273: 2**31}, "a damaged header"),
        ({279: 1500}, "needs 32 restart intervals"),
        ({LENS: -1}, "holds no scan"),
    ],
)
def test_a_file_that_contradicts_itself(path, tags, cause):
    ndpis.write(path, [ndpis.scan(picture(64, 128), tags=tags)])
    with pytest.raises(FormatError, match=rf"scan \[1\].*{cause}"):
        ga.open(path)


@pytest.mark.parametrize("form", ["ndpi", "<", ">", "big"])
@pytest.mark.parametrize("count", [1, 120])
def test_directories_in_a_loop(path, form, count):
    if form == "ndpi":
        ndpis.write(path, [ndpis.whole(picture(8, 8))] * count)
    else:
        options = {"bigtiff": True} if form == "big" else {"byteorder": form}
        tifffile.imwrite(path, np.zeros((count, 8, 8), np.uint8), **options)
    with tifffile.TiffFile(path, is_ndpi=form == "ndpi") as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.next_page_offset)
        file.write(struct.pack(tiff.tiff.offsetformat, tiff.pages.first.offset))
    with pytest.raises(FormatError, match="its directories form a loop"):
        ga.open(path)


def test_mutated_files(tmp_path):
    planes = [ndpis.scan(picture(16, 64), 2, {Z_OFFSET: z, SETTINGS: "a=b"}) for z in (0, 9)]
    macro = ndpis.whole(picture(8, 8), {LENS: -1})
    data = ndpis.write(tmp_path / "clean", [*planes, macro]).read_bytes()
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(300):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[rng.integers(len(data), size=4)] = rng.choice([0, 1, 4, 0x7F, 0xD0, 0xFF], 4)
        path = files.fresh(tmp_path)
        path.write_bytes(changed[: rng.choice([None] * 5 + [rng.integers(len(data))])])
        try:
            slide = ga.open(path, device="cpu")
            outcomes.append(slide.read_region((0, 0), (64, 16)).size > 0)
        except GPUArraysError:
            outcomes.append(False)
    assert 40 < sum(outcomes) < 260


def test_blocks_are_not_as_thin_as_intervals(tmp_path):
    path = ndpis.write_large(tmp_path / "a.ndpi", 8192, 1024, np.zeros((8, 1024, 3), "u1"))
    height, width, _ = ga.open(path, device="cpu", chunks="3 MiB")[0].chunksize
    assert height <= width <= 17 * height


@pytest.mark.parametrize("codec", [None, "gzip", "none"])
def test_conversion(reader, path, tmp_path, codec):
    page = ndpis.scan(picture(72, 192), subsampling="4:2:2")
    with host_may_decode():
        ga.to_zarr(reader.open(ndpis.write(path, [page])), tmp_path / "a.zarr", codec=codec)
    written = ga.open(tmp_path / "a.zarr", device="cpu")
    assert_array_equal(written[0].compute(), page.pixels.transpose(2, 0, 1))
    assert written.mpp == (0.25, 0.5)


def test_a_whole_stream_is_copied(tmp_path):
    page = ndpis.whole(picture(32, 64))
    slide = ga.open(ndpis.write(tmp_path / "small", [page]), device="cpu")
    ga.to_zarr(slide, tmp_path / "a.zarr", codec="copy")
    copied = ga.open(tmp_path / "a.zarr", device="cpu")[0].compute()
    assert_array_equal(copied, page.pixels.transpose(2, 0, 1))


def test_a_large_file_for_timing(path):
    pixels = picture(24, 128)
    level = ga.open(ndpis.write_large(path, 256, 64, pixels), device="cpu")[0]
    expected = np.tile(ndpis.scan(pixels, 8, quality=80).pixels, (11, 2, 1))[:256]
    assert_array_equal(level.compute(), expected)
