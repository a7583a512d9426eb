"""Compiles every kernel with NVRTC, as the library would. It needs no GPU. Warnings fail it."""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
from cuda.bindings import nvrtc

import gpuarrays
from gpuarrays.pointwise import stand_in, terms
from gpuarrays.pointwise.code import Code
from gpuarrays.runtime.kernel import COMPILE_OPTIONS, Kernel, full_text

ARCHITECTURES = ("sm_75", "sm_90")
TYPES = (
    ("u1", "f4", "f4"),
    ("i2", "f8", "u1"),
    ("f4", "f4", "i8"),
    ("f8", "f8", "f8"),
    ("u8", "f8", "u4"),
)
"""For the sources that take type parameters."""
ALLOW_UNUSED = "--diag-suppress=177"  # No stage uses every constant in the shared headers.


def header(path: Path, types: tuple[str, ...]) -> str:
    """If the source takes a formula, it gets one with every ufunc that suits the type."""
    dtypes = tuple(map(np.dtype, types))
    if "STEPS" not in full_text(path):
        return Kernel(path, "", dtypes).header
    (term,) = stand_in(dtypes[0]).parts
    for name in (name for name, kinds in terms.KINDS.items() if dtypes[0].kind in kinds):
        ufunc = getattr(np, name)
        term = terms.astype(terms.call(ufunc, *[term, 1][: ufunc.nin]), dtypes[0])
    if "struct Unary" in full_text(path):
        term = terms.astype(term, dtypes[1])
    return Code([term], (1,)).kernel(path, "", *dtypes, COMBINE="add").header


def complaints(path: Path, architecture: str, types: tuple[str, ...]) -> str:
    source = header(path, types) + full_text(path)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), path.name.encode(), 0, [], [])
    options = [text.encode() for text in (*COMPILE_OPTIONS, ALLOW_UNUSED, f"-arch={architecture}")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.decode().strip("\0\n ") or ("" if status == 0 else repr(status))


def main() -> int:
    package = Path(gpuarrays.__file__).parent
    paths = sorted(package.rglob("*.cu"))
    failed = not paths
    for path in paths:
        types = TYPES if re.search(r"\bIn\b[*>)]|STEPS", full_text(path)) else [()]
        text = "".join(complaints(path, *one) for one in itertools.product(ARCHITECTURES, types))
        print(f"{path.relative_to(package)}: {text or 'ok'}")
        failed |= bool(text)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
