"""A scanner's JPEG and JPEG 2000 tiles in OME-TIFF, as four readers see them."""

import itertools
from functools import partial

import dask
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageCms
from pydicom import uid

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, CorruptTileError, CorruptTileWarning
from tests.support import dicoms, files, jpeg2000s, ndpis, readers, scanners, zarrs

SHAPE, TILE = (150, 200, 3), (64, 64)
JPEG, YCBCR_2000, PLAIN_2000, STANDARD_2000 = 7, 33003, 33005, 34712


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.ome.tif"


def planes(slide, level=0, host=np.asarray):
    """As (t, c, z, y, x)."""
    axes, pixels = slide.axes.replace("q", "z"), host(slide[level])
    pixels = pixels.transpose([axes.index(axis) for axis in "tczyx" if axis in axes])
    return pixels[tuple(slice(None) if axis in axes else None for axis in "tczyx")]


def check(source, out, code, tolerance=0):
    """Level 0 is the source's in each reader, and they agree on every other level."""
    written, pixels = ga.open(out, device="cpu"), planes(source)
    assert_array_equal(planes(written), pixels)
    with tifffile.TiffFile(out) as tiff:
        codes = [level.keyframe.compression for level in tiff.series[0].levels]
        assert codes[0] == code
        assert all(all(page.databytecounts) for level in tiff.series[0].levels for page in level)
        samples = tiff.pages.first.samplesperpixel
        theirs = [level.asarray() for level in tiff.series[0].levels]
    assert len(readers.bioformats_series(out)[0].levels) == len(theirs) == len(written)
    for level, by_tifffile in enumerate(theirs):
        pixels = planes(written, level)
        pages = np.moveaxis(pixels, 1, -1) if samples > 1 else pixels
        pages = pages.reshape(-1, *pixels.shape[-2:], samples)
        assert_array_equal(by_tifffile.reshape(pages.shape), pages)
        assert abs(readers.bioformats_pixels(out, level) - pixels.astype(int)).max() <= tolerance
        for number, page in enumerate(pages):
            image = readers.vips_image(out, number, level)
            if codes[level] == STANDARD_2000:
                with pytest.raises(Exception, match="34712 tile decoding is not implemented"):
                    image.numpy()
            else:
                assert_array_equal(image.numpy().reshape(page.shape), page)


def jpeg(path, edit=bytes, shape=SHAPE, tile=TILE, photometric=files.YCBCR, share=False, **options):
    """Its second tile is missing, if it has one."""
    parts = files.cut(files.picture(*(*shape, 1)[:3]), tile)
    streams = [edit(files.encode(part, **options)) for part in parts]
    tables = files.tables_of(streams[0]) if share else None
    if share:
        streams = [files.without(stream, files.DQT, files.DHT) for stream in streams]
    streams[1:2] = [b""] * (len(streams) > 1)
    return files.write_tiff(path, streams, shape, tile, photometric, tables)


def unmarked(ids):
    return lambda s: files.with_component_ids(files.without(s, files.APP0, files.APP14), ids)


def only_quantisation_shared(path):
    """As GDAL writes them."""
    streams = [
        files.encode(part, optimize=True) for part in files.cut(files.picture(150, 200), TILE)
    ]
    tables = b"\xff\xd8" + b"".join(s for s in files.split(streams[0])[0] if s[1] == files.DQT)
    streams = [files.without(s, files.DQT, files.APP0) * (n != 1) for n, s in enumerate(streams)]
    return files.write_tiff(path, streams, SHAPE, TILE, tables=tables + b"\xff\xd9")


def tiles_that_differ(path):
    options = itertools.cycle([{"quality": 20}, {"subsampling": 0}, {"optimize": True}])
    streams = [
        files.encode(part, **next(options)) for part in files.cut(files.picture(150, 200), TILE)
    ]
    streams[5] = files.encode(np.full((*TILE, 3), 255, np.uint8), keep_rgb=True, quality=100)
    streams[0] += bytes(1)
    return files.write_tiff(path, streams, SHAPE, TILE)


def strips(path):
    tifffile.imwrite(path, files.picture(100, 200), compression="jpeg", rowsperstrip=16)
    return path


def pages_with_tables_of_their_own(path):
    with tifffile.TiffWriter(path) as tiff:
        for quality in (30, 90):
            stream = files.encode(files.picture(*TILE, seed=quality), quality=quality)
            bare, tables = files.without(stream, files.DQT, files.DHT), files.tables_of(stream)
            layout = {"shape": (64, 128, 3), "dtype": "u1", "tile": TILE, "metadata": None}
            tiff.write(iter([bare, b""]), compression="jpeg", jpegtables=tables, **layout)
    return path


def zarr_copy(path):
    source = ga.open(JPEG_SLIDES["Aperio's RGB"](path), device="cpu")
    ga.to_zarr(source, path.with_suffix(".zarr"), codec="copy")
    return path.with_suffix(".zarr")


def ndpi(path, shape=(300, 360, 3), mcus=5, **options):
    return ndpis.write(path, [ndpis.scan(files.picture(*shape), mcus, **options)])


def ndpi_stack(path):
    pages = [
        ndpis.scan(
            files.picture(40, 256, seed=n), 32, {ndpis.Z_OFFSET: 1000 * n}, quality=30 + 50 * n
        )
        for n in range(2)
    ]
    return ndpis.write(path, pages)


def padded_intervals(path):
    page = ndpis.scan(files.picture(32, 128), 4)
    page.intervals[:] = [s[:-2] + bytes(2 + 3 * n) + s[-2:] for n, s in enumerate(page.intervals)]
    return ndpis.write(path, [page])


def sparse_dicom(path):
    frames, places = files.cut(files.picture(64, 96), dicoms.TILE), dicoms.corners((64, 96))
    dicoms.write_sparse(
        path, frames[1:], places[1:], (64, 96), syntax=dicoms.JPEG, compress=files.encode
    )
    return path


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RGB = {"photometric": files.RGB, "keep_rgb": True}
JPEG_SLIDES = {
    "Aperio's RGB": partial(jpeg, edit=unmarked(b"\0\1\2"), share=True, **RGB),
    "RGB that Java takes for YCbCr": partial(jpeg, edit=unmarked(b"\1\2\3"), share=True, **RGB),
    "the same, with no shared tables": partial(jpeg, edit=unmarked(b"\1\2\3"), **RGB),
    "YCbCr that Java takes for RGB": partial(jpeg, edit=unmarked(b"\0\1\2"), subsampling=0),
    "YCbCr that the tag calls RGB": partial(jpeg, edit=unmarked(b"\0\1\2"), photometric=files.RGB),
    "4:4:4": partial(jpeg, subsampling="4:4:4", share=True),
    "4:2:2": partial(jpeg, subsampling="4:2:2", share=True, restart_marker_blocks=3),
    "4:2:0": partial(jpeg, subsampling="4:2:0", share=True, quality=5),
    "progressive": partial(jpeg, progressive=True),
    "grey in odd tiles": partial(jpeg, shape=(90, 150), tile=(33, 35), share=True),
    "one tile that is too large": partial(jpeg, shape=(30, 50, 3), tile=(240, 240)),
    "shared quantisation": only_quantisation_shared,
    "tiles that differ": tiles_that_differ,
    "strips": strips,
    "pages": pages_with_tables_of_their_own,
    "Philips": scanners.philips,
    "Leica": lambda path: scanners.leica(path, {(0, 0): files.picture(100, 150)}),
    "Leica's channels": lambda path: scanners.leica(
        path, {(0, 0): files.picture(70, 90, 4).transpose(2, 0, 1).reshape(2, 2, 70, 90)}
    ),
    "DICOM": sparse_dicom,
    "Zarr": zarr_copy,
    "NDPI": ndpi,
    "NDPI 4:2:2": partial(ndpi, shape=(300, 480, 3), subsampling="4:2:2"),
    "NDPI 4:2:0": partial(ndpi, shape=(100, 480, 3), subsampling="4:2:0"),
    "NDPI grey": partial(ndpi, shape=(20, 120, 1), mcus=3),
    "NDPI stack": ndpi_stack,
    "NDPI with padding": padded_intervals,
}


def pale(samples=3, dtype="u1", bits=None):
    """Java's decoder fails on some streams whose edges span the whole range."""
    return jpeg2000s.picture(*SHAPE[:2], samples, dtype, bits) // 2 + 50


def jpeg2000(path, pixels=None, encode=jpeg2000s.encode, code=STANDARD_2000, tags=None, **options):
    pixels = pale() if pixels is None else pixels
    streams = [encode(part, **options) for part in files.cut(pixels, TILE)]
    streams[1] = b""
    return jpeg2000s.write_tiff(path.parent, streams, pixels.shape, TILE, pixels.dtype, code, tags)


def aperio_ycbcr(path, sampling="4:2:2", flags="-I -r 5"):
    rgb = 100 + files.picture(*SHAPE) // 4
    pixels = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    encode = partial(jpeg2000s.by_command, flags=f"{flags} -mct 0", sampling=sampling)
    return jpeg2000(path, pixels, encode, YCBCR_2000, {270: jpeg2000s.APERIO})


def jpeg2000_dicom(path):
    encode = partial(jpeg2000s.encode, level=35, reversible=False)
    options = {"syntax": uid.JPEG2000, "compress": encode, "PhotometricInterpretation": "YBR_ICT"}
    dicoms.write(path, files.picture(70, 100), **options)
    return path


def grey(dtype, bits=None):
    return partial(jpeg2000, pixels=pale(1, dtype, bits), bitspersample=bits)


APERIO_RGB = {"code": PLAIN_2000, "tags": {270: jpeg2000s.APERIO}, "level": 35, "reversible": False}
JPEG2000_SLIDES = {  # Java's wavelet and colours are rounded otherwise than OpenJPEG's.
    "Aperio's RGB": (partial(jpeg2000, **APERIO_RGB), STANDARD_2000, 3),
    "Aperio's YCbCr": (aperio_ycbcr, YCBCR_2000, 9),
    "lossless": (jpeg2000, STANDARD_2000, 0),
    "in JP2 boxes": (partial(jpeg2000, codecformat="jp2"), STANDARD_2000, 0),
    "DICOM": (jpeg2000_dicom, STANDARD_2000, 3),
    "8 bits": (grey("u1"), PLAIN_2000, 0),
    "12 bits": (grey("u2", 12), STANDARD_2000, 4),
    "16 bits": (grey("u2"), PLAIN_2000, 4),
    "16 bits of colour": (partial(jpeg2000, pixels=pale(3, "u2")), STANDARD_2000, 4),
    "signed bytes": (grey("i1"), PLAIN_2000, 4),
    "signed": (grey("i2"), PLAIN_2000, 4),
}


@pytest.mark.parametrize("name", JPEG_SLIDES)
def test_jpeg_is_exact_in_every_reader(tmp_path, out, name):
    source = ga.open(JPEG_SLIDES[name](tmp_path / "source"), device="cpu")
    ga.to_tiff(source, out, levels=2)
    check(source, out, JPEG)


@pytest.mark.parametrize("name", JPEG2000_SLIDES)
def test_jpeg2000_is_right_in_every_reader_that_takes_it(tmp_path, out, name):
    make, code, tolerance = JPEG2000_SLIDES[name]
    source = ga.open(make(tmp_path / "source"), device="cpu")
    ga.to_tiff(source, out, levels=2)
    check(source, out, code, tolerance)


@pytest.mark.parametrize(
    "make",
    [
        *(JPEG_SLIDES[name] for name in ("Aperio's RGB", "pages", "Zarr", "NDPI", "NDPI 4:2:2")),
        *(JPEG2000_SLIDES[name][0] for name in ("Aperio's YCbCr", "16 bits")),
    ],
)
def test_the_kernels_write_and_read_the_same(kernels, tmp_path, out, make):
    path = make(tmp_path / "source")
    with dask.config.set(
        {"gpuarrays.fallback.codec": "raise", "gpuarrays.block-size.cuda": "96 KiB"}
    ):
        source = kernels.open(path)
        ga.to_tiff(source, out, codec="copy", levels=3)
        ga.to_tiff(kernels.open(out), again := tmp_path / "again.ome.tif", codec="copy", levels=1)
        for written in map(kernels.open, (out, again)):
            assert_array_equal(
                planes(written, host=kernels.host), planes(source, host=kernels.host)
            )


@pytest.mark.parametrize("name", ["Aperio's RGB", "4:4:4", "4:2:2", "shared quantisation", "NDPI"])
def test_libtiff_reads_past_a_tile_of_background(tmp_path, out, name):
    """It keeps one decoder, and its tables, from tile to tile. Pillow reads through it."""
    source = ga.open(JPEG_SLIDES[name](tmp_path / "source"), device="cpu")
    ga.to_tiff(source, out)
    with Image.open(out) as image:
        assert_array_equal(image, source[0].compute())


@pytest.mark.parametrize(
    ("name", "code", "tolerance"),
    [
        ("svs/CMU-1-Small-Region.svs", JPEG, 0),
        ("svs/tcga-j2k-33005.svs", STANDARD_2000, 3),
        ("ndpi/test3-TRITC.ndpi", JPEG, 0),
        ("dicom/camelyon-jpeg.dcm", JPEG, 0),
        ("ome-tiff/OS-1-detail.ome.tif", JPEG, 0),
    ],
)
@pytest.mark.slow
def test_a_real_slide_stays_small(public_data, out, name, code, tolerance):
    source = ga.open(path := public_data / "slides" / name, device="cpu")
    ga.to_tiff(source, out)
    assert out.stat().st_size < 1.5 * path.stat().st_size
    check(source, out, code, tolerance)
    written = ga.open(out, device="cpu")
    exact = zarrs.quads(planes(source)[0, :, 0]).mean(axis=0).transpose(1, 2, 0)
    # That one's level 1 is mostly the padding of its tiles, which leaves less room for quality.
    assert abs(written[1].compute() - exact).mean() < (9 if "OS-1" in name else 7)


def test_a_tile_is_the_scanners_bytes(public_data, out):
    ga.to_tiff(ga.open(path := public_data / "slides/svs/CMU-1-Small-Region.svs"), out, levels=1)

    def tiles(path):
        with tifffile.TiffFile(path) as tiff:
            page, data = tiff.pages.first, path.read_bytes()
            return [
                data[at : at + n]
                for at, n in zip(page.dataoffsets, page.databytecounts, strict=True)
            ]

    assert tiles(out) == tiles(path)


COMMENT, COMMENT_2000 = b"\xff\xfe\0\x0aJane Doe", b"\xff\x64\0\x0c\0\1Jane Doe"
BOX = b"\0\0\0\x10xml Jane Doe"


def before(marker, text):
    """In every third tile, and never the first."""
    counts = itertools.cycle((0, 0, 2))
    return lambda stream: stream.replace(marker, text * next(counts) + marker, 1)


def edited_jpeg2000(edit, **options):
    return partial(jpeg2000, encode=lambda part: edit(jpeg2000s.encode(part, **options)))


def in_a_box(stream):
    at = stream.index(b"jp2c") - 4
    return stream[:at] + BOX + stream[at:] + BOX


def restyled(stream):
    """Its tile-part repeats the coding style, and then has a comment that its length counts."""
    style, at = stream[stream.index(b"\xff\x52") :][:14], stream.index(b"\xff\x90")
    added = style + b"\xff\x64\0\5\0\1-"
    length = (int.from_bytes(stream[at + 6 : at + 10]) + len(added)).to_bytes(4)
    part = stream[at : at + 6] + length + stream[at + 10 : at + 12]
    return stream[:at] + COMMENT_2000 + part + added + stream[at + 12 :]


WITH_TEXT = {
    "in every tile": partial(jpeg, comment="Jane Doe", icc_profile=PROFILE),
    "before a scan": partial(jpeg, edit=before(b"\xff\xda", b"\xff" + COMMENT)),
    "after the end": partial(jpeg, edit=lambda stream: stream + b"Jane Doe"),
    "2000, early": edited_jpeg2000(before(b"\xff\x52", COMMENT_2000)),
    "2000, late": edited_jpeg2000(before(b"\xff\x90", COMMENT_2000)),
    "2000, restyled": edited_jpeg2000(restyled),
    "2000, in boxes": edited_jpeg2000(in_a_box, codecformat="jp2"),
}


@pytest.mark.parametrize("name", WITH_TEXT)
def test_text_and_profiles_inside_tiles_are_left_out(reader, tmp_path, out, name):
    path = WITH_TEXT[name](tmp_path / "a.tif")
    assert b"Jane Doe" in path.read_bytes()
    ga.to_tiff(reader.open(path), out)
    check(source := ga.open(path, device="cpu"), out, STANDARD_2000 if "2000" in name else JPEG)
    if "2000" not in name:
        ga.to_zarr(source, store := tmp_path / "a.ozx", codec="copy")
        assert_array_equal(planes(ga.open(store, device="cpu")), planes(source))
        assert b"Jane Doe" not in store.read_bytes()
    assert b"Jane Doe" not in out.read_bytes()
    assert b"ICC_PROFILE" not in out.read_bytes()


@pytest.mark.parametrize(("edge", "tile"), [(520, 256), (1030, 512)])
def test_tiles_that_are_mostly_padding_count(public_data, tmp_path, out, edge, tile):
    pixels = tifffile.imread(public_data / "slides/svs/CMU-1-Small-Region.svs")[700:, 700:]
    how = {"compression": "jpeg", "compressionargs": {"level": 40}, "tile": (tile, tile)}
    tifffile.imwrite(path := tmp_path / "a.tif", pixels[:edge, :edge], **how)
    ga.to_tiff(ga.open(path), out)
    assert out.stat().st_size < 1.5 * path.stat().st_size


def test_a_sparse_slide_stays_small(tmp_path, out):
    def thin(streams):
        streams[:] = [stream if n % 16 < 4 > n // 16 else b"" for n, stream in enumerate(streams)]

    path, _ = files.jpeg_tiff(tmp_path / "a.tif", (2048, 2048, 3), (128, 128), thin, quality=90)
    ga.to_tiff(source := ga.open(path, device="cpu"), out)
    assert out.stat().st_size < 1.5 * path.stat().st_size
    check(source, out, JPEG)


@pytest.mark.parametrize("options", [{}, {"level": 60, "reversible": False}])
def test_16_bits_stay_small(tmp_path, out, options):
    y, x = np.ogrid[:1024, :1024]
    light = 3000 + 2500 * np.sin(y / 9) * np.cos(x / 13)
    pixels = np.random.default_rng(0).poisson(light).astype(np.uint16)
    how = {"compression": "jpeg2000", "compressionargs": options, "tile": (256, 256)}
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **how)
    ga.to_tiff(source := ga.open(path, device="cpu"), out)
    assert out.stat().st_size < 1.5 * path.stat().st_size
    exact = zarrs.quads(source[0].compute()).mean(axis=0)
    assert abs(ga.open(out, device="cpu")[1].compute() - exact).mean() < (150 if options else 3)


def test_quality_is_a_ceiling(tmp_path):
    path, _ = files.jpeg_tiff(
        tmp_path / "a.tif", (512, 512, 3), (128, 128), quality=100, subsampling=0
    )
    sizes = []
    for quality in (33, 90):
        ga.to_tiff(ga.open(path), out := tmp_path / f"{quality}.tif", quality=quality, levels=2)
        sizes.append(out.stat().st_size)
    assert path.stat().st_size < sizes[0] < sizes[1] < 1.5 * path.stat().st_size


@pytest.mark.parametrize(
    ("channels", "lost"),
    [
        (["blue", "green", "red"], "the names"),
        ([{"color": each} for each in ("00FFFF", "FF00FF", "FFFF00")], "the colours"),
        (["Red", "Green", {"name": "Blue", "color": "0000FF"}], None),
    ],
)
def test_what_rgb_tiles_cannot_say_of_channels_is_named(tmp_path, out, caplog, channels, lost):
    ga.to_tiff(ga.open(jpeg(tmp_path / "a.tif")), out, channels=channels)
    assert f"{lost} of the channels" in caplog.text if lost else not caplog.text


@pytest.mark.parametrize("glass", [255, 243])
def test_flat_glass_does_not_cost_the_tissue_its_quality(tmp_path, out, glass):
    pixels = np.full((2048, 2048, 3), glass, np.uint8)
    pixels[:128, :128] = np.linspace((90, 20, 120), (220, 160, 200), 128)
    how = {"level": 45, "reversible": False, "codecformat": "j2k"}
    options = {"compression": "jpeg2000", "compressionargs": how, "tile": (256, 256)}
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **options)
    ga.to_tiff(ga.open(path, device="cpu"), out, levels=2)
    tissue = ga.open(out, device="cpu")[1][:48, :48].compute()
    assert abs(tissue - pixels[:96:2, :96:2].astype(int)).mean() < 2


def damaged_jpeg(path):
    return files.jpeg_tiff(path, change=lambda s: s.__setitem__(6, s[6][:-200]))[0]


def damaged_jpeg2000(path):
    streams = [jpeg2000s.encode(part) for part in files.cut(pale(), TILE)]
    return jpeg2000s.write_tiff(path.parent, [b"junk" * 5000, *streams[1:]], SHAPE, TILE)


def damaged_interval(path):
    page = ndpis.scan(files.picture(300, 360), 5)
    page.intervals[20] = page.intervals[20][:9] + page.intervals[20][-2:]
    return ndpis.write(path, [page])


@pytest.mark.parametrize("make", [damaged_jpeg, damaged_jpeg2000, damaged_interval])
def test_damage_is_an_error_or_becomes_background(reader, tmp_path, out, make):
    path = make(tmp_path / "source")
    with pytest.raises(CorruptTileError):
        ga.to_tiff(reader.open(path), out)
    assert not out.exists()
    with pytest.warns(CorruptTileWarning):
        ga.to_tiff(source := reader.open(path, on_error="fill"), out, overwrite=True)
    with pytest.warns(CorruptTileWarning):
        filled = planes(source, host=reader.host)
    assert_array_equal(planes(reader.open(out), host=reader.host), filled)
    assert_array_equal(readers.bioformats_pixels(out), filled)
    with tifffile.TiffFile(out) as tiff:
        assert tiff.pages.first.compression in (JPEG, STANDARD_2000)


def tiles_cut_to_the_edge(path):
    pixels = files.picture(*SHAPE)
    streams = [files.encode(pixels[y : y + 64, x : x + 64]) for y, x in dicoms.corners(SHAPE, TILE)]
    return files.write_tiff(path, streams, SHAPE, TILE)


def rgb_beside_ycbcr(path):
    parts = enumerate(files.cut(files.picture(*SHAPE), TILE))
    return files.write_tiff(path, [files.encode(p, keep_rgb=n % 2) for n, p in parts], SHAPE, TILE)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (tiles_cut_to_the_edge, "not all of one size"),
        (rgb_beside_ycbcr, "of several kinds"),
        (partial(aperio_ycbcr, sampling="4:2:0"), "Bio-Formats reads wrongly"),
        (partial(aperio_ycbcr, sampling="4:4:4"), "Bio-Formats reads wrongly"),
        (partial(aperio_ycbcr, flags=""), "Bio-Formats reads wrongly"),
    ],
)
def test_what_cannot_be_copied_is_lossless_or_refused(tmp_path, out, caplog, make, reason):
    source = ga.open(make(tmp_path / "source"), device="cpu")
    with pytest.raises(ArgumentError, match=f"{reason}.*use another codec"):
        ga.to_tiff(source, out, codec="copy")
    ga.to_tiff(source, out)
    assert reason in caplog.text
    assert "larger" in caplog.text
    check(source, out, tifffile.COMPRESSION.ADOBE_DEFLATE)


def test_one_odd_tile_stops_the_copy(tmp_path, out):
    """It is so small that no sample finds it."""

    def change(streams):
        streams[7] = files.encode(np.full((*TILE, 3), (200, 9, 9), np.uint8), keep_rgb=True)

    path, _ = files.jpeg_tiff(tmp_path / "a.tif", (640, 640, 3), change=change)
    with pytest.raises(ArgumentError, match=r"of several kinds.*deflate"):
        ga.to_tiff(ga.open(path), out)
    assert not out.exists()
