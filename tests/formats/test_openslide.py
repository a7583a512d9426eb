import contextlib
import gc
import multiprocessing
import pickle
import random
import re
import shutil
import sqlite3
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile

import gpuarrays as ga
from gpuarrays import errors, formats
from gpuarrays.storage import host
from gpuarrays.storage.folder import LocalFiles
from tests.support import stitched
from tests.support.files import decode, picture

VENDORS = ("mirax", "ventana", "trestle", "vms", "vmu")
each_vendor = pytest.mark.parametrize("vendor", VENDORS)


@pytest.fixture
def openslide():
    return pytest.importorskip("openslide")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: getattr(stitched, name)(tmp_path_factory.mktemp(name)) for name in VENDORS}


@pytest.fixture
def copy(originals, tmp_path):
    """Gives a vendor's slide that the test may change, and its scene."""

    def make(vendor, folder="slide"):
        path, scene = originals[vendor]
        return shutil.copytree(path.parent, tmp_path / folder) / path.name, scene

    return make


def header_of(path):
    return path.with_suffix("") / "Slidedat.ini" if path.suffix == ".mrxs" else path


def edit(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


def pixels_of(path, **options):
    return ga.open(path, device="cpu", **options)[0].compute()


@each_vendor
def test_every_level(openslide, originals, reader, vendor):
    path, scene = originals[vendor]
    slide, reference = reader.open(path), openslide.OpenSlide(path)
    np.testing.assert_array_equal(reader.host(slide[0]), scene)
    assert (slide.axes, slide.downsamples) == ("yxc", reference.level_downsamples)
    for n, size in enumerate(reference.level_dimensions):
        drawn = np.asarray(reference.read_region((0, 0), n, size))
        alpha = drawn[..., 3:] / 255
        glass = stitched.GLASS if vendor in ("mirax", "trestle") else 255
        expected = drawn[..., :3] * alpha + glass * (1 - alpha)
        np.testing.assert_allclose(reader.host(slide[n]), expected, atol=0.51)


@pytest.mark.parametrize(
    ("vendor", "mpp", "photograph", "field"),
    [
        ("mirax", (0.25, 0.26), "label", ("mirax.DATAFILE.FILE_1", "Data0001.dat")),
        ("ventana", (0.25, 0.25), "macro", ("ventana.Magnification", "40")),
        ("trestle", (0.5, 0.5), "macro", ("trestle.Objective Power", "10")),
        ("vms", (0.25, 0.25), "macro", ("hamamatsu.MapFile", "map.jpg")),
    ],
)
def test_metadata(openslide, originals, device, vendor, mpp, photograph, field):
    slide = device.open(originals[vendor][0])
    assert slide.mpp == mpp
    assert field in slide.properties.items()
    assert slide.icc_profile == (stitched.PROFILE if vendor == "ventana" else None)
    np.testing.assert_array_equal(device.host(slide.associated[photograph]), decode(stitched.LABEL))


@pytest.mark.parametrize("vendor", ["mirax", "ventana"])
def test_parts_equal_the_whole_at_fractional_offsets(openslide, tmp_path, vendor):
    path, _ = getattr(stitched, vendor)(tmp_path, overlap=7)
    for n in (1, 2):
        whole = ga.open(path, device="cpu", chunks=-1)[n].compute()
        parts = ga.open(path, device="cpu", chunks=(151, 203))[n]
        np.testing.assert_array_equal(parts.compute(), whole)
        np.testing.assert_array_equal(parts[7:99, 33:, 1:].compute(), whole[7:99, 33:, 1:])


def test_what_was_not_scanned_is_the_colour_of_the_glass(openslide, tmp_path):
    path, scene = stitched.mirax(tmp_path, absent=[(1, 2)])
    scene[128:236, 246:354] = stitched.GLASS
    np.testing.assert_array_equal(pixels_of(path), scene)


def test_a_damaged_image_spoils_only_its_chunk(openslide, copy):
    path, scene = copy("mirax")
    with (path.with_suffix("") / "Data0000.dat").open("r+b") as file:
        file.seek(400)
        file.write(bytes(500))
    slide = ga.open(path, device="cpu", chunks=512)

    def read(n):
        if n % 3:
            return np.array_equal(slide[0][512:, 512:1024].compute(), scene[512:, 512:1024])
        with pytest.raises(errors.CorruptTileError, match=r"scan.mrxs, level 0: chunk \(0, 0, 0\)"):
            slide.read_region((0, 0), (9, 9))
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read, range(15)))
    scene = scene.copy()
    scene[:512, :512] = np.mean(stitched.GLASS)
    with pytest.warns(errors.CorruptTileWarning):
        np.testing.assert_array_equal(pixels_of(path, on_error="fill"), scene)


def test_ordinary_variation(openslide, copy):
    path, scene = copy("mirax", "Lebér [1] (b)")
    header = header_of(path)
    edit(header, b"0.25", b"0,25")
    edit(header, b"OVERLAP_X = 10.0", b"OVERLAP_X = 10,0")
    edit(header, b"PIXEL_Y = 0.52", b"PIXEL_Y = ?")
    edit(header, b"Liver\r\n", b"Leb\xe9r\0\r\n\r\na stray line\r\n")
    header.rename(header.with_name("SLIDEDAT.INI"))
    (header.parent / "Data0000.dat").rename(header.parent / "data0000.DAT")
    path.write_bytes(b"")
    slide = ga.open(path.rename(path.with_suffix(".MRXS")), device="cpu")
    assert (slide.mpp, slide.properties["mirax.GENERAL.SLIDE_NAME"]) == ((0.25, 0.26), "Leb\ufffdr")
    np.testing.assert_array_equal(slide[0].compute(), scene)


def test_a_header_in_utf_16(openslide, copy):
    path, scene = copy("mirax")
    header = header_of(path)
    header.write_bytes(header.read_bytes().decode("utf-8-sig").encode("utf-16"))
    np.testing.assert_array_equal(pixels_of(path), scene)


@pytest.mark.parametrize("vendor", VENDORS[1:])
def test_a_missing_extension(openslide, copy, vendor):
    path, scene = copy(vendor)
    np.testing.assert_array_equal(pixels_of(path.rename(path.with_suffix(""))), scene)


def test_a_link_to_the_slide(openslide, originals, tmp_path):
    path, scene = originals["mirax"]
    (link := tmp_path / "other.mrxs").symlink_to(path)
    np.testing.assert_array_equal(pixels_of(link), scene)


@pytest.mark.parametrize(
    ("vendor", "name"),
    [("mirax", "scan/Slidedat.ini"), ("mirax", "scan/Data0001.dat"), ("vms", "right.jpg")],
)
def test_a_missing_companion(openslide, copy, vendor, name):
    path, _ = copy(vendor)
    (path.parent / name).unlink()
    with pytest.raises(errors.MissingFileError, match=f"{path.name} needs the file '{name}'"):
        ga.open(path)


def test_a_missing_macro_image_is_left_out(openslide, copy):
    path, _ = copy("vms")
    path.with_name("macro.jpg").unlink()
    assert not ga.open(path, device="cpu").associated


@pytest.mark.parametrize(
    ("vendor", "name"), [("mirax", "Data0000.dat"), ("mirax", "Index.dat"), ("vms", "right.jpg")]
)
def test_a_file_outside_the_folder_needs_trust(openslide, copy, tmp_path, vendor, name):
    path, scene = copy(vendor)
    header = header_of(path)
    header.with_name(name).rename(tmp_path / name)
    edit(header, name.encode(), ("../" * (1 + (vendor == "mirax")) + name).encode())
    with pytest.raises(errors.OpenPermissionError, match="outside its folder"):
        ga.open(path)
    np.testing.assert_array_equal(pixels_of(path, trusted=True), scene)


def test_a_companion_that_changes(openslide, copy):
    path, _ = copy("mirax")
    slide = ga.open(path, device="cpu")
    with (path.with_suffix("") / "Data0000.dat").open("ab") as file:
        file.write(b"more")
    with pytest.raises(errors.FileChangedError, match=r"Data0000\.dat"):
        slide[0].compute()
    assert ga.open(path, device="cpu")[0].name != slide[0].name


@pytest.mark.parametrize(
    ("vendor", "old", "new", "cause"),
    [
        ("mirax", b"IMAGENUMBER_X = 12", b"IMAGENUMBER_X = 2000000000", "the limit is"),
        ("mirax", b"WIDTH = 128", b"WIDTH = 2000000000", "claims images of"),
        ("mirax", b"FILE_COUNT = 2", b"FILE_COUNT = 2000000000", "too large"),
        ("mirax", b"OVERLAP_X = 10.0", b"OVERLAP_X = ?", "OVERLAP_X"),
        ("mirax", b"[GENERAL]", b"[GENERA]", "GENERAL"),
        ("vms", b"NoJpegRows = 1", b"NoJpegRows = 2000000000", "image files"),
        ("ventana", b'"6" NumCols="8" Pos-X="0"', b'"6" NumCols="2000000000" ', "the limit is"),
        ("ventana", b"</Metadata>", b"</Metadat >", "as a ventana slide"),
    ],
)
def test_bad_headers(openslide, copy, vendor, old, new, cause):
    path, _ = copy(vendor)
    edit(header_of(path), old, new)
    with pytest.raises(errors.FormatError, match=f"{path.name} cannot be read.*{cause}"):
        ga.open(path)


def test_an_index_that_loops(openslide, copy):
    path, _ = copy("mirax")
    index = path.with_suffix("") / "Index.dat"
    at = index.read_bytes().index(struct.pack("<2i", 96, 0))
    edit(index, struct.pack("<2i", 96, 0), struct.pack("<2i", 96, at))
    with pytest.raises(errors.FormatError, match="level 0 form a loop"):
        ga.open(path)


def test_messages_name_the_users_files(openslide, copy):
    path, _ = copy("vmu")
    path.with_name("image.ngr").write_bytes(b"")
    with pytest.raises(errors.FormatError, match="OpenSlide says") as caught:
        ga.open(path)
    assert f"{tempfile.gettempdir()}/gpuarrays-" not in str(caught.value)


@pytest.mark.parametrize("vendor", ["mirax", "vms"])
def test_fuzz(openslide, copy, vendor):
    rng, (path, _), refused = random.Random(0), copy(vendor), 0
    header = header_of(path)
    targets = {p: p.read_bytes() for p in (header, *header.parent.glob("Index.dat"))}
    for _ in range(60):
        target, sound = rng.choice(list(targets.items()))
        data = bytearray(sound)
        if target == header and rng.random() < 0.5:
            number = rng.choice(list(re.finditer(rb"(?<== )[\d.]+", sound)))
            data[slice(*number.span())] = rng.choice([b"0", b"-1", b"99", b"2000000000", b""])
        else:
            data[rng.randrange(len(data))] = rng.randrange(256)
        target.write_bytes(data)
        try:
            ga.open(path, device="cpu").read_region((0, 0), (8, 8))
        except errors.GPUArraysError:
            refused += 1
        target.write_bytes(sound)
    assert refused


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("vendor", ["mirax", "vms"])
def test_pickles_and_forks(openslide, originals, vendor):
    path, scene = originals[vendor]
    slide = ga.open(path, device="cpu")
    held = [formats.read_layout(LocalFiles(host.identify(path)), 0).levels[0]]
    region = ga.model.Region.whole(scene.shape)

    def child():
        assert np.array_equal(held.pop().read(region), scene)
        gc.collect()
        assert np.array_equal(pickle.loads(pickle.dumps(slide))[0].compute(), scene)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    np.testing.assert_array_equal(held[0].read(region), scene)


@pytest.mark.parametrize("vendor", ["mirax", "trestle", "vms"])
def test_at_a_url(openslide, copy, web, vendor):
    path, scene = copy(vendor, "my slide")
    slide = ga.open(f"{web.url}/my%20slide/{path.name}", device="cpu")
    np.testing.assert_array_equal(slide[0].compute(), scene)
    assert slide.associated


def database(path, table):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute(f"create table {table} (name text)")
    return path


def test_foreign_files_stay_foreign(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(stitched.LABEL)
    (tmp_path / "notes.mrxs").write_text("notes")
    database(tmp_path / "patients.db", "patients")
    for path in tmp_path.iterdir():
        with pytest.raises(errors.FormatError, match="is not in a format that gpuarrays reads"):
            ga.open(path)


def test_an_export_that_keeps_ventanas_xmp_is_plain(tmp_path):
    xmp, pixels = b"<Metadata><iScan/></Metadata>", picture(40, 50)
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(700, 1, len(xmp), xmp, True)])
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.tif"), pixels)


def test_damaged_zeiss_and_sakura_files(openslide, tmp_path):
    (tmp_path / "zeiss").write_bytes(b"ZISRAWFILE".ljust(600, b"\0"))
    database(tmp_path / "sakura", "SVSlideDataXPO")
    for path in tmp_path.iterdir():
        with pytest.raises(errors.FormatError, match=f"{path.name} cannot be read: OpenSlide"):
            ga.open(path)


@pytest.mark.parametrize(
    ("vendor", "old", "new", "phrase"),
    [
        ("vms", b"NoLayers = 1", b"NoLayers = 3", "focal planes"),
        ("mirax", b"[GENERAL]", b"[GENERAL]\nSLIDE_TYPE=SLIDE_TYPE_FLUORESCENCE", "channels"),
        (
            "mirax",
            b"[HIERARCHICAL]",
            b"[HIERARCHICAL]\nHIER_1_NAME=Microscope focus level\nHIER_1_COUNT=4",
            "focal planes",
        ),
    ],
)
def test_what_openslide_does_not_draw_is_named(openslide, copy, vendor, old, new, phrase):
    path, _ = copy(vendor, "plain")
    assert not ga.open(path)._pyramid.layout.unread
    path, _ = copy(vendor)
    edit(header_of(path), old, new)
    (found,) = ga.open(path)._pyramid.layout.unread
    assert phrase in found


def test_without_the_extra(copy, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    (zeiss := tmp_path / "scan.czi").write_bytes(b"ZISRAWFILE".ljust(600, b"\0"))
    sakura = database(tmp_path / "scan.svslide", "tiles")
    for path in (zeiss, sakura, *(copy(vendor, vendor)[0] for vendor in VENDORS)):
        with pytest.raises(
            errors.MissingLibraryError, match=rf"{path.name}.*gpuarrays\[openslide]"
        ):
            ga.open(path)
    (other := tmp_path / "other").write_text("notes")
    with pytest.raises(errors.FormatError, match="is not in a format that gpuarrays reads"):
        ga.open(other)


def test_our_own_formats_do_not_import_openslide(tmp_path):
    tifffile.imwrite(path := tmp_path / "plain.tif", picture(40, 50))
    code = (
        "import sys, gpuarrays as ga; ga.open(sys.argv[1]); assert 'openslide' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
