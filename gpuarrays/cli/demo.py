"""The steps of ``gpuarrays demo``."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays import fft, ndimage, slide
from gpuarrays._util.printing import printable
from gpuarrays._util.progress import progress
from gpuarrays.cli import rates
from gpuarrays.deploy import cluster
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import to_numpy
from gpuarrays.model import Channel
from gpuarrays.sample import write_sample
from gpuarrays.slide.preview import colours
from gpuarrays.slide.slide import description_of
from gpuarrays.writing import to_zarr

_SIGMA = 4
_FFT_EDGE = 8192
_PANEL = 512


def run(file: Path | None, out: Path) -> None:
    is_generated = file is None
    if file is None:
        out.mkdir(parents=True, exist_ok=True)
        if not (file := out / "sample.tif").exists():
            with _timed("generate a slide"):
                write_sample(file)
    opened = slide.open(file)
    if not set(opened.axes) <= set("tczyx"):
        raise ArgumentError(f"the demo needs axes among 'tczyx', and {file} has {opened.axes!r}")
    print(printable(repr(opened)))

    x = opened[0]
    spatial = opened.axes.index("y"), opened.axes.index("x")
    smooth = partial(ndimage.gaussian_filter, sigma=_SIGMA, axes=spatial, output="float32")
    y = smooth(x)
    plane = tuple(
        slice(_FFT_EDGE) if axis in "yx" else min(1, length - 1)
        for axis, length in zip(opened.axes, x.shape, strict=True)
    )
    spectrum = abs(fft.rfft2(y[plane]))
    with ExitStack() as stack:
        with _timed("start workers"):
            stack.enter_context(cluster())
        compiling = " and compiling kernels" * (opened.device == "cuda")
        print(f"First runs, which include loading code{compiling}:")
        with _timed("  read and sum"):
            x.sum().compute()
        with _timed("  smooth and FFT"):
            power, low = dask.compute(
                to_numpy(spectrum.mean()), to_numpy(spectrum[:_PANEL, :_PANEL])
            )
        with _timed("  smooth and write"):
            to_zarr(opened.with_pixels(y), out / "smooth.ome.zarr", overwrite=True)
        centre = tuple(
            slice(max(0, (length - _PANEL) // 2), (length + _PANEL) // 2)
            if axis in "yx"
            else slice(None if axis == "c" else 1)
            for axis, length in zip(opened.axes, x.shape, strict=True)
        )
        views: list[Any] = [
            to_numpy(opened.thumbnail(_PANEL)),
            *(to_numpy(a[centre]).compute() for a in (x, y)),
        ]
        rates.show(opened, smooth, file if is_generated else None)

    known = description_of(opened).channels
    panels = [_panel(view, opened.axes, x.dtype, known) for view in views]
    panels.append(_panel(np.log1p(low), "yx", low.dtype))
    (out / "demo.png").write_bytes(imagecodecs.png_encode(np.hstack(panels)))
    print(f"mean magnitude of the spectrum: {float(power):.6g}")
    print(f"wrote {out / 'smooth.ome.zarr'}")
    print(f"wrote {out / 'demo.png'}: the slide, its centre, that smoothed, and the spectrum")


@contextmanager
def _timed(step: str) -> Iterator[None]:
    start = time.perf_counter()
    with progress(step.strip()):
        yield
    print(f"{step:<20}{time.perf_counter() - start:6.2f} s", flush=True)


def _panel(
    image: NDArray[Any], axes: str, scale: np.dtype[Any], known: Sequence[Channel] = ()
) -> NDArray[np.uint8]:
    """An image whose values are those of the dtype `scale`, in the middle of a white square."""
    image = image[tuple(slice(None) if axis in "yxc" else 0 for axis in axes)]
    kept = [axis for axis in axes if axis in "yxc"]
    image = np.moveaxis(image, kept.index("c"), -1) if "c" in kept else image[..., None]
    channels, rgb = colours.completed(known, image.shape[-1], scale, "yxc")
    picked = colours.shown(channels, rgb=rgb)
    image, shown = image[..., picked], [channels[n] for n in picked]
    blended = colours.blend(image, shown, colours.windows_of(image, shown, rgb=rgb))[..., :3]
    panel = np.full((_PANEL, _PANEL + 8, 3), 255, np.uint8)
    (height, width), room = blended.shape[:2], panel.shape
    top, left = (room[0] - height) // 2, (room[1] - width) // 2
    panel[top : top + height, left : left + width] = blended
    return panel
