import json
from typing import Annotated

import typer

from gpuarrays import slide
from gpuarrays.cli.output import print_fields
from gpuarrays.slide.slide import source_in


def info(
    file: Annotated[str, typer.Argument(help="An SVS or TIFF file, or a Zarr store.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with all properties.")
    ] = False,
) -> None:
    """Describe a slide: its levels, pixel size, channels and associated images."""
    opened = slide.open(file, device="cpu")
    layout = source_in(opened, 0).layout
    summary = {
        "path": opened.path,
        "format": layout.format,
        "axes": opened.axes,
        "dtype": str(layout.levels[0].dtype),
        "mpp": opened.mpp,
        "channel_names": opened.channel_names,
        "associated": list(opened.associated),
        "labels": list(opened.labels),
    }
    levels = [
        {
            "shape": level.shape,
            "downsample": downsample,
            "tile_shape": (level.grain[level.y_axis], level.grain[level.x_axis]),
            "encoding": level.codec,
        }
        for level, downsample in zip(layout.levels, opened.downsamples, strict=True)
    ]
    if as_json:
        print(
            json.dumps(
                summary | {"levels": levels, "properties": dict(opened.properties)}, indent=2
            )
        )
        return
    line = "{shape}, downsample {downsample:.4g}, {encoding} tiles of {tile_shape}"
    print_fields(summary | {f"level {n}": line.format(**level) for n, level in enumerate(levels)})
