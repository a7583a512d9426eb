"""Which way a level's bytes reach the GPU, and why."""

from collections.abc import Sequence
from pathlib import Path

from gpuarrays import codecs
from gpuarrays.errors import TransportError
from gpuarrays.model import (
    Block,
    Device,
    FileKey,
    Level,
    Reads,
    Shards,
    TiledLevel,
    Tiles,
    Transport,
)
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


def fetch(files: Sequence[FileKey], tiles: Tiles, *, direct: bool) -> tuple[Block, Column]:
    """Read tiles into one device buffer, and return it with their offsets there."""
    reads = Reads.covering(files, tiles, gap=_GAP, alignment=gds.ALIGNMENT)
    if direct or (reads.size >= _SMALL_RUN * len(reads) and gds.has_kvikio()):
        return device.pread_runs(reads, direct=direct), reads.offsets
    reads = Reads.covering(files, tiles, gap=host.GAP)
    return device.gather_runs(reads), reads.offsets


def decode_on_host(file: FileKey, level: Level, reason: str, transport: Transport) -> None:
    """Announce or refuse that the CPU decodes a level for the GPU."""
    why = f"{level.name} of {file.path} is decoded on the CPU: {reason}"
    if transport == "gds":
        raise TransportError(f"GPUDirect Storage cannot be used, because {why}")
    fall_back("codec", why)


def describe_route(file: FileKey, level: Level, where: Device) -> str:
    """In words, how this process would read a level by default."""
    level = level.as_stored
    uploaded = ", then uploaded" * (where == "cuda")
    if not isinstance(level, TiledLevel):
        return f"zarr-python, {level.codec} decoded on the CPU{uploaded}"
    if where == "cpu":
        return f"host preads, {level.codec} decoded on the CPU"
    if reason := codecs.why_not_on_device(level, trusted=False):
        return f"host preads, {level.codec} decoded on the CPU ({reason}){uploaded}"
    transport = "pinned staging" if why_gds_off(file, level) else "GPUDirect Storage"
    return f"{transport}, {level.codec} decoded on the GPU"


def why_gds_off(file: FileKey, level: Level) -> str | None:
    """Why GDS is off for a slide's file, or for a store's first shard."""
    level = level.as_stored
    if not file.member:
        return gds.why_off(file.path)
    if not (isinstance(level, TiledLevel) and isinstance(level.index, Shards)):
        return "zarr-python reads this store"
    shard = Path(file.path, level.index.key((0,) * len(level.shape)))
    return gds.why_off(str(shard) if shard.exists() else None)
