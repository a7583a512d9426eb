"""Reads mutated JPEG tiles through the kernels, and holds the outcome against libjpeg-turbo's.

As a program, it does so through the host shim, built with the sanitisers.
"""

import collections
import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.errors import CorruptTileWarning, FormatError
from tests.support import files, ndpis, shim

SHAPE = (40, 56)


def mutated(stream, rng, header_length):
    data = bytearray(stream)
    at = rng.integers(len(data) if rng.random() < 0.5 else header_length)
    length = rng.integers(1, 40)
    match rng.integers(8):
        case 0 | 1:
            data[at] ^= 1 << rng.integers(8)
        case 2:
            data[at] = rng.choice([0, 1, 0x11, 0x22, 0x7F, 0xFF])
        case 3:
            data[at : at + length] = rng.bytes(length)
        case 4:
            del data[at : at + length]
        case 5:
            data[at:at] = bytes([0xFF, rng.choice([0, 0xC0, 0xC4, 0xD0, 0xD3, 0xD9, 0xDA, 0xDD])])
        case 6:
            data[at:] = b"\xff\xd9" * rng.integers(2)
        case 7:
            data[at:-2] = (b"\xff\x00", b"\x00\x01", b"\xff\xd0")[rng.integers(3)] * 20 * length
    return bytes(data) or b"\0"


def read(path, device):
    """The pixels, and the numbers of the tiles that were reported."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CorruptTileWarning)
        slide = ga.open(path, device=device, on_error="fill")
        pixels = ga.to_numpy(slide.read_region((0, 0), slide[0].shape[1::-1]))
    return pixels, {int(str(w.message).split(": tile ")[1].split()[0]) for w in caught}


def compare(path, tile, seed):
    """Counts the tiles that the kernels reported, and those that they decoded as the host did."""
    (expected, host_reported), (found, reported) = read(path, "cpu"), read(path, "cuda")
    assert host_reported <= reported, f"seed {seed} missed {host_reported - reported}"
    pairs = list(zip(files.cut(found, tile), files.cut(expected, tile), strict=True))
    for n, (pixels, right) in enumerate(pairs):
        right = 255 * (pixels.ndim == 3) if n in reported else right
        assert (pixels == right).all(), f"seed {seed}, tile {n}"
    return {"reported": len(reported), "decoded": len(pairs) - len(reported)}


def run(folder, rounds, tiles=60):
    outcomes = collections.Counter()
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        pixels = files.picture(*SHAPE, 1 if seed % 5 == 4 else 3, seed)
        options = (
            {"keep_rgb": True} if seed % 4 == 3 else {"subsampling": files.SAMPLINGS[seed % 4]}
        )
        options |= {"optimize": seed % 2 == 0, "restart_marker_blocks": [0, 0, 2][seed % 3]}
        stream, tables = files.encode(pixels, quality=int(rng.choice([20, 90])), **options), None
        if seed % 7 < 3:
            stream, tables = files.without(stream, files.DQT, files.DHT), files.tables_of(stream)
        if seed % 7 == 0:
            tables = mutated(tables, rng, len(tables))
        header_length = len(stream) - len(files.split(stream)[1])
        # Alone in its file, a tile ends where its buffer does, and any overrun is caught.
        for count in (tiles, *(1,) * 6):
            streams = [mutated(stream, rng, header_length) for _ in range(count)]
            shape = (count * SHAPE[0], *pixels.shape[1:])
            path = files.write_tiff(files.fresh(folder), streams, shape, SHAPE, tables=tables)
            outcomes.update(compare(path, SHAPE, seed))
    assert min(outcomes["reported"], outcomes["decoded"]) > rounds * tiles / 10, outcomes
    return outcomes


def run_bare(folder, rounds):
    """Likewise for the restart intervals of NDPI files, and for the header that they share."""
    outcomes = collections.Counter()
    for seed in range(rounds):
        rng, sampling = np.random.default_rng(seed), files.SAMPLINGS[seed % 4 % 3]
        tile = (16 if sampling == "4:2:0" else 8, 48)
        for down, across in ((12, 3), *((1, 1),) * 6):
            pixels = files.picture(
                down * tile[0], across * tile[1], 1 if seed % 4 == 3 else 3, seed
            )
            page = ndpis.scan(pixels, 6 if sampling == "4:4:4" else 3, subsampling=sampling)
            for n, data in enumerate(page.intervals):
                if rng.random() < 0.4:  # Its marker may stay, so that the host joins it to others.
                    kept = data[-2:] * rng.integers(2)
                    page.intervals[n] = mutated(data.removesuffix(kept), rng, len(data) - 2) + kept
            if down == 1 and rng.random() < 0.5:
                page.header = mutated(page.header, rng, len(page.header))
            with contextlib.suppress(FormatError):
                outcomes.update(compare(ndpis.write(files.fresh(folder), [page]), tile, seed))
    assert min(outcomes["reported"], outcomes["decoded"]) > rounds * 5, outcomes
    return outcomes


def main(*runs):
    """Each takes a folder and the count of rounds from the command line."""
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    with tempfile.TemporaryDirectory() as scratch:
        for each in runs:
            print(dict(each(Path(scratch), int(sys.argv[1]))))


if __name__ == "__main__":
    main(run, lambda folder, rounds: run_bare(folder, rounds // 4))
