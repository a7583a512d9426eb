"""The harness for other people's readers, on files that tifffile wrote."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile

from tests.support import files, readers


@pytest.mark.parametrize("order", "<>")
def test_a_pyramid_and_a_stack_come_back_as_tifffile_wrote_them(tmp_path, order):
    random, path = np.random.default_rng(0), tmp_path / "two.ome.tif"
    rgb = random.integers(0, 256, (70, 90, 3), np.uint8)
    stack = random.integers(0, 2**16, (2, 3, 4, 20, 30), np.uint16)
    channels = {"Name": ["a", "b", "ç"], "Color": [0x00FF00FF, -65281, 0x0000FFFF]}
    with tifffile.TiffWriter(path, bigtiff=True, byteorder=order) as tiff:
        about = {"Name": "scan", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
        inch = {"resolution": (254, 254), "iccprofile": b"profile"}
        tiff.write(rgb, tile=(32, 32), subifds=1, metadata=about, **inch)
        tiff.write(rgb[::2, ::2], tile=(32, 32), subfiletype=1)
        tiff.write(stack, photometric="minisblack", metadata={"axes": "TCZYX", "Channel": channels})

    first, second = readers.bioformats_series(path)
    assert (first.format, first.name, first.samples) == ("OME-TIFF", "scan", 3)
    assert (first.mpp, first.magnification) == ((0.25, 0.5, None), None)
    assert first.levels == [(1, 3, 1, 70, 90), (1, 3, 1, 35, 45)]
    assert (second.dtype, second.channel_names) == (np.uint16, channels["Name"])
    assert second.channel_colors == ["00FF00", "FFFF00", "0000FF"]
    np.testing.assert_array_equal(readers.bioformats_pixels(path, series=1), stack)
    for level, pixels in enumerate([rgb, rgb[::2, ::2]]):
        planes = readers.bioformats_pixels(path, level)[0, :, 0]
        np.testing.assert_array_equal(planes, pixels.transpose(2, 0, 1))
        np.testing.assert_array_equal(readers.vips_image(path, level=level).numpy(), pixels)
    image = readers.vips_image(path)
    assert (image.xres, image.get("n-subifds")) == (pytest.approx(10), 1)
    assert image.get("icc-profile-data") == b"profile"


def test_bioformats_refuses_what_is_wrong(tmp_path):
    ome = tifffile.OmeXml()
    ome.addimage(np.uint8, (8, 8), (1, 1, 1, 8, 8, 1))
    readers.validate_ome_xml(ome.tostring())
    with pytest.raises(readers.BioFormatsError, match="uint9"):
        readers.validate_ome_xml(ome.tostring().replace("uint8", "uint9"))
    with pytest.raises(readers.BioFormatsError, match="FileNotFound"):
        readers.bioformats_series(tmp_path / "missing.tif")


@pytest.mark.parametrize("first", ["pyvips", "gpuarrays"])
def test_jpeg_is_read_beside_the_libtiff_of_libvips(tmp_path, first):
    """With so many sizes of tile, some of our libtiff's handles are closed. A child reads too."""
    made = [files.jpeg_tiff(tmp_path / f"{n}.tif", (16, 64, 3), (16, 8 * n)) for n in range(1, 41)]
    readers.vips_image(made[0][0])
    script = """
import os, sys, gpuarrays as ga
for n in range(1, 41):
    if n > (sys.argv[1] == "gpuarrays"):
        import pyvips
    print(ga.open(f"{sys.argv[2]}/{n}.tif", device="cpu")[0].compute().sum(), flush=True)
if os.fork():
    sys.exit(os.wait()[1] != 0)
ga.open(f"{sys.argv[2]}/40.tif", device="cpu")[0].compute()
os._exit(0)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, first, tmp_path])
    assert [*map(int, printed.split())] == [pixels.sum() for _, pixels in made]
