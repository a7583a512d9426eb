"""Compiles every kernel with NVRTC, as the library would. It needs no GPU. Warnings fail it."""

import sys
from pathlib import Path

from cuda.bindings import nvrtc

import gpuarrays
from gpuarrays.runtime.kernel import COMPILE_OPTIONS, source_of

ARCHITECTURES = ("sm_75", "sm_90")
ALLOW_UNUSED = "--diag-suppress=177"  # No stage uses every constant in the shared headers.


def complaints(path: Path, architecture: str) -> str:
    _, program = nvrtc.nvrtcCreateProgram(source_of(path).encode(), path.name.encode(), 0, [], [])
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
        text = "".join(complaints(path, architecture) for architecture in ARCHITECTURES)
        print(f"{path.relative_to(package)}: {text or 'ok'}")
        failed |= bool(text)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
