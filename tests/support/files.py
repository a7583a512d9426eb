"""Builds the images, JPEG streams and TIFF files that tests read."""

import hashlib
import io
import itertools
import json
import struct

import numpy as np
import tifffile
from PIL import Image

GREY, RGB, YCBCR = 1, 2, 6
SAMPLINGS = ("4:4:4", "4:2:2", "4:2:0")
DQT, DHT, SOF0, SOS, APP0, APP14 = 0xDB, 0xC4, 0xC0, 0xDA, 0xE0, 0xEE

_names = itertools.count()


def fresh(folder, suffix=".tif"):
    return folder / f"file{next(_names)}{suffix}"


def public_files(public_data, folder):
    manifest = json.loads((public_data / "slides/manifest.json").read_text())
    entries = [entry for entry in manifest["files"] if entry["name"].startswith(f"{folder}/")]
    assert entries
    return [(public_data / "slides" / entry["name"], entry) for entry in entries]


def digest(pixels):
    return hashlib.sha256(np.ascontiguousarray(pixels)).hexdigest()


def picture(height, width, samples=3, seed=0):
    """Flat patches with sharp, saturated edges, some of them under noise."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[:height, :width]
    patches = rng.choice([0, 60, 200, 255], (height // 13 + 1, width // 11 + 1, samples))
    loudness = rng.choice([0, 0, 8, 100], (height // 29 + 1, width // 31 + 1, 1))
    noise = rng.normal(size=(height, width, samples)) * loudness[y // 29, x // 31]
    pixels = (patches[y // 13, x // 11] + noise).clip(0, 255).astype(np.uint8)
    return pixels[..., 0] if samples == 1 else pixels


def encode(pixels, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", **options)
    return stream.getvalue()


def decode(stream):
    """The reference: Pillow's own build of libjpeg-turbo, with its defaults."""
    return np.asarray(Image.open(io.BytesIO(stream)))


def split(stream):
    """A stream's header segments, each with its marker, and everything after them."""
    at, segments = 2, []
    while not segments or segments[-1][1] != SOS:
        stop = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        segments.append(stream[at:stop])
        at = stop
    return segments, stream[at:]


def without(stream, *markers):
    segments, scan = split(stream)
    return b"\xff\xd8" + b"".join(s for s in segments if s[1] not in markers) + scan


def tables_of(stream):
    return b"\xff\xd8" + b"".join(s for s in split(stream)[0] if s[1] in (DQT, DHT)) + b"\xff\xd9"


def with_component_ids(stream, ids):
    segments, scan = split(stream)
    segments = [bytearray(segment) for segment in segments]
    for segment in segments:
        if segment[1] == SOF0:
            segment[10::3] = ids
        elif segment[1] == SOS:
            segment[5:11:2] = ids
    return b"\xff\xd8" + b"".join(segments) + scan


def cut(pixels, tile):
    """Tiles in file order, the last ones padded to full size."""
    padding = [(0, -n % edge) for n, edge in zip(pixels.shape, tile, strict=False)]
    padded = np.pad(pixels, padding + [(0, 0)] * (pixels.ndim - 2), mode="edge")
    return [
        np.ascontiguousarray(padded[y : y + tile[0], x : x + tile[1]])
        for y in range(0, padded.shape[0], tile[0])
        for x in range(0, padded.shape[1], tile[1])
    ]


def paste(tiles, shape):
    across = -(-shape[1] // tiles[0].shape[1])
    rows = [np.hstack(tiles[start : start + across]) for start in range(0, len(tiles), across)]
    return np.vstack(rows)[: shape[0], : shape[1]]


def write_tiff(path, streams, shape, tile, photometric=YCBCR, tables=None, tags=None):
    """A TIFF of exactly these bytes, with any tile size. A `tile` of one number makes strips."""
    samples = shape[2] if len(shape) == 3 else 1
    lengths = [len(stream) for stream in streams]
    offsets = list(itertools.accumulate(lengths, initial=8))
    body = bytearray(b"".join(streams))
    fields = {256: [shape[1]], 257: [shape[0]], 258: [8] * samples, 259: [7], 277: [samples]}
    fields[262] = [photometric if samples > 1 else GREY]
    if isinstance(tile, int):
        fields |= {273: offsets[:-1], 278: [tile], 279: lengths}
    else:
        fields |= {322: [tile[1]], 323: [tile[0]], 324: offsets[:-1], 325: lengths}
    fields |= ({347: tables} if tables else {}) | (tags or {})
    entries = []
    for tag, values in sorted(fields.items()):
        if isinstance(values, list):
            kind, code = (3, "H") if tag in (258, 259, 262, 277, 339, 530) else (4, "I")
            data = struct.pack(f"<{len(values)}{code}", *values)
        elif isinstance(values, str):
            kind, values = 2, values.encode() + b"\0"
            data = values
        else:
            kind, data = 7, values
        if len(data) > 4:
            body += b"\0" * (len(body) % 2)
            body, data = body + data, struct.pack("<I", 8 + len(body))
        entries.append(struct.pack("<HHI4s", tag, kind, len(values), data))
    body += b"\0" * (len(body) % 2)
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    path.write_bytes(struct.pack("<2sHI", b"II", 42, 8 + len(body)) + body + directory)
    return path


def jpeg_tiff(path, shape=(200, 300, 3), tile=(64, 64), change=None, tags=None, **options):
    """A JPEG TIFF and its pixels. `change` may rewrite the list of streams before it is saved."""
    streams = [encode(part, **options) for part in cut(picture(*(*shape, 1)[:3]), tile)]
    pixels = paste([decode(stream) for stream in streams], shape)
    if change:
        change(streams)
    return write_tiff(path, streams, shape, tile, tags=tags), pixels


def pyramid(path, levels, mpp):
    """A lossless TIFF of these levels."""
    options = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for n, pixels in enumerate(levels):
            tiff.write(pixels, tile=(64, 64), subfiletype=int(n > 0), **options)
    return path


def patches_of(pixels, corners, size, background, y_axis=0):
    """Rectangles of an image that background surrounds, from their (x, y) and (width, height)."""
    margin = max(size) + int(np.abs(corners).max(initial=0))
    widths = [(margin * (axis - y_axis in (0, 1)),) * 2 for axis in range(pixels.ndim)]
    padded, before = np.pad(pixels, widths, constant_values=background), (slice(None),) * y_axis
    keys = [np.s_[y : y + size[1], x : x + size[0]] for x, y in np.add([(0, 0), *corners], margin)]
    return np.stack([padded[*before, *key] for key in keys])[1:]
