"""A kernel as an operation on the blocks of one or more images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import dask.array as da
import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_array, as_integer
from gpuarrays.graph.overlap import Channels, Layout
from gpuarrays.kernels.arguments import Values, check_dtype, typed
from gpuarrays.kernels.grid import Pace, Size
from gpuarrays.kernels.parameters import Array, Length, Parameter, arrays_among
from gpuarrays.model import Block, Device
from gpuarrays.runtime.arrays import device_of, module_of, to_host
from gpuarrays.workers.warn import fall_back

_COPIES = 3
"""Of each array: padding or trimming holds two, and OpenCL may put a third on the same GPU."""


class Launcher(Protocol):
    """What an operation uses of a kernel."""

    _parameters: dict[str, Parameter]

    @property
    def _blocks(self) -> Device: ...
    def _launch(self, given: Values, size: Size, pace: Pace | None) -> None: ...


@dataclass(frozen=True)
class Operation:
    kernel: Launcher
    size: Size
    pace: Pace | None
    images: dict[str, Array]
    constants: Values
    output: str
    channels: int | None

    @classmethod
    def checked(
        cls,
        kernel: Launcher,
        size: Size,
        pace: Pace | None,
        count: int,
        constants: Any,
        channels: Any,
    ) -> Self:
        """Give each parameter its part, for `count` images."""
        parameters = kernel._parameters
        arrays = arrays_among(parameters)
        if len(written := [name for name, each in arrays.items() if each.writes]) != 1:
            raise ArgumentError(f"map_overlap needs a kernel that writes one array, not {written}")
        constants = _constants(parameters, {} if constants is None else constants)
        images = {name: a for name, a in arrays.items() if a.reads and name not in constants}
        if count != len(images) or not count:
            raise ArgumentError(
                f"{count} images were given for the arrays {list(images)}; there must be at least "
                "one, and a table goes in constants="
            )
        if channels is not None:
            channels = as_integer("channels", channels, 1)
            if written[0] in images:
                raise ArgumentError("channels= needs a WriteOnly parameter for the result")
        return cls(kernel, size, pace, images, constants, written[0], channels)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.kernel._parameters[self.output].dtype

    def over(self, images: Sequence[Any], depth: Any, mode: Any, cval: Any) -> Any:
        arrays = [as_array(image) for image in images]
        self._check(arrays)
        given = output = Channels()
        if self.channels:
            given, output = Channels(after=arrays[0].shape[-1:]), Channels(after=(self.channels,))
            plain = Layout.checked(arrays, [Channels()] * len(arrays), depth, mode, cval)
            if plain.halo.depth[-1]:
                raise ArgumentError("with channels=, the depth of the last axis must be 0")
        layout = Layout.checked(arrays, [given] * len(arrays), depth, mode, cval)
        copies = _COPIES * (len(arrays) + 1)
        return layout.apply(self, arrays, output, self.dtype, copies, owns_result=True)

    def _check(self, arrays: Sequence[Any]) -> None:
        first = arrays[0]
        if not first.ndim:
            raise ArgumentError("expected an array of at least one dimension")
        for (name, parameter), array in zip(self.images.items(), arrays, strict=True):
            check_dtype(name, parameter, array)
            if array.shape != first.shape:
                raise ArgumentError(
                    f"{name} has the shape {array.shape}, and the first image {first.shape}; "
                    "a table goes in constants="
                )
            if isinstance(array, da.Array) != isinstance(first, da.Array):
                raise ArgumentError("the images must be all lazy, or none; use dask's from_array")
        shapes = dict.fromkeys([*self.images, self.output], first.shape)
        shapes |= {name: value.shape for name, value in self.constants.items()}
        for each in (*self.kernel._parameters.values(), *self.size):
            if isinstance(each, Length):
                each.of(shapes)

    def __call__(self, *blocks: Block) -> Block:
        first = blocks[0]
        if device_of(first) != self.kernel._blocks:
            kind = module_of(first).__name__
            fall_back("device", f"{self.kernel} copies each {kind} block there and back")
        given = self.constants | dict(zip(self.images, blocks, strict=True))
        if self.output not in given:
            shape = (*first.shape[:-1], self.channels or first.shape[-1])
            given[self.output] = module_of(first).zeros(shape, self.dtype)
        self.kernel._launch(given, self.size, self.pace)
        return given[self.output]


def _constants(parameters: Mapping[str, Parameter], given: Any) -> Values:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"constants must map names to values, not {type(given).__name__}")
    open_to = {
        name: each
        for name, each in parameters.items()
        if not (isinstance(each, Length) or (isinstance(each, Array) and each.writes))
    }
    if unknown := [name for name in given if name not in open_to]:
        raise ArgumentError(f"constants has {unknown}, but can only have {list(open_to)}")
    constants = {}
    for name, each in open_to.items():
        if name not in given:
            if not isinstance(each, Array):
                raise ArgumentError(f"constants lacks the scalar {name}")
        elif isinstance(given[name], da.Array):
            raise ArgumentError(f"{name} is lazy, and every block would compute it; do that first")
        elif isinstance(each, Array):
            check_dtype(name, each, table := as_array(given[name]))
            constants[name] = to_host(table).copy()
        else:
            constants[name] = typed(name, each.dtype, given[name])
    return constants
