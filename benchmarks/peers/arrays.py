"""tifffile and TensorStore, on a thread for each core. They only read. Every pixel is compared."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import tifffile
from dask.system import CPU_COUNT

from benchmarks.harness.multiplex import CHANNELS, CHUNK, Multiplex
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Result, best_seconds, squares, whole_difference


def with_tifffile(image: Mosaic | Multiplex) -> Result:
    """Into memory that is ready, by `asarray` or by threads that each fetch and decode tiles."""
    with tifffile.TiffFile(image.path) as tiff, ThreadPoolExecutor(CPU_COUNT) as pool:
        pages, file = list(tiff.pages), tiff.filehandle.fileno()
        out = np.empty((len(pages), image.size, image.size, pages[0].shaped[-1]), pages[0].dtype)
        decoders, across = [page.decode for page in pages], pages[0].chunked[1]

        def row_of_tiles(place: tuple[int, int]) -> None:
            plane, page = out[place[0]], pages[place[0]]
            for number in range(place[1] * across, (place[1] + 1) * across):
                stream = os.pread(file, page.databytecounts[number], page.dataoffsets[number])
                (tile,), (_, _, y, x, _), _ = decoders[place[0]](stream, number)
                part = plane[y : y + tile.shape[0], x : x + tile.shape[1]]
                part[:] = tile[: part.shape[0], : part.shape[1]]

        def by_rows() -> None:
            list(pool.map(row_of_tiles, np.ndindex(len(pages), pages[0].chunked[0])))

        whole = partial(tiff.asarray, out=out.squeeze(), maxworkers=CPU_COUNT)
        return _result(image, best_seconds([whole, by_rows], repeats=2), out)


def with_tensorstore(image: Multiplex) -> Result:
    """The best of one read, and of reads of two sizes that are dropped as they arrive."""
    import tensorstore

    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{image.path}/0"}}
    array = tensorstore.open(spec, read=True).result()[0, :, 0]

    def read(place: tuple[int, ...]) -> None:
        channel, x, y, width, height = place
        array[channel, y : y + height, x : x + width].read().result()

    def in_parts(edge: int) -> None:
        places = [(c, *box) for c in range(CHANNELS) for box in squares(image.size, edge)]
        with ThreadPoolExecutor(2 * CPU_COUNT) as pool:
            list(pool.map(read, places))

    variants = [lambda: array.read().result(), *(partial(in_parts, n * CHUNK) for n in (2, 1))]
    return _result(image, best_seconds(variants, repeats=3), array.read().result()[..., None])


def _result(image: Mosaic | Multiplex, seconds: float, found: Any) -> Result:
    """GPix/s of a mosaic, or decoded GB/s. The pixels are (page, y, x, sample)."""
    rgb = isinstance(image, Mosaic)
    pattern = image.pattern[None] if rgb else image.pattern[..., None]
    largest = whole_difference(pattern, found)
    return Result((image.size**2 if rgb else image.nbytes) / seconds / 1e9, largest)
