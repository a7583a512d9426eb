"""Times random 256 px patches from the scanner slide, beside cuCIM and nvTIFF."""

import argparse
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.ours import open_on
from benchmarks.harness.processes import attempt, isolated
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import (
    Box,
    Result,
    best_seconds,
    largest_difference,
    median_seconds,
)
from benchmarks.peers import host, nvtiff

EDGE = 256
_CHECKED = 256
"""So many of a peer's patches are compared, and a whole batch of ours."""


def _locations(mosaic: Mosaic, count: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(0, mosaic.size - 2 * EDGE, (count, 2))


def boxes_of(mosaic: Mosaic, count: int) -> list[Box]:
    return [(x, y, EDGE, EDGE) for x, y in _locations(mosaic, count).tolist()]


def _difference(mosaic: Mosaic, locations: Any, patches: Any, scale: int = 1) -> int:
    worst, edge = 0, scale * EDGE
    for (x, y), patch in zip(locations, patches, strict=False):
        expected = mosaic.expected(range(y, y + edge), range(x, x + edge)).astype(np.int16)
        if scale > 1:
            expected = np.rint(expected.reshape(EDGE, scale, EDGE, scale, 3).mean(axis=(1, 3)))
        worst = max(worst, int(abs(np.asarray(patch) - expected).max()))
    return worst


def ours(way: str, device: str, mosaic: Mosaic, batch: int, batches: int) -> Result:
    """Patches a second, as for the peers."""
    slide, places = open_on(device, mosaic), _locations(mosaic, batch * batches)
    scale = 2 if way == "halved" else 1
    mpp = scale * slide.mpp[0] if scale > 1 else None
    loader = slide.patches(EDGE, batch, locations=places, mpp=mpp)

    def pixels() -> Iterable[Any]:
        if way == "calls":
            return (slide.read_patches(part, EDGE) for part in np.split(places, batches))
        source = ga.interop.torch.PatchDataset(loader) if way == "torch" else loader
        return (each.pixels for each in source)

    seconds = median_seconds(lambda: deque(pixels(), 0), 3)
    first = next(iter(pixels()))
    first = first.cpu() if way == "torch" else ga.to_numpy(first)
    return Result(
        len(places) / seconds, _difference(mosaic, places[: batch // scale**3], first, scale)
    )


def cucim_batched(mosaic: Mosaic, batch: int, batches: int) -> Result:
    from cucim import CuImage

    places = _locations(mosaic, batch * batches).tolist()
    read = partial(CuImage(str(mosaic.path)).read_region, places, (EDGE, EDGE), 0)
    ways = [partial(read, batch_size=n, num_workers=CPU_COUNT) for n in (_CHECKED, batch)]
    seconds = best_seconds([lambda way=way: deque(way(), 0) for way in ways], 3)
    first = np.asarray(next(iter(ways[0]())))
    return Result(len(places) / seconds, _difference(mosaic, places, first))


def cucim_processes(mosaic: Mosaic, batch: int, batches: int) -> Result:
    """The patches stay in the processes that read them."""
    boxes = boxes_of(mosaic, batch * batches)
    seconds, first = host.cucim_patches(mosaic, boxes, _CHECKED)
    return Result(len(boxes) / seconds, largest_difference(mosaic, boxes, first))


def nvtiff_batched(mosaic: Mosaic, batch: int, batches: int) -> Result:
    return nvtiff.patches(mosaic, boxes_of(mosaic, batch * batches))


READERS: dict[str, tuple[str, Callable[[Mosaic, int, int], Result], int]] = {
    "calls": ("`read_patches`, GPU", partial(ours, "calls", "cuda"), 1),
    "loader": ("`patches`, GPU", partial(ours, "loader", "cuda"), 1),
    "torch": ("`PatchDataset`, GPU", partial(ours, "torch", "cuda"), 1),
    "halved": ("`patches` at twice the mpp, GPU", partial(ours, "halved", "cuda"), 2),
    "cpu": ("`patches`, CPU", partial(ours, "loader", "cpu"), 8),
    "nvtiff": ("nvTIFF", nvtiff_batched, 8),
    "cucim": (f"cuCIM, batched on {CPU_COUNT} threads", cucim_batched, 8),
    "processes": (f"cuCIM, {CPU_COUNT} processes", cucim_processes, 4),
}
"""The last number divides the count of batches, so that slow readers take no longer."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440)
    add = parser.add_argument
    add("--batch", type=int, default=2048)
    add("--batches", type=int, default=32)
    add("--readers", nargs="*", choices=READERS, default=list(READERS))


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    mosaic = slides.from_arguments(options, scratch)["scanner"]
    for name, measure, fewer in map(READERS.get, options.readers):
        role = "peer" if name.startswith(("cuCIM", "nvTIFF")) else "ours"
        batches = max(1, options.batches // fewer)
        figure = Figure("Reader", name, "Rate", "patches/s", role=role)
        yield attempt(figure, partial(isolated, measure, mosaic, options.batch, batches))
