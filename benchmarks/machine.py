"""The hardware and the versions that a run had."""

import platform
import re
from importlib import metadata
from pathlib import Path

from dask.system import CPU_COUNT

import gpuarrays as ga
from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu

_PACKAGES = re.compile(
    r"(cupy|kvikio|cucim|nvidia-nvtiff)(-cu\w+)?|dask|numpy|scipy|pyvips(-binary)?"
)


def describe() -> dict[str, str]:
    """It starts no CUDA context."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"gpuarrays": ga.__version__, "Python": platform.python_version()}
    for package in metadata.distributions():
        if _PACKAGES.fullmatch(name := (package.name or "").lower().replace("_", "-")):
            versions.setdefault(name, package.version)
    return {
        "GPU": why_no_gpu() or _gpu(),
        "CPU": f"{CPU_COUNT} cores of {model[1] if model else platform.machine()}",
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }


def _gpu() -> str:
    import pynvml

    gpu = visible_gpus()[0]
    pynvml.nvmlInit()
    driver = pynvml.nvmlSystemGetDriverVersion()
    pynvml.nvmlShutdown()
    return f"{gpu.name}, {gpu.memory / 2**30:.0f} GiB, driver {driver}"
