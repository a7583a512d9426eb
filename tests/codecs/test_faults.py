"""Only damage becomes background: never a missing library, or a lack of memory."""

import errno
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from pydicom.uid import JPEGLSLossless

import gpuarrays as ga
from gpuarrays.errors import FormatError, MissingLibraryError
from tests.support import dicoms, files

JETRAW = 48124
FAILURES = [
    (imagecodecs.DelayedImportError("decode"), MissingLibraryError),
    (MemoryError(), MemoryError),
    (RuntimeError("Insufficient memory (case 4)"), MemoryError),
    (OSError(errno.EMFILE, "Too many open files"), OSError),
    (RuntimeError("can't start new thread"), RuntimeError),
]


def tiff(compression):
    def write(folder, monkeypatch):
        pixels = files.picture(40, 50)
        tifffile.imwrite(folder / "a.tif", pixels, compression=compression, tile=(32, 32))
        return folder / "a.tif"

    return write


def huge_strip(compression):
    def write(folder, monkeypatch):
        for name in ("_HUGE_STREAM", "_HUGE_PICTURE"):
            monkeypatch.setattr(f"gpuarrays.formats.tiff.strips.{name}", 100)
        tifffile.imwrite(folder / "a.tif", files.picture(40, 50), compression=compression)
        return folder / "a.tif"

    return write


def dicom(left):
    def write(folder, monkeypatch):
        frames = [files.picture(*dicoms.TILE, seed=n) for n in range(2)]
        places = [(0, 0), (0, left)]
        size = dicoms.TILE[0], dicoms.TILE[1] + left
        return dicoms.write_sparse(folder / "a.dcm", frames, places, size, syntax=JPEGLSLossless)

    return write


def store(codec):
    def write(folder, monkeypatch):
        layout = {"chunks": (32, 32, 3), "zarr_format": 2, "compressors": {"id": codec}}
        zarr.create_array(folder / "a.zarr", data=files.picture(40, 50), **layout)
        return folder / "a.zarr"

    return write


ROUTES = {
    "tiles": (tiff("jpegxl"), "imagecodecs.jpegxl_decode"),
    "JPEG 2000": (tiff("jpeg2000"), "imagecodecs.jpeg2k_decode"),
    "zstd": (tiff("zstd"), "imagecodecs.zstd_decode"),
    "a huge picture": (huge_strip("jpeg2000"), "imagecodecs.jpeg2k_decode"),
    "a huge stream": (huge_strip("zstd"), "imagecodecs.zstd_decode"),
    "DICOM": (dicom(dicoms.TILE[1]), "imagecodecs.jpegls_decode"),
    "DICOM off the grid": (dicom(5), "imagecodecs.jpegls_decode"),
    "Zarr": (store("zstd"), "imagecodecs.zstd_decode"),
    "zarr-python": (store("bz2"), "numcodecs.bz2.BZ2.decode"),
}


@pytest.mark.parametrize(("failure", "expected"), FAILURES, ids=repr)
@pytest.mark.parametrize("route", ROUTES)
def test_a_decoder_that_cannot_run(tmp_path, monkeypatch, route, failure, expected):
    def fail(*arguments, **options):
        raise failure

    write, decoder = ROUTES[route]
    slide = ga.open(write(tmp_path, monkeypatch), device="cpu", on_error="fill")
    with monkeypatch.context() as patch:
        patch.setattr(decoder, fail)
        with pytest.raises(expected):
            slide[0].compute()
        with pytest.raises(expected):
            slide.read_patches([(0, 0)], 8)
    assert (slide[0].compute() != 255).any()


@pytest.mark.skipif(imagecodecs.JETRAW.available, reason="it needs a codec that is missing")
@pytest.mark.parametrize("on_error", ["raise", "fill"])
def test_a_codec_that_imagecodecs_was_built_without(reader, tmp_path, on_error):
    path = files.write_tiff(tmp_path / "a.tif", [b"abc"], (16, 16), (16, 16), tags={259: [JETRAW]})
    with pytest.raises(MissingLibraryError, match=r"a\.tif, level 0: decoding jetraw needs"):
        reader.open(path, on_error=on_error)[0].compute()


def test_without_simplejpeg(tmp_path, monkeypatch):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif", progressive=True)
    slide = ga.open(path, device="cpu", on_error="fill")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "simplejpeg", None)
        patch.setattr("gpuarrays.codecs.jpeg.libtiff.frame_of", lambda *arguments: None)
        with pytest.raises(MissingLibraryError, match="simplejpeg"):
            slide[0].compute()
    assert_array_equal(slide[0].compute(), pixels)


def test_an_unknown_predictor_is_refused_at_open(tmp_path):
    stream, tags = imagecodecs.lzw_encode(np.zeros(256, "u1")), {259: [5], 317: [9]}
    path = files.write_tiff(tmp_path / "a.tif", [stream], (16, 16), (16, 16), tags=tags)
    with pytest.raises(FormatError, match="predictor 9"):
        ga.open(path, on_error="fill")
