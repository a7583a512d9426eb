"""The files of a model, and what they declare. A task carries only their paths and checksums."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

import google_crc32c
import numpy as np

from gpuarrays._util.optional import require
from gpuarrays._util.process import per_process
from gpuarrays.errors import FileChangedError, ModelError, OpenError

_DTYPES = dict(enumerate("O f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8".split()))  # noqa: SIM905
"""By their numbers in ``TensorProto.DataType``."""


@dataclass(frozen=True)
class File:
    """Known by its content: checkpoints have one size, and each host's copy a time of its own."""

    path: str
    checksum: int

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Self:
        # Links stay unresolved, because external data lies beside the link in a download cache.
        place = Path(path).absolute()
        if place.exists() and not place.is_file():
            raise OpenError(f"{place} is not a file")
        try:
            with place.open("rb") as file:
                pieces = iter(partial(file.read, 1 << 20), b"")
                return cls(str(place), reduce(google_crc32c.extend, pieces, 0))
        except OSError as error:
            raise OpenError.wrap(error) from None

    def check(self) -> None:
        try:
            status = Path(self.path).stat()
        except OSError as error:
            raise OpenError.wrap(error) from None
        if not _is_current(self, (status.st_ino, status.st_size, status.st_ctime_ns)):
            raise FileChangedError(f"{self.path} has changed; make its Model again")


@per_process(256)
def _is_current(file: File, status: tuple[int, ...]) -> bool:
    """The file is read again only when its `status` changes."""
    return File.of(file.path) == file


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    dtype: np.dtype[Any]
    """`object` for what is not a tensor of NumPy's numbers."""
    shape: tuple[int | None, ...] | None
    """None stands for a length, or a number of axes, that the model leaves open."""

    def fits(self, shape: tuple[int, ...], first: int = 0) -> bool:
        """Whether the axes from `first` on may have these lengths."""
        if self.shape is None:
            return True
        pairs = zip(self.shape[first:], shape, strict=False)
        return len(self.shape) == first + len(shape) and all(n in (None, m) for n, m in pairs)

    @property
    def item_shape(self) -> tuple[int, ...] | None:
        """The shape after the batch axis, if all of it is declared."""
        if not self.shape or None in self.shape[1:]:
            return None
        return tuple(filter(None, self.shape[1:]))

    def __str__(self) -> str:
        lengths = "..." if self.shape is None else ", ".join(str(n or "?") for n in self.shape)
        return f"{self.name!r} of shape ({lengths})"


class Signature(NamedTuple):
    files: tuple[File, ...]
    """The model, and then its external data."""
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    weights: set[str]
    """An input of one of these names needs no value."""


def read_signature(path: str | os.PathLike[str]) -> Signature:
    """ONNX Runtime would have to build a session, and does not tell where external data is."""
    onnx, file = require("onnx", "onnx"), File.of(path)
    try:
        model = onnx.load(file.path, "protobuf", load_external_data=False)
    except require("google.protobuf.message", "protobuf").DecodeError as error:
        raise ModelError(f"{file.path} is not an ONNX model: {error}") from None
    graph, files = model.graph, [file]
    if not (graph.input and graph.output):
        raise ModelError(f"{file.path} is not an ONNX model with inputs and outputs")
    for name in sorted(set(_locations(model))):
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
            raise ModelError(f"{file.path} keeps weights in {name!r}, which is outside its folder")
        files.append(File.of(Path(file.path).parent / name))
    inputs, outputs = ({i.name: _port(i) for i in infos} for infos in (graph.input, graph.output))
    return Signature(tuple(files), inputs, outputs, {each.name for each in graph.initializer})


def _port(info: Any) -> Port:
    tensor = info.type.tensor_type
    # Some exporters write an open length as -1.
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    dtype = np.dtype(_DTYPES.get(tensor.elem_type, "O"))
    return Port(info.name, dtype, shape if tensor.HasField("shape") else None)


def _locations(message: Any) -> Iterator[str]:
    """Those of all external tensors, which attributes, subgraphs and functions may hold too."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (str(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(inner)
