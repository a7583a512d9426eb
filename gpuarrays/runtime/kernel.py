"""CUDA kernels that live in ``.cu`` files and are compiled on first use."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.model import Block
from gpuarrays.runtime.arrays import address_of
from gpuarrays.runtime.process import per_process

COMPILE_OPTIONS = ("--std=c++17",)
THREADS = 128
"""Threads in a block, for every kernel. ``THREADS`` in ``kernel.cuh`` is the same number."""

_INCLUDE = re.compile(r'^#include "(.+)"$|^#pragma once$', re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    """A ``__global__`` function whose one parameter is a struct of 64-bit fields."""

    path: Path
    name: str

    def __call__(self, grid: tuple[int, ...], *fields: int | Block) -> None:
        """Launch on the current stream. An array among the `fields` passes its address."""
        words = np.array([f if isinstance(f, int) else address_of(f) for f in fields], np.int64)
        self._launch(grid, words.view([("fields", np.int64, len(words))]))

    def _launch(self, grid: tuple[int, ...], struct: Any) -> None:
        _compiled(self)(grid, (THREADS,), (struct,))


def source_of(path: Path, seen: set[Path] | None = None) -> str:
    """A file's text with its headers pasted in. CuPy's disk cache would miss a changed header."""
    seen = set() if seen is None else seen

    def paste(match: re.Match[str]) -> str:
        if not match[1] or (header := (path.parent / match[1]).resolve()) in seen:
            return ""
        seen.add(header)
        return source_of(header, seen)

    return _INCLUDE.sub(paste, path.read_text())


@per_process()
def _compiled(kernel: Kernel) -> Any:
    import cupy

    function = cupy.RawKernel(source_of(kernel.path), kernel.name, COMPILE_OPTIONS)
    function.compile()
    return function
