"""Broken TIFF files. As a program, it reads files under a memory cap and prints what they raise."""

import json
import re
import resource
import struct
import sys
import warnings
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

import gpuarrays as ga
from tests.support import files

SPARE_MEMORY = 512 << 20
HUGE = 2**32 - 1


def plain(path, tags=None, stream=bytes(256), tile=(16, 16), shape=(16, 16)):
    return files.write_tiff(path, [stream], shape, tile, files.RGB, tags={259: [1]} | (tags or {}))


def cut(path, keep, **options):
    tifffile.imwrite(path, np.ones((6, 64, 64), "u2"), **options)
    path.write_bytes(path.read_bytes()[:keep])


def looping(path, count):
    for _ in range(count):
        tifffile.imwrite(path, np.ones((16, 16), "u1"), append=True, metadata=None)
    with tifffile.TiffFile(path) as tiff:
        len(tiff.pages)
        link, first = tiff.pages.next_page_offset, tiff.pages.first.offset
    with path.open("r+b") as file:
        file.seek(link)
        file.write(struct.pack("<I", first))


def own_level(path):
    offset = tifffile.TiffFile(plain(path, {330: [0]})).pages.first.offset
    plain(path, {330: [offset]})


def described(path, text):
    plain(path, {270: text}, tile=16)


def claims(path, code, stream, at, form, samples=1):
    """A tile whose own header says that it is 60,000 pixels square."""
    stream = bytearray(stream)
    struct.pack_into(form, stream, at, 60_000, 60_000)
    plain(path, {259: [code]}, bytes(stream), shape=(16, 16, samples))


def holds(path, code, encode, samples=1):
    pixels = np.zeros((1024, 1024, samples), "u1").squeeze()
    plain(path, {259: [code]}, bytes(encode(pixels)), shape=(16, 16, samples))


def _jpeg(**options):
    stream = files.encode(files.picture(16, 16, 1), **options)
    return {"stream": stream, "at": re.search(rb"\xff[\xc0\xc2]", stream).end() + 3, "form": ">HH"}


_J2K = imagecodecs.jpeg2k_encode(files.picture(16, 16, 1), codecformat="j2k")
_ZSTD_OF_4_GIB = b"\x28\xb5\x2f\xfd\x00\x38" + b"\x02\x00\x10\x00" * 32768 + b"\x01\x00\x00"
_LARGER = "inflates past|where tiles are|tiles of its own"

CASES = {
    "empty": (Path.touch, "it is empty"),
    "text": (partial(Path.write_text, data="Name,Count\n"), "not in a format"),
    "a PNG": (partial(Path.write_bytes, data=b"\x89PNG\r\n\x1a\n" + bytes(99)), "not in a format"),
    "a signature alone": (partial(Path.write_bytes, data=b"II*\0"), "cut off"),
    "no directory": (partial(Path.write_bytes, data=b"II*\0\xff\xff\0\0"), "cut off"),
    "cut in its directory": (partial(cut, keep=40), "cut off"),
    "cut in its pixels": (partial(cut, keep=4000), "cannot hold|are not in"),
    "cut in ImageJ's stack": (partial(cut, keep=20_000, imagej=True), "cannot hold|cut off"),
    "cut in a bare stack": (partial(cut, keep=20_000, truncate=True), "cannot hold|cut off"),
    "an offset past the end": (partial(plain, tags={324: [10**9]}), "are not in"),
    "an offset of zero": (partial(plain, tags={324: [0]}), "are not in"),
    "a length past the end": (partial(plain, tags={325: [HUGE]}), "are not in"),
    "a directory that follows itself": (partial(looping, count=1), "loop"),
    "a long loop": (partial(looping, count=150), "loop"),
    "a directory that is its own level": (own_level, "loop"),
    "no width": (partial(plain, tags={256: [0]}), "no pixels|no image"),
    "absurd dimensions": (partial(plain, tags={256: [HUGE], 257: [HUGE]}), "too large"),
    "too few tiles": (partial(plain, tags={256: [2**24], 257: [2**24]}), "needs .* tiles"),
    "an absurd tile": (partial(plain, tile=(2**20, 2**20)), "over 2 GiB"),
    "a tile far over the image": (partial(plain, tile=(2**15, 2**15)), "far larger"),
    "one absurd tile": (partial(plain, tile=(40_000,) * 2, shape=(40_000,) * 2), "cannot hold"),
    "an absurd strip": (partial(plain, tile=10**6, shape=(10**6, 10**6)), "cannot hold"),
    "an absurd row": (partial(plain, tile=1, shape=(1, 2**31 - 1)), "cannot hold"),
    **{
        f"one absurd {kind} of compression {code}": (
            partial(plain, tags={259: [code]}, tile=tile, shape=(40_000, 40_000)),
            "cannot hold",
        )
        for kind, tile in (("tile", (40_000, 40_000)), ("strip", 40_000))
        for code in (5, 7, 8, 50000)
    },
    "absurd samples": (partial(plain, tags={277: [65535], 258: [8]}), "needs|cannot hold"),
    "an absurd shape": (
        partial(described, text='{"shape": [1000000000, 16, 16], "truncated": true}'),
        "cannot hold|cut off|limit",
    ),
    "zstd of 4 GiB": (partial(plain, tags={259: [50000]}, stream=_ZSTD_OF_4_GIB), _LARGER),
    "baseline JPEG that claims more": (partial(claims, code=7, **_jpeg()), _LARGER),
    "progressive JPEG that does": (partial(claims, code=7, **_jpeg(progressive=True)), _LARGER),
    "another JPEG code": (partial(claims, code=34892, **_jpeg()), _LARGER),
    "JPEG 2000 that does": (partial(claims, code=34712, stream=_J2K, at=8, form=">II"), _LARGER),
    "a larger JPEG XL": (partial(holds, code=50002, encode=imagecodecs.jpegxl_encode), _LARGER),
    "a larger JPEG XR": (partial(holds, code=34934, encode=imagecodecs.jpegxr_encode), _LARGER),
    "a larger PNG": (partial(holds, code=34933, encode=imagecodecs.png_encode), _LARGER),
    "a larger WebP": (
        partial(holds, code=50001, encode=imagecodecs.webp_encode, samples=3),
        _LARGER,
    ),
}


def outcome(path):
    try:
        with warnings.catch_warnings(action="ignore"):
            for level in ga.open(path, device="cpu"):
                for corner in (0, -1):
                    level[(corner,) * level.ndim].compute(scheduler="sync")
    except ga.errors.GPUArraysError as error:
        return str(error)
    except Exception as error:
        return f"a stray {error!r}"
    return "no error"


if __name__ == "__main__":
    used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_MEMORY,) * 2)
    print(json.dumps([outcome(path) for path in sys.argv[1:]]))
