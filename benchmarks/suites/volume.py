"""Times a MetaImage volume into GPU memory by each transport, against a plain read and copy."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuarrays as ga
from benchmarks.harness.processes import isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.timing import median_seconds
from gpuarrays.errors import DeviceError, TransportError

EDGE = 2048
_BUFFER_BYTES = 64 << 20


def write(header: Path, planes: int) -> int:
    """Returns the sum of the values. No two planes are the same."""
    plane, total = np.random.default_rng(0).integers(1 << 12, size=EDGE**2, dtype="u2"), 0
    with header.with_suffix(".raw").open("wb") as file:
        for z in range(planes):
            (plane + z).tofile(file)
            total += int(plane.sum()) + z * plane.size
    fields = {"NDims": 3, "DimSize": f"{EDGE} {EDGE} {planes}", "ElementType": "MET_USHORT"}
    fields["ElementDataFile"] = header.with_suffix(".raw").name
    header.write_text("".join(f"{key} = {value}\n" for key, value in fields.items()))
    return total


def plain(header: Path) -> Any:
    import cupy

    return cupy.asarray(np.fromfile(header.with_suffix(".raw"), "u2"))


def pinned(header: Path) -> Any:
    """The plain way at its best: no large host array, and copies from pinned memory."""
    import cupy
    import cupyx

    path, buffer = header.with_suffix(".raw"), cupyx.empty_pinned(_BUFFER_BYTES, "u1")
    out = cupy.empty(path.stat().st_size, "u1")
    with path.open("rb", buffering=0) as file:
        for start in range(0, out.size, _BUFFER_BYTES):
            count = file.readinto(buffer)
            out[start : start + count].set(buffer[:count])
    return out.view("u2")


def ours(header: Path, transport: Any) -> Any:
    return ga.open(header, device="cuda", transport=transport)[0].persist()


WAYS = {
    "NumPy, then cupy.asarray": plain,
    "One pinned buffer": pinned,
    **{f"gpuarrays, {name}": partial(ours, transport=name) for name in ("auto", "staged", "gds")},
}


def seconds(read: Callable[[Path], Any], header: Path, total: int) -> tuple[float, float]:
    """Cold, and warm."""
    import cupy

    def run() -> None:
        read(header)
        cupy.cuda.Device().synchronize()

    def drop() -> None:
        assert ga.filesystem.discard_page_cache(header.with_suffix(".raw"))

    assert int(read(header).sum()) == total
    return median_seconds(run, 2, drop, warm=True), median_seconds(run, 3, warm=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gigabytes", type=float, default=10, help="--scratch has to be on a disk")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    planes = math.ceil(options.gigabytes * 1e9 / (2 * EDGE**2))
    total = write(header := scratch / "volume.mhd", planes)
    for name, read in WAYS.items():
        figure = partial(Figure, "Reader", name, role="peer" if read in (plain, pinned) else "ours")
        try:
            times = isolated(seconds, read, header, total)
        except (ImportError, DeviceError, TransportError) as reason:
            yield figure("Cold", "GB/s", note="not run", reason=str(reason))
        else:
            for column, time in zip(("Cold", "Warm"), times, strict=True):
                yield figure(column, "GB/s", 2 * planes * EDGE**2 / time / 1e9)
