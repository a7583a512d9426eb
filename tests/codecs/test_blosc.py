"""Our Blosc frames, against c-blosc."""

import zlib

import numcodecs
import numpy as np
import pytest

from gpuarrays.codecs.blosc import encode_blosc
from gpuarrays.codecs.encode import encode
from gpuarrays.runtime.arrays import to_host


def frames_of(reader, block, chunk):
    packed = encode_blosc(reader.xp.asarray(block), chunk)
    return [part.tobytes() for part in np.split(to_host(packed.data), packed.lengths.cumsum()[:-1])]


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f4", "i8", "c16"])
@pytest.mark.parametrize("chunk", [(1, 1, 1), (1, 40, 64), (2, 7, 300)])
def test_c_blosc_decodes_the_chunks(reader, dtype, chunk):
    shape = (2, 3, 2) if chunk == (1, 1, 1) else (3, 50, 70)
    block = (np.random.default_rng(1).random(shape) * 100).astype(dtype).transpose(0, 2, 1)
    padded = np.pad(block, [(0, -n % k) for n, k in zip(block.shape, chunk, strict=True)])
    places = np.ndindex(*np.floor_divide(padded.shape, chunk))
    for frame, place in zip(frames_of(reader, block, chunk), places, strict=True):
        part = padded[tuple(slice(n * k, n * k + k) for n, k in zip(place, chunk, strict=True))]
        assert numcodecs.Blosc().decode(frame) == part.tobytes()


def test_a_stream_as_long_as_its_pixels_is_not_taken_for_them(reader):
    block = np.random.default_rng(2).integers(0, 256, (400, 256), "u1")
    block[np.arange(256) < np.arange(400)[:, None] // 6] = 0
    lengths = encode(reader.xp.asarray(block), (1, 256), "zlib", checksum=False).lengths
    assert lengths.min() < 256 < lengths.max()
    assert 256 in lengths
    decoded = map(numcodecs.Blosc().decode, frames_of(reader, block, (1, 256)))
    assert b"".join(decoded) == block.tobytes()


def test_even_noise_keeps_its_checksum(reader):
    block = np.random.default_rng(3).integers(0, 1 << 16, (64, 64), "u2")
    (frame,) = frames_of(reader, block, block.shape)
    assert zlib.decompress(frame[24:]) == block.view("u1").reshape(-1, 2).T.tobytes()
    damaged = bytearray(frame)
    damaged[len(frame) // 2] ^= 1
    with pytest.raises(RuntimeError, match="blosc"):
        numcodecs.Blosc().decode(damaged)
