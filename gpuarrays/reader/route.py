"""Which way a level's bytes reach the GPU, and why."""

from functools import partial

from gpuarrays import codecs
from gpuarrays.errors import TransportError
from gpuarrays.model import Block, Device, FileKey, Level, Runs, Tiles, Transport
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.settings import fall_back
from gpuarrays.storage import device, gds, host

_GAP = 32 << 10
"""Reading over a gap this long costs no more than another KvikIO pread."""
_SMALL_RUN = 128 << 10
"""Staged runs that average less are faster gathered on the host and copied once."""


def uses_gds(file: FileKey, transport: Transport) -> bool:
    """Whether device reads of this file are direct. A fallback is announced or refused."""
    if transport == "staged":
        return False
    reason = gds.why_off(file.path)
    if reason and transport == "gds":
        raise TransportError(f"GPUDirect Storage is off for {file.path}: {reason}")
    if reason:
        fall_back("transport", f"{file.path} is staged through pinned memory: {reason}")
    return not reason


def fetch(file: FileKey, tiles: Tiles, *, direct: bool) -> tuple[Block, Column]:
    """Read tiles into one device buffer, and return it with their offsets there."""
    cover = partial(Runs.covering, tiles.offset, tiles.length, file_size=file.size)
    runs = cover(gap=_GAP, alignment=gds.ALIGNMENT)
    if direct or (runs.size >= _SMALL_RUN * len(runs) and gds.has_kvikio()):
        data = device.pread_runs(file, runs, direct=direct)
    else:
        runs = cover(gap=host.GAP)
        data = device.gather_runs(file, runs)
    return data, runs.positions(tiles.offset)


def describe_route(file: FileKey, level: Level, where: Device) -> str:
    """In words, how this process would read a level by default."""
    name = level.encoding.name
    if where == "cpu":
        return f"host preads, {name} decoded on the CPU"
    if codecs.device_decoder(level) is None:
        return f"host preads, {name} decoded on the CPU (it has no GPU decoder), then uploaded"
    transport = "pinned staging" if gds.why_off(file.path) else "GPUDirect Storage"
    return f"{transport}, {name} decoded on the GPU"
