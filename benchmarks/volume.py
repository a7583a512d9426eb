"""Times a MetaImage volume into GPU memory by each transport, against a plain read and copy."""

import argparse
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuarrays as ga
from benchmarks.timing import isolated, median_seconds, row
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


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.volume", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--scratch", type=Path, help="where on a disk to make the volume")
    options = parser.parse_args()

    planes = math.ceil(options.gigabytes * 1e9 / (2 * EDGE**2))
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        total = write(header := Path(scratch, "volume.mhd"), planes)
        row(["Reader", "Cold, GB/s", "Warm, GB/s"], header=True)
        for name, read in WAYS.items():
            try:
                times = isolated(seconds, read, header, total)
            except (ImportError, DeviceError, TransportError) as reason:
                row([name, f"not run: {reason}", ""])
            else:
                row([name, *(f"{2 * planes * EDGE**2 / time / 1e9:.3g}" for time in times)])


if __name__ == "__main__":
    main()
