"""A kernel as an operation on the blocks of one or more images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import dask.array as da
import numpy as np
from dask.base import tokenize

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil
from gpuarrays.graph.arguments import as_array, as_integer
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.overlap import Padding
from gpuarrays.kernels.arguments import Values, check_dtype, typed
from gpuarrays.kernels.grid import Pace, Size
from gpuarrays.kernels.parameters import Array, Length, Parameter, arrays_among
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import compact, device_of, meta_for, module_of, to_device, to_host
from gpuarrays.workers.warn import fall_back

if TYPE_CHECKING:
    from gpuarrays.kernels.kernel import Kernel

_COPIES = 3
"""Of each array: padding or trimming holds two, and OpenCL may put a third on the same GPU."""


@dataclass(frozen=True)
class Operation:
    kernel: "Kernel"
    size: Size
    pace: Pace | None
    images: dict[str, Array]
    constants: Values
    output: str
    channels: int | None

    @classmethod
    def checked(
        cls,
        kernel: "Kernel",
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
        first, *others = arrays = [as_array(image) for image in images]
        self._check(arrays)
        padding, *_ = [Padding.checked(array, depth, mode, cval) for array in arrays]
        whole, shape = padding.whole_axes(first), first.shape
        if self.channels:
            if padding.depth[-1]:
                raise ArgumentError("with channels=, the depth of the last axis must be 0")
            whole, shape = tuple(sorted({*whole, first.ndim - 1})), (*shape[:-1], self.channels)
        result_bytes = -(-self.dtype.itemsize * shape[-1] // max(1, first.shape[-1]))
        size = _COPIES * (sum(array.itemsize for array in arrays) + result_bytes)
        function = _OnWindows(self, padding, whole)
        stencil = Stencil(function, self.dtype, padding.depth, size, padding.wraps, whole)
        if not others:
            return apply_stencil(stencil, first, Region.whole(shape))
        if isinstance(first, da.Array):
            return _over_several(stencil, function, arrays, shape)
        moved = (to_device(other, device_of(first)) for other in others)
        return function.several(Region.whole(shape), first, *moved)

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

    def __call__(self, blocks: Sequence[Block]) -> Block:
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


@dataclass(frozen=True)
class _OnWindows:
    operation: Operation
    padding: Padding
    whole: tuple[int, ...]

    def __call__(self, window: Block, place: Region) -> Block:
        return self.several(place, window)

    def several(self, place: Region, *windows: Block) -> Block:
        if not (place.size and windows[0].size):
            return module_of(windows[0]).zeros(place.shape, self.operation.dtype)
        wide = place
        for axis in self.whole:
            wide = wide.replace(axis, range(windows[0].shape[axis]))
        result = self.operation([self.padding.around(window, wide) for window in windows])
        return compact(self.padding.trim(result)[place.within(wide)])


def _over_several(
    stencil: Stencil, function: _OnWindows, arrays: Sequence[da.Array], shape: tuple[int, ...]
) -> da.Array:
    """A stencil has one source. Here each task reads its window of every image."""
    first, name = arrays[0], f"kernel-{tokenize(stencil, *arrays)}"
    chunks = tuple(
        (shape[axis],) if axis in stencil.whole else sizes
        for axis, sizes in enumerate(first.chunks)
    )
    inputs, tasks = Inputs(name, arrays), {}
    for index, region in Region.grid(chunks).items():
        window, place = stencil.window(region, first.shape)
        run = partial(function.several, place)
        tasks[(name, *index)] = inputs.task(run, window, stencil.bytes_per_value)
    meta = meta_for(device_of(first._meta), first.ndim, stencil.dtype)
    return da.Array(inputs.graph(tasks), name, chunks, meta=meta)
