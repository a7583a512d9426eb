"""``gpuarrays info``."""

import json
from typing import Annotated

import typer

from gpuarrays._util.settings import choice
from gpuarrays.cli.arguments import Trusted, as_series, option, with_flags
from gpuarrays.cli.output import print_fields


def info(
    file: Annotated[
        str, typer.Argument(help="A file, a DICOM folder or a Zarr store, or its URL.")
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with all properties.")
    ] = False,
    series: Annotated[str | None, option("Which image to describe: a number or a name.")] = None,
    on_error: Annotated[str, option("For a file that is cut off: raise, or fill.")] = "raise",
    trusted: Trusted = False,
) -> None:
    """Describe a slide: its series, its pixel size, and each level's shape, codec and route."""
    from gpuarrays import formats, reader
    from gpuarrays.model import Device
    from gpuarrays.runtime.gpus import why_no_gpu
    from gpuarrays.slide.metadata import Corrections, FileMetadata, checked
    from gpuarrays.storage.location import files_round, key_of

    choice("--on-error", on_error, ("raise", "fill"))
    key, chosen = checked(key_of(file, trusted=trusted), as_series(series), on_error)
    opened = FileMetadata(key, chosen, Corrections())
    device: Device = "cpu" if why_no_gpu() else "cuda"
    summary = opened.summary_with(
        lambda level: with_flags(reader.describe_route(key, level, device))
    )
    levels = summary.pop("levels")
    group = opened.layout.group
    summary["labels"] = [
        name for name, at in formats.label_paths(files_round(key), group).items() if at
    ]
    entries = list(opened.entries())
    summary["series"] = next((n for n, e in enumerate(entries) if e.series == chosen), None)
    summary["series_names"] = [entry.name for entry in entries]
    if as_json:
        properties = dict(opened.description.properties)
        print(json.dumps(summary | {"levels": levels, "properties": properties}, indent=2))
        return
    if summary["orientation"] is None:
        del summary["orientation"]
    line = "{shape}, downsample {downsample:.4g}, {encoding} tiles of {tile_shape}; {route}"
    print_fields(summary | {f"level {n}": line.format(**level) for n, level in enumerate(levels)})
