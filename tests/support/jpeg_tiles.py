"""Random jobs for the JPEG encoder, and what libjpeg-turbo makes of them.

``python -m tests.support.jpeg_tiles ROUNDS`` runs them on the shim, with the sanitisers.
"""

import sys

import google_crc32c
import imagecodecs
import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.codecs.jpeg.encode import encode
from tests.support import files, shim

CONTENTS = {
    "picture": lambda rng, shape: files.picture(*shape[:2], 3, rng.integers(99))[..., : shape[2]],
    "noise": lambda rng, shape: rng.integers(0, 256, shape),
    "extremes": lambda rng, shape: 255 * rng.integers(0, 2, shape),
    "grey extremes": lambda rng, shape: 255 * rng.integers(0, 2, (*shape[:2], 1)),
    "squares": lambda rng, shape: _squares(rng, shape, rng.choice([1, 2, 4, 8, 16])),
    "glass": lambda rng, shape: 255 - 9 * (rng.random(shape) < 0.001),
    "stuffing": lambda rng, shape: np.resize([22, 22, 22, 22, 222, 222, 222, 222], (shape[1], 1)),
}
LAYOUTS = ("interleaved", "planar", "cropped", "padded", "flipped", "transposed", "stepped")


def _squares(rng, shape, edge):
    """They give the largest coefficients, and the largest steps between blocks."""
    y, x, _ = np.indices(shape) // edge
    return 255 * ((y + x + rng.integers(0, 2, shape[2])) % 2)


def pixels_of(content, shape, rng):
    planes = [CONTENTS[content](rng, shape[1:]) for _ in range(shape[0])]
    return np.array([np.broadcast_to(plane, shape[1:]) for plane in planes], np.uint8)


def laid_out(pixels, layout, xp):
    """The same values, with other strides."""
    if layout in ("planar", "transposed"):
        order = (0, 3, 1, 2) if layout == "planar" else (3, 2, 0, 1)
        return xp.asarray(pixels.transpose(order).copy()).transpose(*np.argsort(order).tolist())
    if layout == "cropped":
        return xp.asarray(np.pad(pixels, [(0, 0), (1, 0), (3, 0), (0, 0)]))[:, 1:, 3:]
    if layout == "padded":
        return xp.asarray(np.pad(pixels, [(0, 0)] * 3 + [(0, 1)]))[..., :-1]
    if layout == "flipped":
        return xp.asarray(np.flip(pixels).copy())[::-1, ::-1, ::-1, ::-1]
    if layout == "stepped":
        return xp.asarray(pixels.repeat(3, axis=2))[:, :, ::3]
    return xp.asarray(pixels)


def expected(pixels, tile, quality, *, checksum=False, blank=None):
    missing = [(0, -length % edge) for length, edge in zip(pixels.shape[1:3], tile, strict=True)]
    streams = []
    for plane in np.pad(pixels, [(0, 0), *missing, (0, 0)], "edge"):
        for y, x in np.ndindex(len(plane) // tile[0], plane.shape[1] // tile[1]):
            part = plane[y * tile[0] :, x * tile[1] :][: tile[0], : tile[1]].copy()
            stream = bytes(imagecodecs.jpeg8_encode(part, quality, optimize=True))
            stream += google_crc32c.value(stream).to_bytes(4, "little") * checksum
            streams.append(b"" if (part == blank).all() else stream)
    return streams


def streams_of(packed):
    data = ga.to_numpy(packed.data)
    assert len(data) == packed.lengths.sum()
    return [part.tobytes() for part in np.split(data, packed.lengths.cumsum()[:-1])]


def check(xp, pixels, tile, quality, layout="interleaved", **options):
    """Returns the streams."""
    packed = encode(laid_out(pixels, layout, xp), tile, quality, **options)
    assert isinstance(packed.data, xp.ndarray)
    streams, right = streams_of(packed), expected(pixels, tile, quality, **options)
    wrong = [n for n, pair in enumerate(zip(streams, right, strict=True)) if pair[0] != pair[1]]
    assert not wrong, (wrong, pixels.shape, tile, quality, layout, options)
    return streams


def check_at_random(xp, seed):
    rng = np.random.default_rng(seed)
    tile = tuple(int(rng.choice([rng.integers(1, 20), rng.integers(1, 200), 16, 64])) for _ in "yx")
    edges = [rng.choice([1, edge, 2 * edge, rng.integers(1, 3 * edge)]) for edge in tile]
    shape = (rng.integers(1, 3), *edges, rng.choice([1, 3, 3]))
    pixels = pixels_of(list(CONTENTS)[seed % len(CONTENTS)], shape, rng)
    quality = int(rng.choice([1, 100, rng.integers(1, 101), rng.integers(70, 101)]))
    options = {"checksum": bool(rng.integers(2)), "blank": rng.choice([None, 0, 255])}
    check(xp, pixels, tile, quality, rng.choice(LAYOUTS + LAYOUTS[:2]), **options)


if __name__ == "__main__":
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    for seed in range(int(sys.argv[1])):
        check_at_random(np, seed)
    print("equal")
