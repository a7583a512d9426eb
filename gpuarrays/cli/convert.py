"""``gpuarrays convert``."""

import csv
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuarrays._util.printing import listed, printable
from gpuarrays._util.progress import Advance, Pace, new_bars
from gpuarrays._util.settings import choice, flag_setting
from gpuarrays.cli.arguments import Trusted, as_chunks, as_series, option, with_flags
from gpuarrays.cli.output import print_line
from gpuarrays.errors import ArgumentError, ClusterError, GPUArraysError

if TYPE_CHECKING:
    from rich.progress import Progress

    from gpuarrays.writing.conversion import Conversion
    from gpuarrays.writing.request import Request

_MOST_LISTED = 100
_LOG_SECONDS = 10


def convert(
    *,
    # If they were required, a lone argument would be reported as the lack of a source.
    sources: Annotated[
        list[str] | None, typer.Argument(help="One or more slides, or folders to search.")
    ] = None,
    destination: Annotated[
        str,
        typer.Argument(
            help="NAME.ome.zarr, NAME.ozx or NAME.ome.tif for one slide; else a folder. Or a URL."
        ),
    ],
    suffix: Annotated[
        str | None, option("What a batch writes: .ome.zarr (the default), .ozx or .ome.tif.")
    ] = None,
    format: Annotated[
        str | None,
        option("For Zarr: 0.5 (the default), 0.4 (Zarr v2), 0.6 (with directions), or array."),
    ] = None,
    codec: Annotated[
        str | None,
        option(
            "For Zarr: zstd, gzip, none, zlib, blosc (the default for 0.4), or copy. "
            "For TIFF: jpeg, deflate, zstd or copy; by default copy, or else deflate."
        ),
    ] = None,
    quality: Annotated[int | None, option("Of new JPEG in a TIFF; 90 by default.")] = None,
    chunks: Annotated[
        str | None, option("A chunk's edge, or its sizes: 64,64,64 or z=16,y=256,x=256.")
    ] = None,
    shards: Annotated[str | None, option("The size of a shard, such as 64MiB.")] = None,
    levels: Annotated[int | None, option("How many levels to write.")] = None,
    downsample: Annotated[
        str | None, option("mean, or mode (the default for booleans and 32-bit integers).")
    ] = None,
    properties: Annotated[
        bool,
        typer.Option(
            "--properties", help="Keep names and all text fields, which may name patients."
        ),
    ] = False,
    associated: Annotated[
        bool,
        typer.Option(
            "--associated", help="Keep photographs and DICOM attributes, which may name patients."
        ),
    ] = False,
    no_labels: Annotated[
        bool, typer.Option("--no-labels", help="Leave out an OME-Zarr source's label images.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace outputs, finished ones too.")
    ] = False,
    series: Annotated[
        str | None, option("Convert only this image of each file: a number or a name.")
    ] = None,
    mpp: Annotated[
        str | None, option("Micrometres per pixel, in place of the file's: N, X,Y or X,Y,Z.")
    ] = None,
    axes: Annotated[
        str | None, option("Letters that name the file's unknown axes, such as tyx.")
    ] = None,
    channel_names: Annotated[
        str | None, option("A name for each channel, such as DAPI,CD3,CD8.")
    ] = None,
    on_error: Annotated[str, option("For a corrupt tile: raise, or fill.")] = "raise",
    trusted: Trusted = False,
    device: Annotated[str, option("auto, cuda or cpu.")] = "auto",
    scheduler: Annotated[
        str | None,
        option("Run on this dask cluster. NAME.json is a scheduler file.", metavar="ADDRESS"),
    ] = None,
) -> None:
    """Convert every image of each slide to OME-Zarr or OME-TIFF, and say what was left out.

    After a kill or a failure, the same command resumes.
    """
    if not sources:
        raise typer.BadParameter("give a slide and then a destination, as in: a.svs a.ome.zarr")

    from gpuarrays import slide
    from gpuarrays.cli import batch, remote
    from gpuarrays.slide.arguments import as_corrections
    from gpuarrays.writing.request import container_named, store_at

    target = store_at(destination)
    many = batch.is_batch(sources, destination, target)
    typed = Path(destination).name  # What a link leads to may be named otherwise.
    request = _request(
        None if many else typed if container_named(typed) else target.name,
        suffix,
        quality=quality,
        labels={} if no_labels else None,
        associated=associated,
        properties=properties,
        format=format,
        codec=codec,
        chunks=None if chunks is None else as_chunks(chunks),
        shards=shards,
        levels=levels,
        downsample=downsample,
        overwrite=overwrite,
    )
    usual = ".zarr" if request.options().format == "array" else ".ome.zarr"
    choice("--device", device, ("auto", "cuda", "cpu"))
    choice("--on-error", on_error, ("raise", "fill"))
    said: dict[str, Any] = {
        "axes": axes,
        "mpp": mpp.split(",") if mpp and "," in mpp else mpp,
        "channel_names": channel_names and next(csv.reader([channel_names], skipinitialspace=True)),
    }
    as_corrections(**said)  # A mistake is reported once, and not for each slide.
    items = [batch.Item(sources[0], target)]
    if many:
        items = batch.items_of(sources, target, suffix or usual)

    opening: dict[str, Any] = {"device": device, "on_error": on_error, "trusted": trusted}
    opening |= {"series": as_series(series), **said}

    used = {
        os.path.realpath(place) for item in items for place in (item.source, str(item.destination))
    }

    def convert_one(numbered: tuple[int, batch.Item]) -> str:
        number, item = numbered
        title = f"[{number}/{len(items)}] " * many + batch.shown(item.source)
        try:
            if item.problem:
                raise ArgumentError(item.problem)
            opened = slide.open(item.source, **opening)
            conversion = request.conversion(opened, item.destination, every_series=True)
            used.update(map(str, conversion.files))
            return _convert(conversion, bars, title, skip=many and not overwrite)
        except (KeyboardInterrupt, ClusterError) as error:
            print_line(f"{title}: stopped: {_explain(error)}", sys.stderr)
            raise typer.Exit(1 if isinstance(error, ClusterError) else 130) from None
        except Exception as error:  # Whatever is wrong with one slide, the others go on.
            print_line(f"{title}: failed: {_explain(error)}", sys.stderr)
            return "failed"

    with remote.connected(scheduler) if scheduler else nullcontext() as client, new_bars() as bars:
        run = partial(remote.map_alongside, client) if client else map
        try:
            outcomes = Counter(run(convert_one, enumerate(items, 1)))
        except KeyboardInterrupt:
            print_line("stopped: what is done is kept, for a resume", sys.stderr)
            raise typer.Exit(130) from None
    outputs = Path(str(target))
    others = [str(path) for each in sources for path in batch.passed_over(each, outputs, used)]
    if others:
        names = listed(others, _MOST_LISTED)
        print_line(f"left out, as part of no slide that was read: {names}", sys.stderr)
    if many:
        print(", ".join(f"{outcomes[key]} {key}" for key in ("converted", "skipped", "failed")))
    raise typer.Exit(int("failed" in outcomes))


def _request(name: str | None, suffix: str | None, **options: Any) -> "Request":
    """The `name` of a lone output says what kind it is, and else the `suffix` of a batch."""
    from gpuarrays.writing.request import Request, container_named

    if suffix and name:
        raise ArgumentError(f"--suffix is for a batch. For one slide, end the name in {suffix}")
    container = container_named(name or suffix or "")
    if suffix and not (container and re.fullmatch(r"(\.\w+)+", suffix)):
        raise ArgumentError(f"--suffix must be such as .ome.zarr, .ozx or .ome.tif, not {suffix!r}")
    if "tif" in (options["format"] or "").lower():
        raise ArgumentError("for a TIFF, end the name in .ome.tif, or pass --suffix .ome.tif")
    if options["format"] == "ozx":
        raise ArgumentError("for a zip file, end the name in .ozx, or pass --suffix .ozx")
    if options["format"] and container and "tiff" in container.codecs:
        raise ArgumentError("--format chooses a version of Zarr, and a TIFF takes none")
    return Request(**options, container=container or Request.container)


def _convert(conversion: "Conversion", bars: "Progress", title: str, *, skip: bool) -> str:
    from gpuarrays.model.axes import channel_count

    def say(text: str) -> None:
        print_line(f"{title}: {with_flags(text)}", sys.stderr)

    images = [contents.image for contents in conversion.collection.members.values()]
    if skip and conversion.is_done():
        outcome, detail = "skipped", "is finished"
    else:
        pixels = sum(
            each.array.size // channel_count(each.axes, each.array.shape) for each in images
        )
        start = time.perf_counter()
        with _bar(bars, title, pixels) as advance:
            conversion.run(say, advance)
        outcome, detail = "converted", f"in {time.perf_counter() - start:.1f} s"
    count = f" ({len(images):,} images)" * (len(images) > 1)
    print_line(f"{title}: {outcome}: {conversion.destination}{count} {detail}")
    if left_out := str(conversion.collection.left_out):
        say(f"left out: {left_out}")
    return outcome


@contextmanager
def _bar(bars: "Progress", title: str, pixels: int) -> Iterator[Advance]:
    """One conversion's bar. A log gets a line now and then instead."""
    pace, logged = Pace(pixels), None
    logs = flag_setting("progress") and not bars.console.is_terminal
    task = bars.add_task(printable(title).rpartition("/")[2], total=1, pace="")

    def advance(share: float) -> None:
        nonlocal logged
        text = pace.describe(share, now := time.monotonic())
        bars.update(task, completed=share, pace=text)
        if logs and (share == 1 or now >= (logged := logged or now) + _LOG_SECONDS):
            print_line(f"{title}: {text.strip()}", sys.stderr)
            logged = now

    try:
        yield advance
    finally:
        bars.remove_task(task)


def _explain(error: BaseException) -> str:
    message = str(error) if isinstance(error, GPUArraysError | OSError) else repr(error)
    if isinstance(error, KeyboardInterrupt):
        message = "it was interrupted."
    message = " ".join([message, *getattr(error, "__notes__", ())])
    return with_flags(message)
