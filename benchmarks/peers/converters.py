"""Other ways to OME-Zarr. Each returns its GPix/s, and leaves its output in `out`."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import best_seconds, median_seconds, squares


def _in_memory(mosaic: Mosaic) -> Any:
    """These converters get their pixels for nothing, and in the order that they store."""
    everything = range(mosaic.size)
    return np.ascontiguousarray(mosaic.expected(everything, everything).transpose(2, 0, 1))


def ngff_zarr(mosaic: Mosaic, out: Path) -> float:
    import ngff_zarr

    image = ngff_zarr.to_ngff_image(_in_memory(mosaic), dims=tuple("cyx"))

    def run() -> None:
        ngff_zarr.to_ngff_zarr(out, ngff_zarr.to_multiscales(image))

    return mosaic.size**2 / median_seconds(run, 2, partial(shutil.rmtree, out, True)) / 1e9


def ome_zarr_py(mosaic: Mosaic, out: Path) -> float:
    import zarr
    from ome_zarr.writer import write_image

    pixels = _in_memory(mosaic)

    def run() -> None:
        write_image(pixels, zarr.create_group(out), axes="cyx")

    return mosaic.size**2 / median_seconds(run, 2, partial(shutil.rmtree, out, True)) / 1e9


def cucim_and_tensorstore(mosaic: Mosaic, out: Path) -> float:
    """Level 0 alone, with no sync, in the better of two shard sizes."""
    import tensorstore
    from cucim import CuImage

    image = CuImage(str(mosaic.path))

    def run(edge: int) -> None:
        codecs = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]
        sharding = {"chunk_shape": [1, 480, 480], "codecs": codecs}
        metadata = {
            "shape": [3, mosaic.size, mosaic.size],
            "data_type": "uint8",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [3, edge, edge]}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        spec = {"driver": "zarr3", "kvstore": f"file://{out}", "metadata": metadata}
        spec["context"] = {"file_io_sync": False}
        array = tensorstore.open(spec, create=True, delete_existing=True).result()

        def copy(box: tuple[int, int, int, int]) -> None:
            x, y, width, height = box
            pixels = np.asarray(image.read_region((x, y), (width, height), 0))
            array[:, y : y + height, x : x + width] = pixels.transpose(2, 0, 1)

        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(copy, squares(mosaic.size, edge)))

    return mosaic.size**2 / best_seconds([partial(run, 3840), partial(run, 1920)], 2) / 1e9
