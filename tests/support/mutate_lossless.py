"""Decodes mutated lossless streams by the kernels, and holds the outcome against the host's.

As a program, it does so through the host shim, built with the sanitisers.
"""

import collections
import itertools

import imagecodecs
import numpy as np

from tests.support import files, streams
from tests.support.mutate import SHAPE, main, mutated, read

CODES = {"lzw": 5, "deflate": 8, "zstd": 50000}


def run(folder, rounds, tiles=40):
    """As the tiles of a TIFF, with that many rounds for each codec."""
    outcomes = collections.Counter()
    for (codec, code), seed in itertools.product(CODES.items(), range(rounds)):
        rng = np.random.default_rng(seed)
        pixels = files.picture(*SHAPE, seed=seed) >> (0, 4, 7)[seed % 3]
        stream = bytes(getattr(imagecodecs, f"{codec}_encode")(pixels.tobytes()))
        # Alone in its file, a tile ends where its buffer does, and any overrun is caught.
        for count in (tiles, *(1,) * 4):
            damaged = [mutated(stream, rng, len(stream)) for _ in range(count)]
            shape, tags = (count * SHAPE[0], *pixels.shape[1:]), {259: [code], 317: [1 + seed % 2]}
            path = files.write_tiff(
                files.fresh(folder), damaged, shape, SHAPE, files.RGB, tags=tags
            )
            (expected, host_reported), (found, reported) = read(path, "cpu"), read(path, "cuda")
            assert reported == host_reported, f"seed {seed}"
            assert (found == expected).all(), f"seed {seed}"
            outcomes.update(reported=len(reported), decoded=count - len(reported))
    assert min(outcomes["reported"], outcomes["decoded"]) > len(CODES) * rounds * tiles / 20, (
        outcomes
    )
    return outcomes


def run_streams(codec, rounds, xp=np, each=12):
    """Each stream and its output fill their buffers, so that any overrun is caught."""
    outcomes = collections.Counter()
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        size = int(rng.choice([200, 3000, 20_000, 150_000], p=[0.3, 0.4, 0.25, 0.05]))
        encoders, kinds = streams.ENCODERS[codec], [*streams.samples(size, seed).values()]
        sound = bytes(encoders[rng.integers(len(encoders))](kinds[seed % len(kinds)]))
        for _ in range(each):
            stream = mutated(sound, rng, min(len(sound), rng.choice([20, 150])))
            if rng.random() < 0.3:
                stream = mutated(stream, rng, len(stream))
            (found,) = streams.on_device(xp, codec, [stream], size)
            expected = streams.on_host(codec, stream, size)
            assert found is None or found == expected, f"{codec}, seed {seed}"
            outcomes["refused" if found is None else "decoded"] += 1
    return outcomes


if __name__ == "__main__":
    main(
        run, *(lambda _, rounds, c=codec: run_streams(c, 4 * rounds) for codec in streams.ENCODERS)
    )
