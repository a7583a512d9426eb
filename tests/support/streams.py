"""Lossless streams from the reference encoders, and their decoding without any file round them."""

import gzip
import zlib
from functools import partial

import imagecodecs
import numcodecs
import numpy as np

import gpuarrays as ga
from gpuarrays.codecs import decompress
from gpuarrays.codecs.batch import DamagedError
from tests.support import files


def samples(size, seed=0):
    """Bytes of each kind that encoders treat in a way of its own."""
    rng = np.random.default_rng(seed)
    words = [rng.bytes(rng.integers(1, 9)) for _ in range(300)]
    far = rng.bytes(min(size // 3 + 1, 32_000))
    kinds = {
        "shot noise": (100 + rng.poisson(np.sin(np.arange(size) / 40) ** 2 * 900)).astype("u2"),
        "picture": files.picture(size // 600 + 1, 200, seed=seed),
        "labels": np.repeat(rng.integers(999, size=size, dtype="u4"), rng.integers(1, 20, size)),
        "mask": rng.integers(2, size=size, dtype="u1"),
        "equal codes": rng.integers(32, size=size, dtype="u1"),
        "long codes": rng.geometric(0.4, size).astype("u1"),
        "words": b"".join(words[n] for n in rng.zipf(1.3, size) % len(words)),
        "far repeats": far * (size // len(far) + 1),
        "noise": rng.bytes(size),
        "zeros": bytes(size),
    }
    return {kind: bytes(values)[:size] for kind, values in kinds.items()}


def by_zlib(data, level=6, strategy=0, window=15, memory=8, flush_every=None):
    stream, step = zlib.compressobj(level, 8, window, memory, strategy), flush_every or len(data)
    parts = [
        stream.compress(data[at : at + step])
        + (stream.flush(zlib.Z_SYNC_FLUSH) if flush_every else b"")
        for at in range(0, len(data), step)
    ]
    return b"".join(parts) + stream.flush()


def by_blosc(data, name, level=5, shuffle=1, item=2, block=0):
    return numcodecs.blosc.compress(data, name.encode(), level, shuffle, block, item)


def _blosc(*names):
    shuffles = [(0, 1), (1, 2), (2, 2), (1, 3), (2, 4), (1, 8), (2, 1), (1, 16), (2, 24), (1, 24)]
    return [
        partial(by_blosc, name=name, level=level, shuffle=shuffle, item=item, block=block)
        for name in names
        for level, (shuffle, item) in enumerate(shuffles)
        for block in (0, 1000 + 24 * level)
    ]


ENCODERS = {
    "zlib": [
        *(partial(by_zlib, level=level) for level in range(10)),
        *(partial(by_zlib, strategy=strategy) for strategy in range(1, 5)),
        partial(by_zlib, window=9, memory=1),
        partial(by_zlib, memory=9, flush_every=700),
        *(partial(imagecodecs.deflate_encode, level=level) for level in range(13)),
    ],
    "gzip": [partial(gzip.compress, mtime=0), partial(imagecodecs.gzip_encode, level=9)],
    "zstd": [
        numcodecs.Zstd(level, checksum=level % 2 == 0).encode for level in (-50, -3, *range(1, 23))
    ],
    "lz4": [
        *(numcodecs.LZ4(acceleration).encode for acceleration in (1, 9)),
        *(partial(imagecodecs.lz4_encode, level=n, hc=True, header=True) for n in (3, 12)),
    ],
    "blosc/lz4": _blosc("lz4", "lz4hc"),
    "blosc/zlib": _blosc("zlib"),
    "blosc/zstd": _blosc("zstd"),
}


def on_device(xp, codec, streams, size, guard=0):
    """What the kernels make of each stream, or None. `guard` bytes follow each row, unchanged."""
    lengths = np.array([len(stream) for stream in streams])
    data = xp.asarray(np.frombuffer(b"".join(streams), "u1").copy())
    rows = xp.full((len(streams), size + guard), 0xA5, "u1")
    counts = decompress.device.decode(codec, data, lengths.cumsum() - lengths, lengths, rows, size)
    rows = ga.to_numpy(rows)
    assert (rows[:, size:] == 0xA5).all()
    assert counts.max() <= size
    return [None if n < 0 else row[:n].tobytes() for row, n in zip(rows, counts, strict=True)]


def on_host(codec, stream, size):
    out = bytearray(size + decompress.SLACK)
    try:
        return out[: decompress.one(codec, memoryview(stream), memoryview(out))]
    except DamagedError:
        return None
