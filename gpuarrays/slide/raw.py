"""Files that have no header."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from gpuarrays import reader
from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import LevelSource, choose_chunks
from gpuarrays.graph.views import indexed
from gpuarrays.model import RawArray, Transport
from gpuarrays.slide.opening import settle_for
from gpuarrays.storage.location import key_of

_MOST_DIMENSIONS = 32


def from_raw(
    path: str | os.PathLike[str],
    shape: int | Sequence[int],
    dtype: DTypeLike,
    offset: int = 0,
    *,
    device: Literal["auto", "cuda", "cpu"] = "auto",
    transport: Transport = "auto",
    chunks: Any = "auto",
    storage_options: Mapping[str, Any] | None = None,
) -> da.Array:
    """A lazy array over the values in a file that has no header, or one to pass over.

    This reads no values. It starts no CUDA context and leaves no file open.

    Parameters
    ----------
    path
        A local file, or an fsspec URL. Workers have to see it at the same path.
    shape
        In C order: the last axis varies fastest. For Fortran order, give it reversed and take
        ``.T`` of the result.
    dtype
        A type of numbers or booleans, with the file's byte order, such as ``">u2"``.
    offset
        How many bytes come before the first value. Any that follow the last are ignored.
    device, transport, chunks, storage_options
        As in `gpuarrays.open`.

    Returns
    -------
    dask.array.Array
        Of CuPy blocks on "cuda" and NumPy blocks on "cpu", in this machine's byte order.

    Raises
    ------
    ArgumentError
        If `shape`, `dtype` or `offset` describes no array of numbers.
    FormatError
        If the file is too short for them.

    Examples
    --------
    >>> volume = ga.from_raw("volume.raw", (512, 2048, 2048), ">u2", offset=1024)
    >>> volume.max(axis=0).compute().shape
    (2048, 2048)
    """
    array = RawArray(_shape(shape), _dtype(dtype), _offset(offset))
    options = reader.Options(choice("transport", transport, ("auto", "gds", "staged")))
    file = replace(key_of(path, storage_options), zipped=False)
    settled, _ = settle_for(file, device, transport)
    (level,) = reader.layout_of(file, array).levels
    source = LevelSource(level.shape, level.dtype, settled, file, array, 0, options)
    if len(array.shape) > 1:
        return source.to_dask(choose_chunks(level, settled, chunks))
    if chunks is not None and not isinstance(chunks, str):
        chunks = (1, *chunks) if isinstance(chunks, tuple | list) else (1, chunks)
    # A level has two axes at least, so it holds a line of values as its only row.
    line = indexed(source, (0, range(array.shape[0])))
    return line.to_dask(choose_chunks(level, settled, chunks)[1:])


def _shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        lengths = ()
    if min(lengths, default=0) < 1 or len(lengths) > _MOST_DIMENSIONS:
        raise ArgumentError(
            f"shape must be 1 to {_MOST_DIMENSIONS} positive integers, not {shape!r}"
        )
    return lengths


def _dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] | None = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.kind not in "biufc":
        raise ArgumentError(f"dtype must be a type of numbers, such as '>u2', not {dtype!r}")
    return found


def _offset(offset: Any) -> int:
    if not isinstance(offset, int | np.integer) or offset < 0:
        raise ArgumentError(f"offset must be a count of bytes, not {offset!r}")
    return int(offset)
