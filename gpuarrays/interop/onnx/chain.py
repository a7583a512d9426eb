"""Models that feed each other, and the batches in which items go through them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarrays.errors import ModelError
from gpuarrays.interop.onnx.session import gpu_of
from gpuarrays.interop.onnx.stage import Shape, Stage, filled
from gpuarrays.model import Block, Device

_BATCH_VALUES, _MOST_ITEMS = 64 * 256 * 256 * 3, 512
"""They bound a batch whose size the user leaves open."""
_ONE_SHAPE = "the shape must not depend on the values or on the batch"
_COPIES = 3
"""Of a batch that are held at once: as cut out, as normalised, and as the model takes it."""


@dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...]
    batch_size: int | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stages[-1].dtype

    def shapes(self, shape: Shape, dtype: np.dtype[Any], device: Device) -> tuple[Shape, ...]:
        """Those of an item, and of each stage's result for it."""
        shapes = [shape]
        for stage in self.stages:
            shapes.append(stage.result_shape(shapes[-1], dtype, device))
            dtype = stage.dtype
            if 0 in shapes[-1]:  # As from a detector, which finds nothing in a blank item.
                raise ModelError(f"{stage.network.path} gave an empty result; {_ONE_SHAPE}")
        return tuple(shapes)

    def step(self, shape: Shape) -> int:
        """How many items go through at a time."""
        fitting = min(_MOST_ITEMS, max(1, _BATCH_VALUES // max(1, math.prod(shape))))
        wanted = self.batch_size or 1 << fitting.bit_length() - 1
        fixed = max(stage.fixed_batch or 1 for stage in self.stages)
        return max(fixed, wanted - wanted % fixed)

    def working_bytes(self, shapes: tuple[Shape, ...]) -> int:
        """Of our own arrays. ONNX Runtime has an arena for the rest."""
        itemsize = max(4, *(stage.wiring.input.dtype.itemsize for stage in self.stages))
        return _COPIES * itemsize * self.step(shapes[0]) * sum(map(math.prod, shapes))

    def results(
        self,
        take: Callable[[slice], Block],
        count: int,
        like: Block,
        expected: Shape | None = None,
    ) -> Iterator[tuple[slice, Block]]:
        """Run on the device of `like`, an item, the batches that `take` cuts from `count` items."""
        gpu, step = gpu_of(like), self.step(like.shape)
        sessions = [stage.network.session(gpu) for stage in self.stages]
        for start in range(0, count, step):
            batch = take(part := slice(start, min(start + step, count)))
            if start and gpu is not None:  # cuDNN plans its convolutions anew when a shape changes.
                batch = filled(batch, step)
            for stage, session in zip(self.stages, sessions, strict=True):
                batch = stage.run(session, batch)
            expected = batch.shape[1:] if expected is None else expected
            if batch.shape[1:] != expected:
                raise ModelError(
                    f"{self.stages[-1].network.path} gave results of shape {batch.shape[1:]}, "
                    f"not {expected}; {_ONE_SHAPE}"
                )
            yield part, batch[: part.stop - start]
