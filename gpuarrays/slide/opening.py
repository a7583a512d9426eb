"""Opening a slide, and choosing the device that will read it."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gpuarrays import reader
from gpuarrays._util.settings import choice
from gpuarrays.errors import TransportError
from gpuarrays.model import Device, FileKey, Transport
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.slide.arguments import as_corrections
from gpuarrays.slide.metadata import checked
from gpuarrays.slide.slide import Slide
from gpuarrays.slide.stored import Stored
from gpuarrays.storage import gds
from gpuarrays.storage.location import key_of
from gpuarrays.workers.local import current_client
from gpuarrays.workers.survey import survey
from gpuarrays.workers.target import resolve_device


def open(
    path: str | os.PathLike[str],
    *,
    device: Literal["auto", "cuda", "cpu"] = "auto",
    transport: Transport = "auto",
    chunks: Any = "auto",
    series: int | str | None = None,
    mpp: float | Sequence[float] | None = None,
    axes: str | None = None,
    channel_names: Sequence[str] | None = None,
    on_error: Literal["raise", "fill"] = "raise",
    trusted: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Slide:
    """Open a TIFF or DICOM slide, a raw volume or a Zarr store, zipped or not, as a lazy pyramid.

    This reads the file's directories only. It starts no CUDA context and leaves no file open.

    Parameters
    ----------
    path
        A file or folder, or its fsspec URL. It is recognised by its content. Workers have to see
        it at the same path.
    device
        "cuda" gives CuPy blocks and "cpu" NumPy blocks, with the same pixels. "auto" takes the GPU
        if all the workers of the current cluster have one, or, with no cluster, this process.
    transport
        How bytes reach the GPU. "auto" uses GPUDirect Storage where it is on, "staged" always goes
        through pinned memory, and with "gds" a read that cannot be direct raises `TransportError`.
    chunks
        "auto" gives large blocks on the tile grid, and a size such as "64 MiB" does so with that
        limit. An integer or a pair sets y and x. A tuple for all axes is read as dask reads it.
    series
        Which image to open, in a file that holds several: its number, or one of `series_names`.
        By default it is the one that the named file holds, and else the first.
    mpp
        Micrometres per pixel, as one number, (x, y) or (x, y, z), in place of the file's.
    axes
        The axes to give, in this order, such as "yxc". New letters name the file's unknown axes in
        turn. An axis of length 1 may be left out or added. By default they are as stored.
    channel_names
        A name for each channel, in place of the file's.
    on_error
        What a corrupt tile does: raise `CorruptTileError`, or become background and issue a
        `CorruptTileWarning`. With "fill", a file that has lost its later levels opens too.
    trusted
        Let a header name files outside its own folder.
    storage_options
        For a URL, the arguments of its fsspec file system.

    Examples
    --------
    >>> slide = ga.open("scan.svs")
    >>> slide[0][10_000:12_000, 20_000:22_000].compute()
    """
    options = reader.Options(
        transport=choice("transport", transport, ("auto", "gds", "staged")),
        on_error=choice("on_error", on_error, ("raise", "fill")),
    )
    given = as_corrections(axes, mpp, channel_names)
    file = key_of(path, storage_options, trusted=bool(trusted))
    settled, clustered = settle_for(file, device, transport)
    choice_of_series = series if isinstance(series, str | None) else operator.index(series)
    key = checked(file, choice_of_series, on_error)
    return Slide(
        Stored(*key, given, settled, options, clustered, chunks, stands_for_file=series is None)
    )


def settle_for(
    file: FileKey, device: Literal["auto", "cuda", "cpu"], transport: Transport
) -> tuple[Device, bool]:
    """The device, and whether it is a cluster's. A transport that cannot work is refused."""
    settled = resolve_device(device)
    clustered = (client := current_client()) is not None
    if clustered and device == "cpu" and file.url:
        survey(client, wait=False)  # It hands the workers the settings for requests.
    # For a cluster, or with "cuda" and no GPU here, only the workers can tell.
    if transport == "gds" and (settled == "cpu" or not (clustered or why_no_gpu())):
        reason = "device is 'cpu'" if device == "cpu" or clustered else gds.why_off_on_host()
        if reason:
            raise TransportError(f"GPUDirect Storage is off for {file.path}: {reason}")
    return settled, clustered
