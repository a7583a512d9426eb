"""Runs batches through one model after another. Between them, images have their channels last."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.errors import ArgumentError, ModelError
from gpuarrays.interop.onnx.session import Network, Session, Wiring, gpu_of
from gpuarrays.model import Block, Device
from gpuarrays.runtime.arrays import module_of

Shape = tuple[int, ...]
"""That of one item of a batch."""

_BATCH_VALUES, _MOST_ITEMS = 64 * 256 * 256 * 3, 512
"""They bound a batch whose size the user leaves open."""
_ONE_SHAPE = "the shape must not depend on the values or on the batch"
_COPIES = 3
"""Of a batch that are held at once: as cut out, as normalised, and as the model takes it."""


@dataclass(frozen=True)
class Normalisation:
    scale: float | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def check(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        channels = shape[-1] if shape else 1
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise ArgumentError(f"{name} has {len(values)} values for {channels} channels")
        if self.scale is None and dtype.kind in "iu" and max(self.mean + self.std) <= 1:
            raise ArgumentError(
                f"mean and std suit values from 0 to 1, and the pixels are {dtype}. Give "
                f"scale=1/{np.iinfo(dtype).max}, or scale=1 to leave them as they are"
            )

    def apply(self, values: Block) -> None:
        """In place."""
        xp, std = module_of(values), np.array(self.std)
        values *= xp.asarray((self.scale or 1) / std, values.dtype)
        values -= xp.asarray(self.mean / std, values.dtype)


@dataclass(frozen=True)
class Stage:
    """One model, with its layouts and its normalisation."""

    network: Network
    wiring: Wiring
    layout: str
    output_layout: str
    normalisation: Normalisation | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.wiring.outputs[0].dtype

    @property
    def fixed_batch(self) -> int | None:
        return self._declared[0]

    @property
    def fixed_size(self) -> tuple[int | None, ...]:
        """The height and the width of the images that it takes."""
        return self._declared[2:4] if self._channels_first else self._declared[1:3]

    @property
    def _declared(self) -> tuple[int | None, ...]:
        return self.wiring.input.shape or (None,) * 4

    @property
    def _channels_first(self) -> bool:
        return len(self._declared) == 4 and self.layout == "nchw"

    def accept(self, shape: Shape, dtype: np.dtype[Any]) -> Shape:
        """Check an item, and give its shape as the model sees it."""
        port, given = self.wiring.input, shape
        shape = self._with_channels(shape)
        seen = (shape[-1], *shape[:-1]) if self._channels_first and len(shape) == 3 else shape
        if not port.fits(seen, first=1):
            layout = f" in layout {self.layout!r}" * (len(self._declared) == 4)
            raise ArgumentError(
                f"{self.network.path} takes {port}{layout}, which items of shape {given}, with "
                "any channels last, do not fit; check the size, channel_axis and layout"
            )
        if port.dtype.kind != "f" and not np.can_cast(dtype, port.dtype):
            raise ArgumentError(
                f"{self.network.path} takes {port.dtype}; convert the {dtype} first"
            )
        if self.normalisation:
            self.normalisation.check(shape, dtype)
        return seen

    def result_shape(self, shape: Shape, dtype: np.dtype[Any], device: Device) -> Shape:
        """What the model declares, or else what it gives for a blank item on the CPU."""
        seen = self.accept(shape, dtype)
        declared = [port.item_shape for port in self.wiring.outputs]
        known = [shape for shape in declared if shape is not None]
        shapes = known if len(known) == len(declared) else _probed_shapes(self, seen, device)
        return tuple(self._joined([np.empty((0, *shape)) for shape in shapes]).shape[1:])

    def run(self, session: Session, batch: Block) -> Block:
        self.accept(batch.shape[1:], batch.dtype)
        step = self.fixed_batch or len(batch)
        parts = (batch[start : start + step] for start in range(0, len(batch), step))
        results = [
            self._joined(self._outputs(session, self._prepared(_padded(part, step))))[: len(part)]
            for part in parts
        ]
        return module_of(batch).concatenate(results) if len(results) > 1 else results[0]

    def _with_channels(self, shape: Shape) -> Shape:
        return (*shape, 1) if len(shape) == 2 and len(self._declared) == 4 else shape

    def _prepared(self, batch: Block) -> Block:
        """A batch that is as the model takes it already is not copied."""
        if self._with_channels(batch.shape[1:]) != batch.shape[1:]:
            batch = batch[..., None]
        first, dtype = self._channels_first and batch.ndim == 4, self.wiring.input.dtype
        values = batch.transpose(0, 3, 1, 2) if first else batch
        if self.normalisation:
            values = values.astype(np.promote_types(dtype, "f4"), order="C")
            self.normalisation.apply(values.transpose(0, 2, 3, 1) if first else values)
        return values.astype(dtype, order="C", copy=False)

    def _outputs(self, session: Session, values: Block) -> list[Block]:
        outputs = session.run(self.wiring, values)
        for port, output in zip(self.wiring.outputs, outputs, strict=True):
            if output.shape[:1] != values.shape[:1]:
                raise ModelError(
                    f"{self.network.path} gives {port.name!r} the shape {output.shape} for a batch "
                    f"of {len(values)}; an output's first axis has to be the batch"
                )
        return outputs

    def _joined(self, outputs: Sequence[Block]) -> Block:
        if self.output_layout == "nchw":
            outputs = [each.transpose(0, 2, 3, 1) if each.ndim == 4 else each for each in outputs]
        if len(outputs) == 1:
            return outputs[0]
        outputs = [each[:, None] if each.ndim == 1 else each for each in outputs]
        if len({each.shape[:-1] for each in outputs}) > 1:
            shapes = " and ".join(str(each.shape[1:]) for each in outputs)
            raise ArgumentError(
                f"outputs of shapes {shapes} cannot be joined along their last axis"
            )
        return module_of(outputs[0]).concatenate(outputs, axis=-1)


def _padded(batch: Block, count: int) -> Block:
    """With its last item repeated, up to `count`."""
    if len(batch) == count:
        return batch
    whole = module_of(batch).empty((count, *batch.shape[1:]), batch.dtype)
    whole[: len(batch)], whole[len(batch) :] = batch, batch[-1:]
    return whole


@per_process(256)
def _probed_shapes(stage: Stage, shape: Shape, device: Device) -> list[Shape]:
    """This process may have no GPU. If the work is for one, the CPU's session is not kept."""
    stage.network.check()
    session = stage.network.session(None) if device == "cpu" else Session(stage.network, None)
    blank = np.zeros((stage.fixed_batch or 1, *shape), stage.wiring.input.dtype)
    return [output.shape[1:] for output in stage._outputs(session, blank)]


@dataclass(frozen=True)
class Chain:
    """The stages that `Model.then` has joined, and the batches in which items go through them."""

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
                batch = _padded(batch, step)
            for stage, session in zip(self.stages, sessions, strict=True):
                batch = stage.run(session, batch)
            expected = batch.shape[1:] if expected is None else expected
            if batch.shape[1:] != expected:
                raise ModelError(
                    f"{self.stages[-1].network.path} gave results of shape {batch.shape[1:]}, "
                    f"not {expected}; {_ONE_SHAPE}"
                )
            yield part, batch[: part.stop - start]
