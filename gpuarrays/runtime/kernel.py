"""CUDA kernels that live in ``.cu`` files and are compiled on first use."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuarrays._util.process import per_process
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import address_of, device_of
from gpuarrays.runtime.gpus import load_cupy

COMPILE_OPTIONS = ("--std=c++17",)
THREADS = 128
"""Threads in a block, for every kernel. ``THREADS`` in ``kernel.cuh`` is the same number."""
WARP = 32

_INCLUDE = re.compile(r'^#include "(.+)"$|^#pragma once$', re.MULTILINE)
_TYPE_NAMES = ("In", "Real", "Out")
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_C_TYPES = (
    {np.dtype(f"i{size}"): f"signed {name}" for size, name in _INTEGERS.items()}
    | {np.dtype(f"u{size}"): f"unsigned {name}" for size, name in _INTEGERS.items()}
    | {np.dtype("f4"): "float", np.dtype("f8"): "double"}
)


@dataclass(frozen=True)
class Kernel:
    """A ``__global__`` function whose one parameter is a struct of 64-bit fields."""

    path: Path
    name: str
    types: tuple[np.dtype[Any], ...] = ()
    """What the source means by ``In``, ``Real`` and ``Out``. Each choice is compiled once."""
    prelude: str = ""
    """Generated code that goes before the source."""

    @staticmethod
    def takes(block: Block) -> bool:
        """Whether an operation on this block goes to the kernels, and not to NumPy or SciPy."""
        return device_of(block) == "cuda"

    @staticmethod
    def stores(dtype: np.dtype[Any]) -> bool:
        return dtype in _C_TYPES

    @property
    def header(self) -> str:
        """The lines that go before the source."""
        pairs = zip(_TYPE_NAMES, self.types, strict=False)
        return "".join(f"using {name} = {c_type(dtype)};\n" for name, dtype in pairs) + self.prelude

    def __call__(self, grid: tuple[int, ...], *fields: int | Block) -> None:
        """Launch on the current stream. An array among the `fields` passes its address."""
        self.launch(grid, struct_of(fields))

    def launch(self, grid: tuple[int, ...], struct: NDArray[np.void]) -> None:
        """The same with the result of `struct_of`, which several kernels may share."""
        _raw_kernel(self)(grid, (THREADS,), (struct,))


def struct_of(fields: Sequence[int | Block]) -> NDArray[np.void]:
    """It holds only the addresses of arrays, so the caller has to keep those alive."""
    words = np.array([f if isinstance(f, int) else address_of(f) for f in fields], np.int64)
    return words.view(f"V{words.nbytes}")


def word_of(number: float | np.generic, dtype: DTypeLike = float) -> int:
    """A number's bits as a field of a kernel's parameter."""
    return int.from_bytes(np.array(number, dtype).tobytes(), "little", signed=True)


def c_type(dtype: np.dtype[Any]) -> str:
    return _C_TYPES[dtype]


def full_text(path: Path, seen: set[Path] | None = None) -> str:
    """A file's text with its headers pasted in. CuPy's disk cache would miss a changed header."""
    seen = set() if seen is None else seen

    def paste(match: re.Match[str]) -> str:
        if not match[1] or (header := (path.parent / match[1]).resolve()) in seen:
            return ""
        seen.add(header)
        return full_text(header, seen)

    return _INCLUDE.sub(paste, path.read_text())


@per_process()
def _raw_kernel(kernel: Kernel) -> Any:
    source = kernel.header + full_text(kernel.path)
    return load_cupy().RawKernel(source, kernel.name, COMPILE_OPTIONS)


def compile_together(kernels: tuple[Kernel, ...], block: Block) -> None:
    """Compile kernels side by side for a block's GPU. Otherwise each waits for its first launch."""
    if device_of(block) == "cuda":
        _compile_for(kernels, block.device.id)


@per_process()
def _compile_for(kernels: tuple[Kernel, ...], device_id: int) -> None:
    def compile_one(kernel: Kernel) -> None:
        with load_cupy().cuda.Device(device_id):
            _raw_kernel(kernel).compile()

    with ThreadPoolExecutor(len(kernels)) as pool:
        list(pool.map(compile_one, kernels))
