"""``gpuarrays convert`` to OME-TIFF."""

import shutil

import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from tests.support import files, omes, zarrs


def convert(*arguments):
    return zarrs.convert(*arguments, "--device", "cpu")


@pytest.mark.parametrize("name", ["a.ome.tif", "a.OME.TIFF", "a.tif"])
def test_the_name_chooses_the_format(tmp_path, name):
    source, pixels = files.jpeg_tiff(tmp_path / "source.tif")
    assert convert(source, tmp_path / name).exit_code == 0
    assert_array_equal(tifffile.imread(tmp_path / name), pixels)


def test_a_link_to_another_name_does_not_make_it_zarr(tmp_path):
    source, _ = files.jpeg_tiff(tmp_path / "source.tif")
    (link := tmp_path / "a.ome.tif").symlink_to(tmp_path / "blob")
    assert "blob is not named as a TIFF" in convert(source, link).output
    assert not link.exists()


def test_codec_and_quality(tmp_path):
    source, _ = files.jpeg_tiff(tmp_path / "source.tif")
    for quality in (20, 95):
        out = tmp_path / f"{quality}.ome.tif"
        assert convert(source, out, "--codec", "jpeg", "--quality", quality).exit_code == 0
    assert (tmp_path / "20.ome.tif").stat().st_size < (tmp_path / "95.ome.tif").stat().st_size / 2


def test_every_series_unless_one_is_chosen(tmp_path):
    text = omes.document(*(omes.image(omes.entry(IFD=n)) for n in range(2)))
    source = omes.write(tmp_path / "source.ome.tif", text, pixels := omes.planes(2))
    assert "(2 images)" in convert(source, tmp_path / "all.ome.tif").stdout
    assert_array_equal(tifffile.imread(tmp_path / "all.ome.tif", series=1), pixels[1])
    convert(source, tmp_path / "one.ome.tif", "--series", 1)
    assert len(ga.open(tmp_path / "one.ome.tif").series_names) == 1
    assert_array_equal(tifffile.imread(tmp_path / "one.ome.tif"), pixels[1])


def test_a_batch_in_place_skips_what_is_whole(tmp_path):
    (tmp_path / "deeper").mkdir()
    for name in ("a.svs", "deeper/b.svs"):
        files.jpeg_tiff(tmp_path / name)
    words = tmp_path, tmp_path, "--suffix", ".ome.tif"
    assert "2 converted, 0 skipped, 0 failed" in convert(*words).stdout
    (tmp_path / "c.ome.tif.partial").mkdir()
    shutil.copy(tmp_path / "a.ome.tif", tmp_path / "c.ome.tif.partial/file")
    again = convert(*words)
    assert "0 converted, 2 skipped, 0 failed" in again.stdout
    assert "part of no slide" not in again.stderr

    (out := tmp_path / "a.ome.tif").write_bytes(out.read_bytes()[:-1])
    cut = convert(*words)
    assert "0 converted, 1 skipped, 1 failed" in cut.stdout
    assert "is not whole" in cut.stderr
    assert "2 converted" in convert(*words, "--overwrite").stdout


def test_a_batch_in_place_never_replaces_a_source(tmp_path):
    tifffile.imwrite(source := tmp_path / "a.ome.tif", files.picture(40, 40))
    before = source.read_bytes()
    result = convert(tmp_path, tmp_path, "--suffix", ".ome.tif", "--overwrite")
    assert (result.exit_code, source.read_bytes()) == (1, before)


@pytest.mark.parametrize(
    ("destination", "words", "message"),
    [
        ("a.ome.tif", ["--format", "0.4"], "a TIFF takes none"),
        ("a.ome.tif", ["--suffix", ".ozx"], "--suffix is for a batch"),
        ("a.ome.zarr", ["--quality", "50"], "Zarr takes no quality"),
        ("out/", ["--format", "ome-tiff"], "--suffix .ome.tif"),
        ("out/", ["--suffix", ".png"], "--suffix must be"),
        ("out/", ["--suffix", "/../a.tif"], "--suffix must be"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, destination, words, message):
    source, _ = files.jpeg_tiff(tmp_path / "source.tif")
    with pytest.raises(ga.errors.ArgumentError, match=message):
        convert(source, f"{tmp_path}/{destination}", *words)
    assert list(tmp_path.iterdir()) == [source]
