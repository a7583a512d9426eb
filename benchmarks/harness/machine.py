"""The hardware, the versions and the commit that a run had."""

import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

from dask.system import CPU_COUNT

import gpuarrays as ga
from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu

_PACKAGES = re.compile(
    r"(cupy|kvikio|cucim|nvidia-(nvtiff|nvjpeg2k|nvimgcodec|libnvcomp))(-cu\w+)?"
    r"|dask|numpy|scipy|pyvips(-binary)?|openslide-python|tensorstore|tifffile|(ngff-|ome-)?zarr"
)


def hardware() -> dict[str, str]:
    """It starts no CUDA context."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "GPU": "none" if why_no_gpu() else _gpu(),
        "CPU": f"{CPU_COUNT} cores of {model[1] if model else platform.machine()}",
    }


def versions() -> dict[str, str]:
    found = {"gpuarrays": ga.__version__, "Python": platform.python_version()}
    for package in metadata.distributions():
        if _PACKAGES.fullmatch(name := (package.name or "").lower().replace("_", "-")):
            found.setdefault(name, package.version)
    return found


def commit() -> str:
    """That of the package's checkout, with "-dirty" if the package has been changed since."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", Path(ga.__file__).parent, *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        return git("rev-parse", "--short", "HEAD") + "-dirty" * bool(git("status", "-s", "."))
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _gpu() -> str:
    import pynvml

    gpu = visible_gpus()[0]
    pynvml.nvmlInit()
    driver = pynvml.nvmlSystemGetDriverVersion()
    pynvml.nvmlShutdown()
    return f"{gpu.name}, {gpu.memory / 2**30:.0f} GiB, driver {driver}"
