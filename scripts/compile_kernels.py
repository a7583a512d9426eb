"""Compiles every kernel with NVRTC, as the library would. It needs no GPU. Warnings fail it."""

import itertools
import re
import sys
from pathlib import Path

from cuda.bindings import nvrtc

import gpuarrays
from gpuarrays.runtime.kernel import COMPILE_OPTIONS, aliases, full_text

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


def complaints(path: Path, architecture: str, types: tuple[str, ...]) -> str:
    source = aliases(types) + full_text(path)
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
        types = TYPES if re.search(r"\bIn\b[*>)]", full_text(path)) else [()]
        text = "".join(complaints(path, *one) for one in itertools.product(ARCHITECTURES, types))
        print(f"{path.relative_to(package)}: {text or 'ok'}")
        failed |= bool(text)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
