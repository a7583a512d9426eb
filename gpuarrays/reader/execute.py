"""Carries out a read: fetches tiles, decodes them into place, and deals with those that fail."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from gpuarrays import codecs
from gpuarrays._util.process import map_on_all_cores
from gpuarrays.codecs import raw
from gpuarrays.errors import CorruptTileError, CorruptTileWarning
from gpuarrays.model import (
    Block,
    Compressed,
    Device,
    FileKey,
    Level,
    Raw,
    Region,
    Shards,
    TiledLevel,
    Tiles,
    Transport,
    Wrapped,
)
from gpuarrays.model.tiles import Column
from gpuarrays.reader import plan, route
from gpuarrays.reader.chunks import are_members
from gpuarrays.reader.locate import fetch, locate
from gpuarrays.runtime.arrays import finish, module_for, module_of
from gpuarrays.runtime.launch_lock import launching, waiting
from gpuarrays.runtime.streams import side_stream
from gpuarrays.storage import host
from gpuarrays.workers.target import block_size
from gpuarrays.workers.warn import fall_back, warn

_HOST_BATCH = 2 << 20
"""Small enough to spread a modest region over all cores."""
_WARM_BATCH = 64 << 20
"""Zarr's chunks are nearly as large stored as decoded. The allocator reuses a buffer for half of
this, where it would map a larger one anew."""
_BATCHES_PER_CORE = 4
_BLOCKS_PER_DEVICE_BATCH = 2
"""A block is one batch even with its halo and its stored bytes."""
_SCRATCH = 1.5
"""Over the size of a decoded batch, for tiles that are decoded straight into place."""


@dataclass(frozen=True)
class Options:
    """How to read, and what to do about damage."""

    transport: Transport = "auto"
    on_error: Literal["raise", "fill"] = "raise"
    all_cores: bool = False
    """Spread host decoding over all cores, as an eager read should. Under dask, blocks do that."""

    def report(self, file: FileKey, level: Level, part: str, reason: str) -> None:
        """Raise for a corrupt part of a level, or warn that the caller fills it."""
        message = f"{file.path}, {level.name}: {part} is corrupt: {reason}"
        if self.on_error == "raise":
            raise CorruptTileError(f"{message}. Open with on_error='fill' to read round it.")
        warn(CorruptTileWarning(f"{message}. It was filled with background."))


def read(
    file: FileKey, level: TiledLevel, region: Region, device: Device, options: Options
) -> Block:
    """A region that lies in the level and is not empty, as (planes, height, width, all samples)."""
    xp = module_for(device)
    *leading, height, width = region.shape[: level.y_axis + 2]
    on_gpu = device == "cuda"
    with launching() if on_gpu else nullcontext():
        out = xp.empty((math.prod(leading), height, width, level.samples), level.dtype)
        wanted = plan.tiles_of(level, region)
        found = locate(file, level, wanted)
        # GPU blocks are too few to keep the cores busy by themselves.
        job = Read(file, level, options, found.files, out, parallel=options.all_cores or on_gpu)
        if not (whole := len(found.tiles) == len(wanted)):
            out.fill(level.background)
        job.report(found.lost)
        straight = whole and plan.straight_reads(level, found.files, found.tiles, out.shape)
        if on_gpu:
            with side_stream():
                if not (straight and route.fetch_into(out, straight, options.transport)):
                    job.decode_on_device(found.tiles)
        elif straight and not options.all_cores:
            host.read_runs(straight, out.reshape(-1).view(np.uint8))
        else:
            job.decode_on_host(found.tiles, out)
    return out


def working_bytes(level: TiledLevel, region: Region) -> int:
    """For a region that is not empty."""
    spans = zip(region, level.native_chunks, level.shape, strict=True)
    # Callers may pass a region of the right shape only, so it counts as badly aligned.
    chunks = math.prod(min((len(s) + 2 * e - 2) // e, -(-n // e)) for s, e, n in spans)
    decoded = chunks * level.depth * level.tile_bytes
    scratch, encoding = _SCRATCH, level.encoding
    if isinstance(encoding, Compressed) or (isinstance(encoding, Wrapped) and encoding.compression):
        scratch = 3 if level.codec == "blosc" else 2  # The stored bytes, and each stack.
    return decoded + int(min(decoded, device_batch_size()) * scratch)


def device_batch_size() -> int:
    return _BLOCKS_PER_DEVICE_BATCH * block_size("cuda")


def _host_batch_size(level: TiledLevel, count: int, *, parallel: bool) -> int:
    """A batch costs about a millisecond of Python, for which all other threads wait."""
    large = 2 * block_size("cpu")
    share = count * level.tile_bytes // (_BATCHES_PER_CORE * CPU_COUNT)
    if isinstance(level.encoding, Wrapped) and isinstance(level.encoding.inner, Raw):
        large = min(large, _WARM_BATCH)
    return min(large, max(_HOST_BATCH, share)) if parallel else large


@dataclass(frozen=True)
class Read:
    file: FileKey
    level: TiledLevel
    options: Options
    files: Sequence[FileKey]
    """Those that hold the tiles: `file` itself, its companions or its shards."""
    out: Block
    """(planes, height, width, samples)"""
    parallel: bool
    corrupt: set[int] = field(default_factory=set)
    """The numbers of the tiles reported so far."""

    def decode_on_host(self, tiles: Tiles, out: NDArray[Any]) -> None:
        spread = map_on_all_cores if self.parallel else map
        size = _host_batch_size(self.level, len(tiles), parallel=self.parallel)
        large = 2 * block_size("cpu")
        # A server answers slowly, and a shard is inflated from its start, so both get few calls.
        ahead = self.file.url or are_members(self.files)
        for part in plan.batches(self.level, tiles, large) if ahead else [tiles]:
            data, part = self._download(part, out) if ahead else (None, part)
            batches = plan.batches(self.level, part, size)
            for refusals in spread(partial(self._decode_host_batch, out, data), batches):
                self._give_up_on(tiles, refusals, out)

    def decode_on_device(self, tiles: Tiles) -> None:
        level, transport = self.level, self.options.transport
        batches = plan.batches(level, tiles, device_batch_size())
        if reason := codecs.why_not_on_device(level):
            route.decode_on_host(self.file, level, reason, transport)
            for batch in batches:
                self._decode_and_upload(batch)
            return

        decode = codecs.device_decoder(level, level.encoding)
        for batch in batches:
            data, fetched = self._fetch_to_device(batch)
            refusals = decode(data, fetched, self.out) if fetched else []
            finish(data)
            self._give_up_on(batch, [refusal for refusal in refusals if refusal.damaged], self.out)
            if left := [refusal for refusal in refusals if not refusal.damaged]:
                self._decode_and_upload(batch[np.isin(batch.number, [r.number for r in left])])
            if rescued := [refusal for refusal in left if refusal.number not in self.corrupt]:
                name = f"{level.name} of {self.file.path}"
                fall_back("codec", f"a tile in {name} is decoded on the CPU: {rescued[0].reason}")

    def stack_of(self, tiles: Tiles, *, on_gpu: bool) -> Block:
        """Decode whole tiles, one on top of the other."""
        level, order = self.level, np.arange(len(tiles))
        xp = module_of(self.out) if on_gpu else np
        stack = xp.empty((len(tiles), *level.tile_shape, level.samples), level.dtype)
        tiles = replace(tiles, plane=order, top=0 * order, left=0 * order)
        if on_gpu:
            replace(self, out=stack).decode_on_device(tiles)
        else:
            self.decode_on_host(tiles, stack)
        return stack

    def place(self, stack: Block, tiles: Tiles, slots: Column) -> None:
        """Copy tiles from their slots in a stack on the GPU, which treats them as raw."""
        length = np.full_like(slots, self.level.tile_bytes)
        stacked = replace(tiles, offset=slots * length, length=length)
        raw.decode_on_device(self.level, Raw(), stack, stacked, self.out)

    def report(self, refusals: Sequence[codecs.Refusal]) -> None:
        """The tiles of one chunk are reported as one."""
        level, index, seen = self.level, self.level.index, set()
        for number, reason in ((refusal.number, refusal.reason) for refusal in refusals):
            self.corrupt.add(number)
            if isinstance(index, Shards):
                chunk = level.chunk_places(np.array([number]))[0]
                if tuple(chunk) in seen:
                    continue
                seen.add(tuple(chunk))
                place = f"in {index.key(*chunk // index.counts)}"
            else:
                plane, row, column = level.locate(number)
                place = f"row {row}, column {column}" + f", plane {plane}" * bool(level.y_axis)
            self.options.report(self.file, level, f"tile {number} ({place})", reason)

    def _decode_and_upload(self, tiles: Tiles) -> None:
        with waiting():
            stack = module_for("cuda").asarray(self.stack_of(tiles, on_gpu=False))
        self.place(stack, tiles, np.arange(len(tiles)))

    def _decode_host_batch(
        self, out: NDArray[Any], data: NDArray[np.uint8] | None, tiles: Tiles
    ) -> list[codecs.Refusal]:
        if data is None:
            data, tiles, _ = fetch(self.file, self.level, self.files, tiles)
        return codecs.host_decoder(self.level, self.level.encoding)(data, tiles, out)

    def _fetch_to_device(self, tiles: Tiles) -> tuple[Block, Tiles]:
        """The tiles' bytes, and the tiles with their offsets there."""
        if are_members(self.files):
            route.uses_gds(self.files, self.options.transport)
            data, tiles = self._download(tiles, self.out)
            return module_for("cuda").asarray(data), tiles
        data, offsets = route.fetch(self.files, tiles, self.options.transport)
        return data, replace(tiles, offset=offsets)

    def _download(self, tiles: Tiles, out: Block) -> tuple[NDArray[np.uint8], Tiles]:
        with waiting():
            data, found, lost = fetch(self.file, self.level, self.files, tiles)
        self.report(lost)
        if len(found) < len(tiles):
            self._blank(tiles[~np.isin(tiles.number, found.number)], out)
        return data, found

    def _give_up_on(self, tiles: Tiles, damaged: list[codecs.Refusal], out: Block) -> None:
        if damaged:
            self.report(damaged)
            self._blank(tiles[np.isin(tiles.number, [each.number for each in damaged])], out)

    def _blank(self, tiles: Tiles, out: Block) -> None:
        for tile in tiles:
            out[tile.overlap(out.shape)[0]] = self.level.background
