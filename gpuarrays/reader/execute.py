"""Carries out a read: fetches tiles, decodes them into place, and deals with those that fail."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpuarrays import codecs
from gpuarrays.codecs import raw
from gpuarrays.errors import CorruptTileError, CorruptTileWarning, TransportError
from gpuarrays.model import Block, Device, FileKey, Level, Raw, Region, Runs, Tiles, Transport
from gpuarrays.reader import plan, route
from gpuarrays.runtime.arrays import compact, module_for
from gpuarrays.runtime.memory import block_size
from gpuarrays.runtime.process import map_on_all_cores
from gpuarrays.runtime.settings import fall_back, warn
from gpuarrays.runtime.streams import side_stream
from gpuarrays.runtime.turns import in_turn, waiting
from gpuarrays.storage import host

_HOST_BATCH = 2 << 20
"""Small enough to spread a modest region over all cores."""
_BLOCKS_PER_DEVICE_BATCH = 2
"""A block is one batch even with its halo and its stored bytes."""


@dataclass(frozen=True)
class Options:
    transport: Transport = "auto"
    on_error: Literal["raise", "fill"] = "raise"
    all_cores: bool = False
    """Spread host decoding over all cores, as an eager read should. Under dask, blocks do that."""


def read(file: FileKey, level: Level, region: Region, device: Device, options: Options) -> Block:
    """The pixels of a region that lies in the level."""
    xp = module_for(device)
    if not region.size:
        return xp.empty(region.shape, level.dtype)
    *leading, height, width = region.shape[: level.y_axis + 2]
    on_gpu = device == "cuda"
    with in_turn() if on_gpu else nullcontext():
        out = xp.empty((math.prod(leading), height, width, level.samples), level.dtype)
        # GPU blocks are too few to keep the cores busy by themselves.
        job = _Read(file, level, options, out, parallel=options.all_cores or on_gpu)
        tiles = job.stored(plan.tiles_of(level, region))
        if on_gpu:
            with side_stream():
                job.decode_on_device(tiles)
        else:
            job.decode_on_host(tiles, out)
    if samples := region.spans[level.y_axis + 2 :]:
        out = compact(out[..., samples[0].start : samples[0].stop])
    return out.reshape(region.shape)


def working_bytes(level: Level, region: Region) -> int:
    """About how much device memory `read` holds at its peak: the result, and scratch space."""
    if not region.size:
        return 0
    *leading, ys, xs = region.spans[: level.y_axis + 2]
    grid = (len(span) // edge + 2 for span, edge in zip((ys, xs), level.tile_shape, strict=True))
    decoded = min(math.prod(map(len, leading)) * math.prod(grid), level.offsets.size)
    decoded *= level.tile_bytes
    return decoded + min(decoded, _BLOCKS_PER_DEVICE_BATCH * block_size("cuda")) * 3 // 2


@dataclass(frozen=True)
class _Read:
    file: FileKey
    level: Level
    options: Options
    out: Block
    """(planes, height, width, samples)"""
    parallel: bool

    def stored(self, tiles: Tiles) -> Tiles:
        """The tiles whose bytes are in the file. The others become background."""
        size = self.file.size
        inside = (tiles.offset > 0) & (tiles.length > 0) & (tiles.offset <= size - tiles.length)
        if inside.all():
            return tiles
        self.out.fill(self.level.background)
        for row in np.flatnonzero(~inside & (tiles.length != 0)):
            claim = f"{tiles.length[row]} bytes at offset {tiles.offset[row]}"
            self._report(tiles.number[row], f"its {claim} are not in the file of {size} bytes")
        return tiles[inside]

    def decode_on_host(self, tiles: Tiles, out: NDArray[Any]) -> None:
        spread = map_on_all_cores if self.parallel else map
        size = _HOST_BATCH if self.parallel else 2 * block_size("cpu")
        batches = plan.batches(self.level, tiles, size)
        for refusals in spread(partial(self._decode_host_batch, out), batches):
            self._give_up_on(tiles, refusals, out)

    def decode_on_device(self, tiles: Tiles) -> None:
        name = f"{self.level.name} of {self.file.path}"
        decode = codecs.device_decoder(self.level)
        batches = plan.batches(self.level, tiles, _BLOCKS_PER_DEVICE_BATCH * block_size("cuda"))
        if decode is None:
            why = f"{name} is decoded on the CPU: {self.level.encoding.name} has no GPU decoder"
            if self.options.transport == "gds":
                raise TransportError(f"GPUDirect Storage cannot be used, because {why}")
            fall_back("codec", why)
            for batch in batches:
                self._decode_and_upload(batch)
            return

        direct = route.uses_gds(self.file, self.options.transport)
        for batch in batches:
            data, offsets = route.fetch(self.file, batch, direct=direct)
            refusals = decode(data, replace(batch, offset=offsets), self.out)
            self._give_up_on(batch, [refusal for refusal in refusals if refusal.damaged], self.out)
            if left := [refusal for refusal in refusals if not refusal.damaged]:
                self._decode_and_upload(batch[np.isin(batch.number, [r.number for r in left])])
                fall_back("codec", f"a tile in {name} is decoded on the CPU: {left[0].reason}")

    def _decode_and_upload(self, tiles: Tiles) -> None:
        """Decode on the host into a stack of whole tiles, which the GPU then treats as raw."""
        level, order = self.level, np.arange(len(tiles))
        stack = np.empty((len(tiles), *level.tile_shape, level.samples), level.dtype)
        with waiting():
            self.decode_on_host(replace(tiles, plane=order, top=0 * order, left=0 * order), stack)
            data = module_for("cuda").asarray(stack)
        length = np.full_like(order, level.tile_bytes)
        stacked = replace(tiles, offset=order * level.tile_bytes, length=length)
        raw.decode_on_device(level, Raw(), data, stacked, self.out)

    def _decode_host_batch(self, out: NDArray[Any], tiles: Tiles) -> list[codecs.Refusal]:
        runs = Runs.covering(tiles.offset, tiles.length, file_size=self.file.size, gap=host.GAP)
        data = host.read_runs(self.file, runs)
        decode = codecs.host_decoder(self.level)
        return decode(data, replace(tiles, offset=runs.positions(tiles.offset)), out)

    def _give_up_on(self, tiles: Tiles, damaged: list[codecs.Refusal], out: Block) -> None:
        for refusal in damaged:
            self._report(refusal.number, refusal.reason)
            (tile,) = tiles[tiles.number == refusal.number]
            out[tile.overlap(out.shape)[0]] = self.level.background

    def _report(self, number: int, reason: str) -> None:
        plane, row, column = self.level.locate(number)
        place = f"row {row}, column {column}" + (f", plane {plane}" if self.level.y_axis else "")
        message = (
            f"{self.file.path}, {self.level.name}: tile {number} ({place}) is corrupt: {reason}"
        )
        if self.options.on_error == "raise":
            raise CorruptTileError(f"{message}. Open with on_error='fill' to read round it.")
        warn(CorruptTileWarning(f"{message}. It was filled with background."))
