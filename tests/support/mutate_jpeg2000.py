"""Reads mutated JPEG 2000 tiles through the kernels, and holds the outcome against OpenJPEG's.

As a program, it does so through the host shim, built with the sanitisers.
"""

import collections
import shutil
from unittest import mock

import numpy as np

from gpuarrays.codecs.jpeg2000 import device
from tests.support import jpeg2000s
from tests.support.jpeg2000s import COD, PROGRESSIONS, QCC, QCD, by_command, by_pillow, encode
from tests.support.mutate import SHAPE, main, mutated, read


def stream_of(seed, pixels, rng):
    if seed % 5 == 3:
        encoders = [lambda plane: encode(plane, level=40, reversible=rng.random() < 0.5)] * 3
        return jpeg2000s.of_components(pixels, ("4:2:2", "4:2:0")[seed % 2], encoders)
    if seed % 10 == 1:
        header, packets = jpeg2000s.split(encode(pixels, level=40, reversible=False))
        again = [(COD, header[COD]), (QCC, b"\1" + header[QCD])]
        return jpeg2000s.join(header.items(), packets, in_part=again)
    if seed % 5 == 2 and shutil.which("opj_compress"):
        flags = ("-SOP -EPH -TP R", "-I -TLM -PLT -TP L", "-SOP -p RPCL -c [16,16]")[seed % 3]
        return by_command(pixels, f"-n 3 -r 20,6 {flags}")
    return by_pillow(
        pixels,
        no_jp2=seed % 4 > 0,
        irreversible=rng.random() < 0.5,
        mct=int(pixels.ndim == 3 and rng.random() < 0.7),
        num_resolutions=int(rng.integers(1, 5)),
        progression=PROGRESSIONS[rng.integers(5)],
        quality_layers=[[0], [12], [40, 20, 8]][seed % 3],
        precinct_size=[None, (32, 32)][rng.integers(2)],
        codeblock_size=[(64, 64), (8, 16)][rng.integers(2)],
        plt=rng.random() < 0.3,
    )


def nudged(stream, rng, header_length):
    """Most changes of length break a stream at once. These keep it, and so get further."""
    data = bytearray(stream)
    for at in rng.integers(len(data) if rng.random() < 0.5 else header_length, size=2):
        data[at] = (data[at] + rng.choice([0, 0, 1, -1, 8, -8, 128, 255 - data[at]])) % 256
    return bytes(data)


def run(folder, rounds, tiles=40):
    """Counts the tiles that were reported, and those that the kernels decoded by themselves."""
    outcomes, decode = collections.Counter(), device.decode

    def count_decoded(level, encoding, data, batch, out):
        refusals = decode(level, encoding, data, batch, out)
        outcomes["decoded"] += len(batch) - len(refusals)
        return refusals

    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        kind = (1, "u2") if seed % 5 == 4 else (3, "u1")
        pixels = jpeg2000s.picture(*SHAPE, *kind, seed=seed)
        stream = stream_of(seed, pixels, rng)
        header_length = min(len(stream), stream.index(b"\xff\x93") + 20)
        # Alone in its file, a tile ends where its buffer does, and any overrun is caught.
        for count in (tiles, *(1,) * 6):
            changes = rng.choice([mutated, nudged], count)
            streams = [change(stream, rng, header_length) for change in changes]
            shape = (count * SHAPE[0], *pixels.shape[1:])
            path = jpeg2000s.write_tiff(folder, streams, shape, SHAPE, pixels.dtype)
            expected, host_reported = read(path, "cpu")
            with mock.patch.object(device, "decode", count_decoded):
                found, reported = read(path, "cuda")
            assert reported == host_reported, f"seed {seed}, tiles {reported ^ host_reported}"
            wrong = np.flatnonzero((found != expected).reshape(count, -1).any(axis=1))
            assert not len(wrong), f"seed {seed}, tiles {wrong}"
            outcomes["reported"] += len(reported)
    assert min(outcomes["reported"], outcomes["decoded"]) > rounds * tiles / 10, outcomes
    return outcomes


if __name__ == "__main__":
    main(run)
