"""The interface that CUDA and OpenCL kernels share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.kernels.arguments import Values, bind, name_arguments
from gpuarrays.kernels.blocks import Operation
from gpuarrays.kernels.grid import Extent, Pace, Progress, Size, as_group, as_size, threads_of
from gpuarrays.kernels.parameters import Length, declare
from gpuarrays.kernels.program import Program
from gpuarrays.kernels.reports import DeviceReport, KernelReport
from gpuarrays.kernels.source import PathLike, gather
from gpuarrays.model import Device

SizeLike = int | str | Length | Sequence[int | str | Length]


class Kernel(ABC):
    """The interface of `CudaKernel` and `OpenCLKernel`.

    Making one reads its files, and needs no device. Each process compiles it when it first runs.
    It can be pickled, and threads may share it.

    Parameters
    ----------
    source
        Code, the path of a file, or a list of them to be joined.
    name
        The kernel function's name.
    parameters
        For each of its parameters, in order, a name and one of `ReadOnly`, `WriteOnly`,
        `ReadWrite`, `Length`, or the dtype of a scalar. The source has to agree.
    size
        The threads along x, y and z, as far as it has them. Each is a number, the name of an
        integer parameter, or a `Length`.
    group
        The threads of a CUDA block or an OpenCL work-group, along the same dimensions. `size` is
        rounded up to whole groups, so the kernel has to check its bounds. By default CUDA has
        groups of 256, and OpenCL has groups that divide `size`.
    macros
        Names and values, as ``-D`` defines them. A ``numpy.float32`` is a ``float`` literal.
    include_dirs
        Where to look for headers that are not beside the file that includes them.
    options
        Further options for the compiler.
    """

    _blocks: ClassVar[Device]
    """The kind of block that needs no detour to reach the kernel."""

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        name: str,
        parameters: Mapping[str, Any],
        *,
        size: SizeLike | None = None,
        group: int | Sequence[int] | None = None,
        macros: Mapping[str, Any] | None = None,
        include_dirs: PathLike | Sequence[PathLike] = (),
        options: Sequence[str] = (),
    ) -> None:
        self._parameters = declare(parameters)
        self._group = None if group is None else as_group(group)
        self._size = None if size is None else self._checked_size(size)
        text = gather(source, macros, include_dirs)
        self._program = Program.checked(text, name, self._parameters, options)

    @dataarrays.unwrapped
    def launch(
        self,
        *arguments: Any,
        size: SizeLike | None = None,
        time_limit: float | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Run the kernel now, and wait for it.

        Parameters
        ----------
        *arguments
            One for each parameter that is not a `Length`. Arrays are C-contiguous and of the
            declared dtype. Those on the kernel's device are used in place, and others are copied.
        size
            Takes the place of the kernel's own.
        time_limit
            Cuts the launch into slices, each sized from the time of the one before to take half
            of these seconds. The kernel sees the indices and sizes of the whole launch.
        progress
            Is called after each slice with the threads that are done, and their total. If it
            raises an error, the launch ends there. By itself it sets a limit of 0.25 seconds.

        Examples
        --------
        >>> kernel.launch(image, result, 2.0, time_limit=0.1, progress=print)
        """
        given = name_arguments(self._parameters, arguments)
        self._launch(given, self._checked_size(size), Pace.checked(time_limit, progress))

    @dataarrays.mapped
    def map_overlap(
        self,
        *images: Any,
        depth: int | Sequence[int] | Mapping[int, int],
        mode: str | Sequence[str] = "reflect",
        cval: float = 0,
        constants: Mapping[str, Any] | None = None,
        channels: int | None = None,
        time_limit: float | None = None,
    ) -> Any:
        """Run the kernel on each block with a halo round it, and trim the halo off again.

        The kernel writes one array, which becomes the result: a `WriteOnly` one of the padded
        block's shape, or a `ReadWrite` image. It gets copies, so no input is ever changed.

        Parameters
        ----------
        *images
            Dask, CuPy or NumPy arrays of one shape, for the arrays that the kernel reads and that
            are not in `constants`. The result has the kind and the chunks of the first.
        depth, mode, cval
            As in `gpuarrays.map_overlap`. A result must depend only on values within `depth`.
        constants
            By name, the scalars, and small `ReadOnly` arrays that every block gets whole.
        channels
            The length of the result's last axis. The images' last axis then always arrives whole.
        time_limit
            As in `launch`, for each block.

        Examples
        --------
        >>> edges = kernel.map_overlap(slide[0][..., 1], depth=1, constants={"gain": 2.0})
        """
        size, pace = self._checked_size(None), Pace.checked(time_limit, None)
        operation = Operation.checked(self, size, pace, len(images), constants, channels)
        return operation.over(images, depth, mode, cval)

    @abstractmethod
    def report(self) -> KernelReport:
        """Build the kernel in this process, and describe it and its device."""

    @staticmethod
    @abstractmethod
    def devices() -> list[DeviceReport]:
        """The devices on which this process can run such kernels."""

    @abstractmethod
    def _run(self, values: Values, threads: Extent, pace: Pace | None) -> None: ...

    def _launch(self, given: Values, size: Size, pace: Pace | None) -> None:
        values = bind(self._parameters, given)
        if all(threads := threads_of(size, values)):
            self._run(values, threads, pace)

    def _checked_size(self, size: SizeLike | None) -> Size:
        checked = self._size if size is None else as_size(size, self._parameters)
        if checked is None:
            raise ArgumentError("the kernel has no size=, which says how many threads to run")
        if self._group and len(self._group) != len(checked):
            raise ArgumentError(f"size={checked} and group={self._group} differ in dimensions")
        return checked

    def __dask_tokenize__(self) -> object:
        return type(self).__name__, repr((self._program, self._size, self._group))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._program.name}({', '.join(self._parameters)})>"
