"""Cutting and compressing chunks, against NumPy and the reference decoders."""

import gzip
import zlib

import imagecodecs
import numpy as np
import pytest

from gpuarrays.codecs.encode import encode
from gpuarrays.runtime.arrays import to_host

DECODERS = {
    "none": bytes,
    "zstd": imagecodecs.zstd_decode,
    "zlib": zlib.decompress,
    "gzip": gzip.decompress,
}


def streams_of(packed):
    return [part.tobytes() for part in np.split(to_host(packed.data), packed.lengths.cumsum()[:-1])]


def chunks_of(block, chunk, difference=None):
    padded = np.pad(block, [(0, -n % k) for n, k in zip(block.shape, chunk, strict=True)])
    for place in np.ndindex(*np.floor_divide(padded.shape, chunk)):
        part = padded[tuple(slice(n * k, n * k + k) for n, k in zip(place, chunk, strict=True))]
        if difference is not None:
            part = np.diff(part, axis=difference, prepend=part.dtype.type(0))
        yield part.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "c16"])
def test_any_view_is_cut_into_any_chunks(reader, dtype):
    random = np.random.default_rng(1)
    for codec in [*DECODERS] * 8:
        rank = random.integers(1, 6)
        shape = random.integers(1, 2 + 300 ** (1 / rank), rank)
        whole = random.integers(0, 256, (*shape, np.dtype(dtype).itemsize), "u1").view(dtype)
        key = (*(slice(None, None, random.choice([1, 1, 2, -1])) for _ in shape), 0)
        order = random.permutation(rank).tolist()
        block, view = (a[key].transpose(order) for a in (whole, reader.xp.asarray(whole)))
        chunk = [int(random.integers(max(1, n // 3), n + 3)) for n in block.shape]
        axis = int(random.integers(-rank, rank))
        axis = axis if dtype != "c16" and random.random() < 0.6 else None
        packed = encode(view, chunk, codec, checksum=False, difference=axis)
        assert [*map(DECODERS[codec], streams_of(packed))] == [*chunks_of(block, chunk, axis)]
