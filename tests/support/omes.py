"""Builds OME-TIFF files whose XML is spelt out, as writers other than tifffile spell it."""

import os
import re
import warnings
from collections import Counter

import numpy as np
import tifffile

import gpuarrays as ga
from gpuarrays.errors import GPUArraysError

NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
HEIGHT, WIDTH = 20, 30


def planes(*shape, dtype="u2", seed=0):
    return np.random.default_rng(seed).integers(1, 250, (*shape, HEIGHT, WIDTH)).astype(dtype)


def element(tag, inner="", **attributes):
    listed = "".join(
        f' {name}="{value}"' for name, value in attributes.items() if value is not None
    )
    return f"<{tag}{listed}>{inner}</{tag}>"


def entry(uuid=None, name=None, **attributes):
    """A TiffData element."""
    inner = element("UUID", f"urn:uuid:{uuid}", FileName=name) if uuid else ""
    return element("TiffData", inner, **attributes)


def image(inner="<TiffData/>", name=None, after="", ID=None, **attributes):
    sizes = {"SizeX": WIDTH, "SizeY": HEIGHT, "SizeC": 1, "SizeZ": 1, "SizeT": 1}
    attributes = {"DimensionOrder": "XYCZT", "Type": "uint16", **sizes, **attributes}
    return element("Image", element("Pixels", inner, **attributes) + after, Name=name, ID=ID)


def document(*parts, uuid=None):
    root = element("OME", "".join(parts), xmlns=NAMESPACE, UUID=uuid and f"urn:uuid:{uuid}")
    return f'<?xml version="1.0" encoding="UTF-8"?><!-- <Not> the root. -->{root}'


def write(path, text, pages, steps=(), **options):
    """`steps` are the downsamples of each page's SubIFDs."""
    text = text.encode() if isinstance(text, str) else text
    with tifffile.TiffWriter(path, ome=False, shaped=False) as tiff:
        for n, page in enumerate(pages):
            tiff.write(page, description=None if n else text, subifds=len(steps), **options)
            for step in steps:
                tiff.write(page[::step, ::step], subfiletype=1, **options)
    return path


def file_set(folder, pixels, companion=None, steps=(), **options):
    """A file for each channel of "czyx" pixels. With `companion`, only that file has the XML."""
    paths = [folder / f"s\xe9rie [c{c}].ome.tif" for c in range(len(pixels))]
    depth = pixels.shape[1]
    entries = [entry(f"c{c}", p.name, FirstC=c, PlaneCount=depth) for c, p in enumerate(paths)]
    whole = image("".join(entries), DimensionOrder="XYZCT", SizeC=len(paths), SizeZ=depth)
    stub = element("BinaryOnly", MetadataFile=companion, UUID="urn:uuid:meta")
    for c, path in enumerate(paths):
        text = document(stub if companion and companion != path.name else whole, uuid=f"c{c}")
        write(path, text, pixels[c], steps, **options)
    if companion and not (folder / companion).exists():
        (folder / companion).write_bytes(document(whole, uuid="meta").encode("utf-8-sig"))
    return paths


def fuzz(path, rounds=75):
    """Changes the numbers in a file's XML, its text or its directories, and reads what opens."""
    rng, sound, outcomes = np.random.default_rng(0), path.read_bytes(), Counter()
    with tifffile.TiffFile(path) as tiff:
        starts, text = [page.offset for page in tiff.pages], tiff.pages[0].tags[270]
    span = text.valueoffset, text.valueoffset + text.count
    numbers = [m.span() for m in re.compile(rb'(?<=[">;])[\d.]+').finditer(sound, *span)]
    for n in range(rounds):
        data = bytearray(sound)
        for _ in range(rng.integers(1, 4)):
            if n % 3 == 0:
                start, stop = numbers[rng.integers(len(numbers))]
                value = rng.choice(["0", "1", "2", "7", "-1", "9e9", "1e-300", "1e300", "9" * 12])
                data[start:stop] = value.encode()[: stop - start].ljust(stop - start)
            else:
                at = rng.integers(*span) if n % 3 == 1 else rng.choice(starts) + rng.integers(250)
                data[at % len(data)] = rng.integers(256)
        path.write_bytes(data)
        os.utime(path, ns=(n, n))
        try:
            with warnings.catch_warnings(action="ignore"):
                slide = ga.open(path, device="cpu")
            for level in range(len(slide)):
                slide.read_region((0, 0), (70, 70), level)
            dict(slide.associated)
            outcomes["read"] += 1
        except GPUArraysError as error:
            # A built-in error that was merely wrapped is a fault of ours if it arose in the XML.
            assert n % 3 == 2 or "is a damaged" not in str(error), error  # noqa: PT017
            outcomes["refused"] += 1
    assert outcomes["read"] > rounds / 4, outcomes
