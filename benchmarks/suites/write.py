"""Times each kind of output of the tissue slide, with its size, beside libvips and tifffile."""

import argparse
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import tifffile
import zarr

import gpuarrays as ga
from benchmarks.harness import slides
from benchmarks.harness.processes import Process, attempt, leave_gpu_memory
from benchmarks.harness.records import Figure
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Result, folder_size, median_seconds
from benchmarks.peers import converters
from gpuarrays.runtime.arrays import module_of

_WINDOW, _CHECKS = 768, 9
_LEAST_PSNR = 35
"""Of new JPEG. A tile in the wrong place would leave about 15."""


def _smoothed(slide: ga.Slide, source: Path) -> Any:
    return ga.ndimage.gaussian_filter(slide[0], 2, axes=(0, 1))


def _normalised(slide: ga.Slide, source: Path) -> Any:
    return ga.color.Macenko.fit(ga.open(source)).normalize(slide[0])


def _resident(slide: ga.Slide, source: Path) -> Any:
    """One array on the slide's device."""
    lazy = _normalised(slide, source)
    values = module_of(lazy[:1, :1].compute()).empty(lazy.shape, lazy.dtype)
    da.store(lazy, values, lock=False)
    return values


_JPEG = {"codec": "jpeg", "axes": "yxc"}
WAYS: dict[str, tuple[str, str, Callable[[ga.Slide, Path], Any] | None, dict[str, Any]]] = {
    "resident": ("JPEG OME-TIFF, of an array in the GPU's memory", "a.ome.tif", _resident, _JPEG),
    "smoothed": ("JPEG OME-TIFF, with reading and a Gaussian", "a.ome.tif", _smoothed, _JPEG),
    "normalised": ("JPEG OME-TIFF, with reading and Macenko", "a.ome.tif", _normalised, _JPEG),
    "cluster": ("The same on `ga.cluster()`", "a.ome.tif", _normalised, _JPEG),
    "copy": ("The default OME-TIFF: copied tiles", "a.ome.tif", None, {}),
    "deflate": ("OME-TIFF, deflate", "a.ome.tif", None, {"codec": "deflate"}),
    "zarr": ("The default OME-Zarr", "a.ome.zarr", None, {}),
    "ozx": ("The same as `.ozx`", "a.ozx", None, {}),
}
PEERS = {
    "libvips": ("libvips, JPEG TIFF, of an array in memory", converters.libvips),
    "tifffile": ("tifffile, JPEG OME-TIFF, of levels in memory", converters.tifffile_jpeg),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    slides.add_arguments(parser, 61_440, others=True)
    parser.set_defaults(scratch=Path("/dev/shm"))
    add = parser.add_argument
    add("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--patience", type=float, default=600, help="the most seconds for one row")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    mosaic = slides.tissue_from_arguments(options, scratch)
    source = options.tissue or slides.source_of(options, scratch)
    with closing(Process(options.patience)) as process:
        for key in options.ways:
            rate = Figure("Output", WAYS[key][0], "Rate", "GPix/s")
            yield from _row(rate, mosaic, partial(process, _ours, key, source, mosaic, scratch))
        for key in options.peers:
            rate = Figure("Output", PEERS[key][0], "Rate", "GPix/s", role="peer")
            yield from _row(rate, mosaic, partial(process, _peer, key, mosaic, scratch))


def _row(rate: Figure, mosaic: Mosaic, measure: Callable[[], Any]) -> Iterator[Figure]:
    measure = cache(measure)
    yield (timed := attempt(rate, lambda: measure()[0]))
    if timed.value:
        size, source = measure()[1], mosaic.path.stat().st_size
        yield replace(rate, column="Time", unit="s", value=mosaic.size**2 / 1e9 / timed.value)
        yield replace(rate, column="Size", unit="GB", value=size / 1e9)
        yield replace(rate, column="Times the source's size", unit="", value=size / source)


def _ours(key: str, source: Path, mosaic: Mosaic, scratch: Path) -> tuple[Result, int]:
    _, name, compute, options = WAYS[key]
    out, write = scratch / name, ga.to_tiff if name.endswith(".tif") else ga.to_zarr
    leave_gpu_memory()
    with ga.cluster() if key == "cluster" else nullcontext():
        slide = ga.open(mosaic.path)
        image = compute(slide, source) if compute else slide
        job = partial(write, image, out, properties=True, **options)
        seconds = median_seconds(job, 1 if key == "ozx" else 3, partial(_remove, out))
        error = _error(image if compute else slide[0], out)
    size = folder_size(out) if out.is_dir() else out.stat().st_size
    _remove(out)
    allowed = 255**2 / 10 ** (_LEAST_PSNR / 10) if options is _JPEG else 0
    return Result(mosaic.size**2 / seconds / 1e9, 0, failed=error > allowed), size


def _peer(key: str, mosaic: Mosaic, scratch: Path) -> tuple[Result, int]:
    rate = PEERS[key][1](mosaic, out := scratch / "peer.ome.tif")
    size = out.stat().st_size
    out.unlink()
    return Result(rate), size


def _error(pixels: Any, out: Path) -> float:
    """The worst mean square of nine tiles along the diagonal."""
    errors = []
    for start, found in _tiff_tiles(out) if out.suffix == ".tif" else _zarr_tiles(out):
        expected = np.asarray(ga.to_numpy(pixels[start:, start:][: len(found), : len(found)]), "f4")
        errors.append(np.mean((expected - found[: len(expected), : len(expected)]) ** 2))
    return float(max(errors))


def _tiff_tiles(out: Path) -> Iterator[tuple[int, Any]]:
    with tifffile.TiffFile(out) as tiff:
        page = tiff.pages.first
        for n in np.linspace(0, page.chunked[0] - 1, _CHECKS, dtype=int).tolist():
            number = n * page.chunked[1] + n
            tiff.filehandle.seek(page.dataoffsets[number])
            data = tiff.filehandle.read(page.databytecounts[number])
            yield n * page.tilewidth, page.decode(data, number, jpegtables=page.jpegtables)[0][0]


def _zarr_tiles(out: Path) -> Iterator[tuple[int, Any]]:
    stored = zarr.open_array(
        zarr.storage.ZipStore(out) if out.is_file() else out, path="0", mode="r"
    )
    for start in np.linspace(0, stored.shape[1] - _WINDOW, _CHECKS, dtype=int).tolist():
        at = slice(start, start + _WINDOW)
        yield start, np.moveaxis(stored[:, at, at], 0, -1)


def _remove(out: Path) -> None:
    shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
