import json
from typing import Annotated, Any

import typer

from gpuarrays import reader, slide
from gpuarrays.cli.arguments import Trusted, option, with_flags
from gpuarrays.cli.output import print_fields
from gpuarrays.model import Device
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.slide.slide import source_in


def info(
    file: Annotated[
        str, typer.Argument(help="A file, a DICOM folder or a Zarr store, or its URL.")
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with all properties.")
    ] = False,
    series: Annotated[int, option("Which image of the file to describe.")] = 0,
    on_error: Annotated[str, option("For a file that is cut off: raise, or fill.")] = "raise",
    trusted: Trusted = False,
) -> None:
    """Describe a slide: its pixel size, and each level's shape, codec and route on this machine."""
    opening: dict[str, Any] = {"series": series, "on_error": on_error, "trusted": trusted}
    opened = slide.open(file, device="cpu", **opening)
    source = source_in(opened, 0)
    layout = source.layout
    device: Device = "cpu" if why_no_gpu() else "cuda"
    summary = {
        "path": opened.path,
        "format": layout.format,
        "axes": opened.axes,
        "dtype": str(layout.levels[0].dtype),
        "mpp": opened.mpp,
        "spacing": {axis: step for axis, step in opened.spacing.items() if step},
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
            "route": with_flags(reader.describe_route(source.file, level, device)),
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
    line = "{shape}, downsample {downsample:.4g}, {encoding} tiles of {tile_shape}; {route}"
    print_fields(summary | {f"level {n}": line.format(**level) for n, level in enumerate(levels)})
