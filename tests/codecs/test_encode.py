"""Cutting and compressing chunks, against NumPy and the reference decoders."""

import zlib

import google_crc32c
import imagecodecs
import numpy as np
import pytest

from gpuarrays.codecs import compress
from gpuarrays.codecs.encode import encode, working_bytes
from gpuarrays.runtime.kernel import struct_of
from tests.support import round_trips, sanitised
from tests.support.round_trips import DECODERS, streams_of
from tests.support.streams import samples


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


@pytest.mark.parametrize("codec", DECODERS)
def test_a_checksum_follows_each_stream(reader, codec):
    block = reader.xp.asarray(np.random.default_rng(2).poisson(3, (3, 70_001)).astype("u1"))
    plain, summed = (streams_of(encode(block, (1, 70_001), codec, checksum=c)) for c in (0, 1))
    assert summed == [each + google_crc32c.value(each).to_bytes(4, "little") for each in plain]


def test_streams_decode_in_the_reference_libraries(kernels):
    round_trips.run(kernels.xp, range(28))


@pytest.mark.slow
def test_the_kernels_keep_within_their_buffers():
    sanitised.run("tests.support.round_trips", 28, 84)


@pytest.mark.parametrize("codec", ["zstd", "zlib"])
def test_streams_are_about_as_small_as_the_hosts(kernels, codec):
    size, kinds = 1 << 17, samples(1 << 17)
    del kinds["far repeats"], kinds["words"]  # No image is like those.
    for kind, data in kinds.items():
        dtype = {"shot noise": "u2", "labels": "u4"}.get(kind, "u1")
        block = kernels.xp.asarray(np.frombuffer(data, dtype).reshape(-1, 512))
        (length,) = encode(block, block.shape, codec, checksum=False).lengths
        reference = zlib.compress(data, 1) if codec == "zlib" else imagecodecs.zstd_encode(data, 1)
        assert length <= 1.1 * len(reference) + size / 1000, kind


@pytest.mark.parametrize("size", [1, 16, 65_537])
def test_working_bytes_cover_chunks_of_any_size(kernels, monkeypatch, size):
    jobs = []
    monkeypatch.setattr(compress, "struct_of", lambda job: jobs.append(job) or struct_of(job))
    encode(kernels.xp.zeros((3, size), "u1"), (1, size), "zstd", checksum=True)
    held = sum(field.nbytes for field in jobs[0] if not isinstance(field, int))
    assert held <= working_bytes(3 * size, (1, size), 1) < 3 * held
