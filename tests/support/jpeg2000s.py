"""Builds JPEG 2000 streams, with each encoder for the options that it has, and files of them."""

import io
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from tests.support import files

SIZ, COD, COC, QCD, QCC, COM, SOT = 0x51, 0x52, 0x53, 0x5C, 0x5D, 0x64, 0x90
PROGRESSIONS = ("LRCP", "RLCP", "RPCL", "PCRL", "CPRL")
SAMPLINGS = {"4:4:4": (1, 1), "4:2:2": (2, 1), "4:2:0": (2, 2)}
APERIO = "Aperio Image Library v1\n1x1"


def picture(height, width, samples=3, dtype="u1", bits=None, seed=0):
    """`files.picture` over the whole range of so many bits, with noise in the low ones."""
    dtype = np.dtype(dtype)
    bits = bits or 8 * dtype.itemsize
    high = files.picture(height, width, samples, seed).astype(np.int32)
    low = np.random.default_rng(seed).integers(256, size=high.shape)
    values = (high << 8 | np.where(high % 255, low, high)) >> 16 - bits
    return (values - (dtype.kind == "i") * (1 << bits - 1)).astype(dtype)


def encode(pixels, **options):
    return bytes(imagecodecs.jpeg2k_encode(pixels, **{"codecformat": "j2k"} | options))


def decode(stream):
    """The reference: OpenJPEG."""
    return imagecodecs.jpeg2k_decode(stream)


def by_pillow(pixels, **options):
    """It adds layers, precincts, progressions and the size of code-blocks."""
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG2000", **{"no_jp2": True} | options)
    return stream.getvalue()


def by_command(pixels, flags, sampling="4:4:4"):
    """OpenJPEG's own program has every option. Subsampled sizes have to be even."""
    if not shutil.which("opj_compress"):
        pytest.skip("opj_compress is not installed")
    x, y = SAMPLINGS[sampling]
    planes = [pixels[..., 0], pixels[::y, ::x, 1], pixels[::y, ::x, 2]]
    form = f"{pixels.shape[1]},{len(pixels)},3,{8 * pixels.itemsize},u@1x1:{x}x{y}:{x}x{y}"
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.rawl"), Path(folder, "out.j2k")
        source.write_bytes(b"".join(plane.tobytes() for plane in planes))
        command = ["opj_compress", "-i", source, "-F", form, "-o", target, *flags.split()]
        subprocess.run(command, check=True, capture_output=True)
        return target.read_bytes()


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def split(stream):
    """What each segment of the main header holds, by marker, and the packets of the only part."""
    at, header = 2, {}
    while stream[at + 1] != SOT:
        stop = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        header[stream[at + 1]] = stream[at + 4 : stop]
        at = stop
    return header, stream[at + 14 : -2]


def join(segments, packets, *, in_part=(), length=None):
    """From pairs of a marker and what its segment holds."""
    whole = 14 + sum(4 + len(content) for _, content in in_part) + len(packets)
    part = struct.pack(">HIBB", 0, whole if length is None else length, 0, 1)
    header = b"".join(segment(*pair) for pair in (*segments, (SOT, part), *in_part))
    return b"\xff\x4f" + header + b"\xff\x93" + packets + b"\xff\xd9"


def of_components(pixels, sampling, encoders):
    """A stream whose components are each coded in their own way, as grey streams of one layer.

    With CPRL and one precinct for each resolution, its packets are theirs, one after another.
    """
    x, y = SAMPLINGS[sampling]
    planes = [pixels[..., 0], pixels[::y, ::x, 1], pixels[::y, ::x, 2]]
    parts = [split(encoder(plane.copy())) for encoder, plane in zip(encoders, planes, strict=True)]
    first, _ = parts[0]
    depth = first[SIZ][-3]
    size = first[SIZ][:-5] + bytes([0, 3, depth, 1, 1, depth, x, y, depth, x, y])
    segments = [(SIZ, size), (COD, first[COD][:1] + b"\4" + first[COD][2:]), (QCD, first[QCD])]
    for number, (header, _) in enumerate(parts[1:], 1):
        segments += [(COC, bytes([number]) + header[COD][:1] + header[COD][5:])]
        segments += [(QCC, bytes([number]) + header[QCD])]
    return join(segments, b"".join(packets for _, packets in parts))


def write_tiff(folder, streams, shape, tile, dtype="u1", code=34712, tags=None):
    dtype, samples = np.dtype(dtype), shape[2] if len(shape) == 3 else 1
    own = {
        258: [8 * dtype.itemsize] * samples,
        259: [code],
        339: [1 + (dtype.kind == "i")] * samples,
    }
    return files.write_tiff(
        files.fresh(folder), streams, shape, tile, files.RGB, tags=own | (tags or {})
    )
