"""Random arrays, in each form that an operation takes."""

from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import tifffile
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.support import files

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
ALL_MODES = [*MODES, "grid-wrap", "grid-mirror", "grid-constant"]


@dataclass(frozen=True)
class Case:
    shape: tuple
    chunks: tuple
    dtype: str
    seed: int = 0

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def values(self):
        rng, dtype = np.random.default_rng(self.seed), np.dtype(self.dtype)
        if dtype.kind == "b":
            return rng.random(self.shape) < rng.choice([0.3, 0.55, 0.85])
        if dtype.kind in "iu":
            low, high = max(np.iinfo(dtype).min, -(10**5)), min(np.iinfo(dtype).max, 10**5)
            return rng.integers(low, high, self.shape, dtype, endpoint=True)
        real, imaginary = rng.normal(30, 100, (2, *self.shape))
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


@st.composite
def cases(draw, dtypes, ndims=(2, 3), least=1):
    ndim = draw(st.sampled_from(ndims))
    shape = tuple(draw(st.integers(least, {1: 60, 2: 30, 3: 9}.get(ndim, 4))) for _ in range(ndim))
    cuts = [draw(st.sets(st.integers(0, n), max_size=max(1, 5 - ndim))) for n in shape]
    edges = (sorted(own | {0, n}) for own, n in zip(cuts, shape, strict=True))
    chunks = tuple(tuple(np.diff(own).tolist()) for own in edges)
    return Case(shape, chunks, draw(st.sampled_from(dtypes)), draw(st.integers(0, 99)))


def one_or_each(values, count):
    return values | st.tuples(*[values] * count)


def axes_of(ndim):
    """Some of the axes, in any order."""
    return st.lists(st.integers(0, ndim - 1), min_size=1, unique=True).map(tuple)


def from_file(backend, folder, values, chunks):
    stored = values.astype("u1") if values.dtype == bool else values
    path, axes = files.fresh(folder), "TCZYX"[-values.ndim :]
    options = {"tile": (16, 16), "photometric": "minisblack", "metadata": {"axes": axes}}
    tifffile.imwrite(path, stored, **options)
    level = backend.open(path)[0]
    if level.shape != values.shape:  # Leading axes of length 1 are not kept.
        return da.from_array(backend.xp.asarray(values), chunks)
    level = backend.open(path, chunks=chunks)[0]
    return level > 0 if values.dtype == bool else level


def forms(backend, folder, values, chunks):
    """From a file if TIFF holds the values, in blocks, and eager."""
    eager = backend.xp.array(values)
    if values.dtype.kind != "c" and values.ndim > 1:
        yield from_file(backend, folder, values, chunks)
    yield da.from_array(eager, chunks, name=False)
    yield eager
    np.testing.assert_array_equal(backend.host(eager), values, "the input was changed")


def check(backend, found, expected, like, atol=0, rtol=0):
    """`found` is the kind of array that `like` is, and holds what it declares."""
    assert isinstance(found, da.Array) == isinstance(like, da.Array)
    assert (found.shape, found.dtype) == (np.shape(expected), expected.dtype)
    assert_allclose(backend.host(found), expected, atol=atol, rtol=rtol, strict=True)


def blocks_of(size):
    return dask.config.set({"gpuarrays.block-size": {"cpu": size, "cuda": size}})


def tasks_in(array):
    """How many tasks a scheduler gets."""
    (optimised,) = dask.optimize(array)
    return sum(type(task).__name__ != "Alias" for task in optimised.dask.values())


def counting(array):
    """The array behind a function that counts the blocks it is called with."""
    calls = []

    def note(block):
        calls.append(block.shape)
        return block

    return array.map_blocks(note, meta=array._meta, name=f"note-{id(calls)}"), calls


def nearest(values, shape):
    """An array on another grid over the same extent: the value under each pixel's centre."""
    pairs = zip(values.shape, shape, strict=True)
    return values[np.ix_(*((np.arange(0.5, n) * m // n).astype(int) for m, n in pairs))]
