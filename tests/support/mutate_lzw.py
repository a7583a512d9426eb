"""Reads mutated LZW tiles through the kernels, and holds the outcome against the host's.

As a program, it does so through the host shim, built with the sanitisers.
"""

import collections

import imagecodecs
import numpy as np

from tests.support import files
from tests.support.mutate import SHAPE, main, mutated, read


def run(folder, rounds, tiles=40):
    outcomes = collections.Counter()
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        pixels = files.picture(*SHAPE, seed=seed) >> (0, 4, 7)[seed % 3]
        stream = bytes(imagecodecs.lzw_encode(pixels.tobytes()))
        # Alone in its file, a tile ends where its buffer does, and any overrun is caught.
        for count in (tiles, *(1,) * 4):
            streams = [mutated(stream, rng, len(stream)) for _ in range(count)]
            shape, tags = (count * SHAPE[0], *pixels.shape[1:]), {259: [5], 317: [1 + seed % 2]}
            path = files.write_tiff(
                files.fresh(folder), streams, shape, SHAPE, files.RGB, tags=tags
            )
            (expected, host_reported), (found, reported) = read(path, "cpu"), read(path, "cuda")
            assert reported == host_reported, f"seed {seed}"
            assert (found == expected).all(), f"seed {seed}"
            outcomes.update(reported=len(reported), decoded=count - len(reported))
    assert min(outcomes["reported"], outcomes["decoded"]) > rounds * tiles / 20, outcomes
    return outcomes


if __name__ == "__main__":
    main(run)
