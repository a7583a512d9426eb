"""Which way a level's bytes reach the GPU, and why."""

from collections.abc import Sequence
from pathlib import Path

from gpuarrays import codecs
from gpuarrays.errors import TransportError
from gpuarrays.model import (
    Block,
    DelegatedLevel,
    Device,
    FileKey,
    Level,
    Reads,
    TiledLevel,
    Tiles,
    TileTable,
    Transport,
)
from gpuarrays.model.tiles import Column
from gpuarrays.storage import device, gds, host
from gpuarrays.storage.archive import archive_of
from gpuarrays.workers.warn import fall_back

_GAP = 32 << 10
"""Reading over a gap this long costs no more than another KvikIO pread."""
_SMALL_RUN = 128 << 10
"""Staged runs that average less are faster gathered on the host and copied once."""
_SMALL_BATCH = 768 << 10
"""Likewise for fewer bytes than this in all, which one thread reads while KvikIO wakes its own."""
_MANY = 256
"""So many small runs, as patches make, are gathered even if GDS is on: each pread costs Python."""
_AT_A_URL, _DEFLATED = "it is at a URL", "the zip file has deflated its chunks"


def fetch(files: Sequence[FileKey], tiles: Tiles, transport: Transport) -> tuple[Block, Column]:
    """Read tiles into one device buffer, and return it with their offsets there."""
    direct = uses_gds(files, transport)
    if direct or (tiles.length.sum() >= _SMALL_BATCH and _kvikio_reads(files)):
        reads = Reads.covering(files, tiles, gap=_GAP, alignment=gds.ALIGNMENT)
        large = reads.size >= _SMALL_RUN * len(reads)
        if large or (direct and (transport == "gds" or len(reads) < _MANY)):
            return device.pread_runs(reads, direct=direct), reads.offsets
    reads = Reads.covering(files, tiles, gap=host.GAP)
    return device.gather_runs(reads), reads.offsets


def fetch_into(out: Block, reads: Reads, transport: Transport) -> bool:
    """Read straight into a device array. Returns False if these files cannot be read so."""
    if not _kvikio_reads(files := [file for file, _ in reads.parts]):
        return False
    device.pread_runs(reads, out.reshape(-1).view("u1"), direct=uses_gds(files, transport))
    return True


def _kvikio_reads(files: Sequence[FileKey]) -> bool:
    return not files[0].url and gds.has_kvikio()


def uses_gds(files: Sequence[FileKey], transport: Transport) -> bool:
    """Whether device reads of these files are direct. A fallback is announced or refused."""
    if transport == "staged":
        return False
    file = _largest(files)
    reason = _AT_A_URL if file.url else _DEFLATED if file.member else gds.why_off(file.path)
    if reason and transport == "gds":
        raise TransportError(f"GPUDirect Storage is off for {file.path}: {reason}")
    if reason:
        fall_back("transport", f"{file.path} is staged through pinned memory: {reason}")
    return not reason


def _largest(files: Sequence[FileKey]) -> FileKey:
    return max(files, key=lambda file: file.size)


def decode_on_host(file: FileKey, level: Level, reason: str, transport: Transport) -> None:
    """Announce or refuse that the CPU decodes a level for the GPU."""
    why = f"{level.name} of {file.path} is decoded on the CPU: {reason}"
    if transport == "gds":
        raise TransportError(f"GPUDirect Storage cannot be used, because {why}")
    fall_back("codec", why)


def describe_route(file: FileKey, level: Level, where: Device) -> str:
    """In words, how this process would read a level with the default transport."""
    level = level.as_stored
    uploaded = ", then uploaded" * (where == "cuda")
    if isinstance(level, DelegatedLevel):
        return f"{level.reader}, decoded on the CPU{uploaded}"
    assert isinstance(level, TiledLevel)
    on_host = "range requests" if file.url else "host preads"
    if where == "cpu":
        return f"{on_host}, decoded on the CPU"
    if reason := codecs.why_not_on_device(level):
        return f"{on_host}, decoded on the CPU{uploaded}: {reason}"
    transport = "pinned staging" if why_gds_off(file, level) else "GPUDirect Storage"
    return f"{on_host} and " * bool(file.url) + f"{transport}, decoded on the GPU"


def why_gds_off(file: FileKey, level: Level) -> str | None:
    """Why GDS is off for a level's largest file, or for a store's first chunk or shard."""
    level = level.as_stored
    if isinstance(level, DelegatedLevel):
        return f"{level.reader} reads it"
    if file.url:
        return _AT_A_URL
    assert isinstance(level, TiledLevel)
    if isinstance(level.index, TileTable):
        return gds.why_off(_largest(level.index.files).path)
    key = level.index.key(*(0 for _ in level.index.counts))
    if file.zipped:
        return _DEFLATED if archive_of(file).is_deflated(key) else gds.why_off(file.path)
    shard = Path(file.path, key)
    return gds.why_off(str(shard) if shard.exists() else None)
