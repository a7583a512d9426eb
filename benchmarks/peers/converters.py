"""Other ways to OME-Zarr and to TIFF. Each returns its GPix/s, and leaves its output in `out`."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from dask.system import CPU_COUNT

from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import best_seconds, median_seconds, squares

_TILE = 512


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


def _interleaved(mosaic: Mosaic, step: int = 1) -> Any:
    every = np.arange(0, mosaic.size, step)
    pixels = np.empty((len(every), len(every), 3), np.uint8)

    def fill(top: int) -> None:
        pixels[top : top + _TILE] = mosaic.expected(every[top : top + _TILE], every)

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(fill, range(0, len(every), _TILE)))
    return pixels


def libvips(mosaic: Mosaic, out: Path) -> float:
    """At quality 89, since from 90 it no longer subsamples the colours."""
    import pyvips

    image = pyvips.Image.new_from_memory(_interleaved(mosaic).data, *[mosaic.size] * 2, 3, "uchar")
    options = {"tile": True, "tile_width": _TILE, "tile_height": _TILE, "bigtiff": True}
    options |= {"pyramid": True, "subifd": True, "compression": "jpeg", "Q": 89}
    save = partial(image.copy(interpretation="srgb").tiffsave, str(out), **options)
    return mosaic.size**2 / median_seconds(save, 1, warm=True) / 1e9


def tifffile_jpeg(mosaic: Mosaic, out: Path) -> float:
    """It makes no coarser levels, so it gets them for nothing."""
    count = 1 + ((mosaic.size - 1) // _TILE).bit_length()
    levels = [_interleaved(mosaic, 2**number) for number in range(count)]
    options = {"tile": (_TILE, _TILE), "compression": "jpeg", "compressionargs": {"level": 90}}

    def run() -> None:
        with tifffile.TiffWriter(out, bigtiff=True, ome=True) as tiff:
            for number, level in enumerate(levels):
                place = {"subfiletype": 1} if number else {"subifds": count - 1}
                tiff.write(level, photometric="rgb", maxworkers=CPU_COUNT, **place, **options)

    return mosaic.size**2 / median_seconds(run, 1, warm=True) / 1e9
