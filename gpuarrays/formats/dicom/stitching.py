"""Frames that lie off the tile grid, pasted where they say. Later ones cover earlier ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import CorruptTileError
from gpuarrays.formats.base import Files
from gpuarrays.formats.dicom.mosaic import Mosaic
from gpuarrays.model import Delegated, Region


@dataclass(frozen=True, eq=False)
class Stitcher:
    files: Files
    mosaic: Mosaic
    encoding: Delegated
    leading: tuple[int, ...]
    """The lengths of the axes before y."""
    background: float

    def read(self, region: Region) -> NDArray[Any]:
        mosaic, y_axis = self.mosaic, len(self.leading)
        (height, width, _), (ys, xs, *samples) = mosaic.pixels.shape, region.spans[y_axis:]
        planes = np.arange(np.prod(self.leading, dtype=int)).reshape(self.leading)
        planes = planes[region.key[:y_axis]].ravel()
        shape = len(planes), len(ys), len(xs), mosaic.pixels.samples
        out = np.full(shape, self.background, mosaic.pixels.dtype)
        tops, lefts = mosaic.top - ys.start, mosaic.left - xs.start
        touches = (-height < tops) & (tops < len(ys)) & (-width < lefts) & (lefts < len(xs))
        for number in np.flatnonzero(touches & np.isin(mosaic.plane, planes)).tolist():
            top, left = tops[number], lefts[number]
            target = out[planes.searchsorted(mosaic.plane[number])]
            target = target[max(top, 0) : top + height, max(left, 0) : left + width]
            frame = self._decode(number)[max(-top, 0) :, max(-left, 0) :]
            target[...] = frame[: target.shape[0], : target.shape[1]]
        if samples:
            out = out[..., samples[0].start : samples[0].stop]
        return np.ascontiguousarray(out).reshape(region.shape)

    def _decode(self, number: int) -> NDArray[Any]:
        mosaic = self.mosaic
        with self.files.open(mosaic.instances[mosaic.file[number]].file) as stream:
            stream.seek(int(mosaic.frames.offsets[number]))
            data = stream.read(int(mosaic.frames.lengths[number]))
        try:
            height, width, _ = shape = mosaic.pixels.shape
            return self.encoding.decode(data, number)[:height, :width].reshape(shape)
        except Exception as error:  # Each codec library has exception classes of its own.
            raise CorruptTileError(f"in frame {number + 1}, {error}") from error
