"""``gpuarrays doctor``."""

import importlib.metadata
import platform
from typing import Annotated

import typer
from dask.utils import format_bytes

from gpuarrays.cli.output import print_fields

_PACKAGES = ("gpuarrays", "dask", "tifffile", "imagecodecs", "zarr", "cupy", "kvikio")


def doctor(
    file: Annotated[str | None, typer.Argument(help="A slide whose route to show.")] = None,
) -> None:
    """Say which device and transport reads take on this machine, and why."""
    from gpuarrays import reader
    from gpuarrays.codecs.jpeg import libtiff
    from gpuarrays.model import Device
    from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu
    from gpuarrays.runtime.memory import device_budget
    from gpuarrays.storage import gds
    from gpuarrays.storage.location import key_of
    from gpuarrays.workers.target import block_size

    device: Device = "cpu" if (no_gpu := why_no_gpu()) else "cuda"
    fields = {"versions": _versions(), "device": f"cpu, because {no_gpu}" if no_gpu else device}
    if device == "cuda":
        fields |= {f"GPU {g.id}": f"{g.name}, {format_bytes(g.memory)}" for g in visible_gpus()}
        fields["device budget"] = format_bytes(device_budget())
    fields["JPEG on CPU"] = f"slow, because {off}" if (off := libtiff.why_off()) else "libtiff"
    fields["block size"] = format_bytes(block_size(device))

    key = key_of(file) if file else None
    levels = reader.layout_of(key, 0).levels if key else ()
    if reason := reader.why_gds_off(key, levels[0]) if key else gds.why_off():
        fields["GDS"] = f"off: {reason}"
    else:
        fields["GDS"] = "on" if key else "on for this host; name a file to try its file system"
    if key:
        for level in levels:
            fields[level.name] = f"{level.codec}: {reader.describe_route(key, level, device)}"
    elif reason:
        fields["reads"] = "host preads" if no_gpu else "pinned staging"
    print_fields(fields)


def _versions() -> str:
    found = {
        f"{package.name} {package.version}"
        for package in importlib.metadata.distributions()
        if package.name.partition("-")[0] in _PACKAGES
    }
    return ", ".join([f"Python {platform.python_version()}", *sorted(found)])
