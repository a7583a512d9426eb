"""Compresses seeded bytes with the kernels. As a program, it does so with sanitisers."""

import gzip
import sys
import zlib

import imagecodecs
import numpy as np
import pytest

from gpuarrays.codecs.encode import encode
from gpuarrays.runtime.arrays import to_host
from tests.support import shim, streams

DECODERS = {
    "none": bytes,
    "zstd": imagecodecs.zstd_decode,
    "zlib": zlib.decompress,
    "gzip": gzip.decompress,
}
_SIZES = (1, 3, 4, 31, 32, 512, 1023, 1024, 4096, 16_384, 32_768, 65_536, 65_540, 140_000)
"""At these, a header or the number of segments or blocks changes."""


def streams_of(packed):
    return [part.tobytes() for part in np.split(to_host(packed.data), packed.lengths.cumsum()[:-1])]


def _stretch(random, size):
    """Few or many symbols of any skew, in runs and repeats of any length, or with none."""
    symbols = random.permutation(256)[: random.choice([1, 2, 3, 17, 18, 128, 256])].astype("u1")
    if random.random() < 0.3:
        symbols = np.arange(len(symbols), dtype="u1")
    odds = random.choice([1, 0.98, 0.6]) ** np.arange(len(symbols))
    values = random.choice(symbols, size, p=odds / odds.sum())
    longest, farthest = random.choice([5, 9, 140, 3000]), random.choice([2, 600, 40_000])
    for at in np.sort(random.integers(size, size=int(size / longest * random.choice([0, 0.1, 2])))):
        source = values[max(at - random.integers(1, farthest), 0) : at + (at == 0)]
        target = values[at : at + random.integers(longest)]
        target[:] = np.resize(source[: len(target)], len(target))
    return values


def run(xp, seeds):
    """Each stream has to decode in the reference library, and in the kernels."""
    for seed in seeds:
        random = np.random.default_rng(seed)
        size = max(1, _SIZES[seed % len(_SIZES)] + int(random.choice([0, 0, -1, 1, 300])))
        width = int(random.choice([n for n in (1, 2, 3, 4, 100, 512, 35_000) if size % n == 0]))
        cuts = np.diff([0, *np.unique([*random.integers(1, 2 * size, size=3), 2 * size])])
        chunks = np.concatenate([_stretch(random, n) for n in cuts]).reshape(2, -1, width)
        expected = [chunk.tobytes() for chunk in chunks]
        for codec in ("zstd", "zlib"):
            packed = encode(xp.asarray(chunks), (1, *chunks.shape[1:]), codec, checksum=False)
            found = streams_of(packed)
            assert [*map(DECODERS[codec], found)] == expected, (codec, seed)
            assert streams.on_device(xp, codec, found, size) == expected, (codec, seed)
            assert packed.lengths.max() <= size * 1.001 + 16, (codec, seed)


if __name__ == "__main__":
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    run(np, range(*map(int, sys.argv[1:])))
