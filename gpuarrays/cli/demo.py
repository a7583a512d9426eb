from pathlib import Path
from typing import Annotated

import typer


def demo(
    file: Annotated[
        Path | None, typer.Argument(metavar="SLIDE", help="By default, a generated slide.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("gpuarrays-demo"),
) -> None:
    """Read a slide, smooth it, take an FFT and write OME-Zarr, on a local cluster.

    The Zarr is float32, and takes up to 16 bytes for each pixel of an RGB slide.
    """
    from gpuarrays.cli import tour

    tour.run(file, out)
