"""What the tests of raw volumes share."""

import random
import re
import warnings
from collections import Counter

import numpy as np

import gpuarrays as ga
from gpuarrays.errors import GPUArraysError
from gpuarrays.slide.slide import pyramid_of
from tests.support.files import fresh

VARIATIONS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "upper": bytes.upper,
    "lower": bytes.lower,
    "a blank first line": lambda text: b"\n" + text,
    "indents": lambda text: re.sub(rb"(?m)^(.+)", rb"  \1 \t", text),
    "comments": lambda text: text.replace(b"\n", b"\n# 5 \xb5m, by Ren\xe9e\n", 2),
}
"""Ways to write the same header."""

MISTAKES = {
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n\n"),
    "lines of spaces": lambda text: text.replace(b"\n", b"\n \t\r\n"),
    "decimal commas": lambda text: text.replace(b"0.", b"0,").replace(b"2.5", b"2,5"),
    "stray bytes": lambda text: re.sub(rb"(?<=[^\n])\n", b"\xff\xa0\n", text),
}
"""Ways that the formats do not allow. Each is refused wherever reading on would need a guess."""

_WORDS = b"0 -1 1 3 99999999999 1e400 nan 2147483648 none LIST LOCAL %d . ../x : = := ( ) ,".split()


def values(shape, dtype="<i2"):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    real, imaginary = rng.normal(size=(2, *shape))
    return {"b": real > 0, "f": real, "c": real + 1j * imaginary}[dtype.kind].astype(dtype)


def assert_same(found, expected):
    native = expected.astype(expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(found, native, strict=True)


def pixels(path, **options):
    return ga.open(path, device="cpu", **options)[0].compute(scheduler="sync")


def place_of(path):
    """The origin of each axis, and whether the position is in directions or is left out."""
    layout = pyramid_of(ga.open(path, device="cpu")).source(0).layout
    origins = {axis: at.origin for axis, at in layout.description.calibrations.items()}
    is_turned = any(
        each.vector[n] < 1 for n, each in enumerate(layout.description.directions.values())
    )
    return origins, is_turned or any("position" in phrase for phrase in layout.unread)


def fuzz(folder, whole, header_size, rounds):
    """Each damaged copy either reads, or raises an error of ours that names it."""
    rng, outcomes = random.Random(0), Counter()
    for _ in range(rounds):
        pieces = re.split(rb"(\W)", whole[:header_size])
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([n for n, piece in enumerate(pieces) if piece])
            options = rng.choice(_WORDS), rng.choice(pieces), rng.randbytes(1), pieces[at] * 2, b""
            pieces[at] = rng.choice(options)
        data = b"".join(pieces) + whole[header_size:]
        (path := fresh(folder)).write_bytes(data[: rng.randrange(8 * len(data))])
        try:
            with warnings.catch_warnings(action="ignore"):  # NumPy's, about odd literals.
                pyramid_of(ga.open(path, device="cpu")).source(0)[()]
            outcome = "read"
        except GPUArraysError as error:
            outcome = str(error)
        assert outcome == "read" or path.name in outcome
        # Only a library's parser may fail in ways that are not foreseen.
        assert not re.search("damaged (NRRD|MetaImage) file", outcome)
        outcomes[outcome == "read"] += 1
    assert outcomes[True]
    assert outcomes[False]


def point_of(slide, index, level=0):
    """Where gpuarrays puts a voxel in space. Both are in the order z, y, x."""
    held = pyramid_of(slide)
    description, factors = held.description, dict(zip(held.axes, held.factors[level], strict=True))
    placed = [description.calibrations[a].coarser(factors[a]) for a in "zyx" if a in held.axes]
    own = np.array([at.origin + n * at.step for at, n in zip(placed, index, strict=True)])
    if not (directions := [*description.directions.values()]):
        assert not description.has_direction
        return own
    return own @ [each.vector for each in directions] + directions[0].offset
