import sys
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuarrays.cli.arguments import Trusted, option, with_flags
from gpuarrays.cli.output import print_line
from gpuarrays.errors import ArgumentError, ClusterError, GPUArraysError
from gpuarrays.runtime.settings import choice

if TYPE_CHECKING:
    from gpuarrays.cli.progress import Bars
    from gpuarrays.writing.conversion import Conversion


def convert(
    *,
    # If they were required, a lone argument would be reported as the lack of a source.
    sources: Annotated[
        list[str] | None, typer.Argument(help="One or more slides, or folders to search.")
    ] = None,
    destination: Annotated[
        str, typer.Argument(help="NAME.zarr for one slide, or else a folder. It may be a URL.")
    ],
    format: Annotated[str | None, option("0.5 (the default), 0.4 (Zarr v2), or array.")] = None,
    codec: Annotated[
        str | None, option("zstd, gzip, none, zlib (the default for 0.4), or copy.")
    ] = None,
    chunks: Annotated[int | None, option("The edge of a chunk in pixels.")] = None,
    shards: Annotated[str | None, option("The size of a shard, such as 64MiB.")] = None,
    levels: Annotated[int | None, option("How many levels to write.")] = None,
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
    series: Annotated[int, option("Which image of each file to convert.")] = 0,
    on_error: Annotated[str, option("For a corrupt tile: raise, or fill.")] = "raise",
    trusted: Trusted = False,
    device: Annotated[str, option("auto, cuda or cpu.")] = "auto",
    scheduler: Annotated[
        str | None,
        option("Run on this dask cluster. NAME.json is a scheduler file.", metavar="ADDRESS"),
    ] = None,
) -> None:
    """Convert slides to OME-Zarr. After a kill or a failure, the same command resumes."""
    if not sources:
        raise typer.BadParameter("give a slide and then a destination, as in: a.svs a.ome.zarr")

    from gpuarrays import slide
    from gpuarrays.cli import batch, remote
    from gpuarrays.cli.progress import Bars
    from gpuarrays.writing.request import Request, store_at

    request = Request(
        labels={} if no_labels else None,
        associated=associated,
        format=format,
        codec=codec,
        chunks=chunks,
        shards=shards,
        levels=levels,
        overwrite=overwrite,
    )
    suffix = ".zarr" if request.options().format == "array" else ".ome.zarr"
    choice("--device", device, ("auto", "cuda", "cpu"))
    choice("--on-error", on_error, ("raise", "fill"))
    target = store_at(destination)
    many = batch.is_batch(sources, destination, target)
    items = batch.items_of(sources, target, suffix) if many else [batch.Item(sources[0], target)]

    opening: dict[str, Any] = {"device": device, "series": series, "on_error": on_error}
    opening["trusted"] = trusted

    def convert_one(numbered: tuple[int, batch.Item]) -> str:
        number, item = numbered
        title = f"[{number}/{len(items)}] " * many + batch.shown(item.source)
        try:
            if item.problem:
                raise ArgumentError(item.problem)
            conversion = request.conversion(slide.open(item.source, **opening), item.destination)
            outcome, detail = _convert(conversion, bars, title, skip=many and not overwrite)
        except (KeyboardInterrupt, ClusterError) as error:
            print_line(f"{title}: stopped: {_explain(error)}", sys.stderr)
            raise typer.Exit(1 if isinstance(error, ClusterError) else 130) from None
        except Exception as error:  # Whatever is wrong with one slide, the others go on.
            outcome, detail = "failed", _explain(error)
        print_line(f"{title}: {outcome}: {detail}", sys.stderr if outcome == "failed" else None)
        return outcome

    with remote.connected(scheduler) if scheduler else nullcontext() as client, Bars() as bars:
        run = partial(remote.map_alongside, client) if client else map
        try:
            outcomes = Counter(run(convert_one, enumerate(items, 1)))
        except KeyboardInterrupt:
            print_line("stopped: what is done is kept, for a resume", sys.stderr)
            raise typer.Exit(130) from None
    if many:
        print(", ".join(f"{outcomes[key]} {key}" for key in ("converted", "skipped", "failed")))
    raise typer.Exit(int("failed" in outcomes))


def _convert(conversion: "Conversion", bars: "Bars", title: str, *, skip: bool) -> tuple[str, str]:
    from gpuarrays.model.axes import channel_count

    if skip and conversion.is_done():
        return "skipped", f"{conversion.destination} is finished"
    image, start = conversion.contents.image, time.perf_counter()
    channels = channel_count(image.axes, image.array.shape)
    with bars.bar(title, image.array.size // channels) as progress:
        conversion.run(progress)
    return "converted", f"{conversion.destination} in {time.perf_counter() - start:.1f} s"


def _explain(error: BaseException) -> str:
    message = str(error) if isinstance(error, GPUArraysError | OSError) else repr(error)
    message = " ".join([message, *getattr(error, "__notes__", ())])
    return with_flags(message)
