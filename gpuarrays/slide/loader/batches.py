"""Reads batches of patches ahead of whoever consumes them."""

from collections import deque, namedtuple
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from gpuarrays.graph.arguments import as_integer
from gpuarrays.model import Block, Device
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import device_of, module_of
from gpuarrays.runtime.streams import following
from gpuarrays.slide.loader.cutter import Cutter, empty_patches
from gpuarrays.slide.loader.labels import LabelCutter
from gpuarrays.slide.loader.order import Order

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], tuple[Any, Block]]
"""Returns what a batch's pixels will be, and the same memory as a CuPy or NumPy array."""


class Batch(NamedTuple):
    """Patches, and where they are from. Each field has a row for each patch.

    Attributes
    ----------
    pixels
        (n, ...) with the slide's axes after the first, on the slide's device.
    locations
        (n, 2): x and y of the top left corner, in pixels of level 0.
    slides
        (n,): the slide's position among those given.
    indices
        (n,): the row of `Patches.locations`, by which to look up a label or store a result.
    """

    pixels: Any
    locations: Any
    slides: Any
    indices: Any

    @property
    def labels(self) -> Any:
        """The labels under the patches, on the same device, or None if the loader has none.

        A batch that has them unpacks into five fields, of which they are the last.
        """
        return None


class LabelledBatch(namedtuple("LabelledBatch", [*Batch._fields, "labels"]), Batch):  # type: ignore[misc]
    """A `Batch` with a fifth field, so that programs which unpack four still can without it."""

    __slots__ = ()


class Patches:
    """A loader: an iterable of `Batch`, with a length. Get one from `gpuarrays.patches`.

    Each pass reads the patches anew, and the caller may keep every batch.

    Attributes
    ----------
    locations, slides
        As in `Batch`, for the patches of all ranks, slide after slide and not shuffled.
    """

    def __init__(
        self,
        cutters: Sequence[Cutter],
        locations: Sequence[Column],
        order: Order,
        prefetch: int,
        left_out: int,
        labels: Sequence[LabelCutter],
    ) -> None:
        self._cutters, self._order, self._prefetch, self._epoch = cutters, order, prefetch, 0
        self._left_out, self._labels = left_out, labels
        self.locations = np.concatenate(locations)
        self.slides = np.repeat(np.arange(len(cutters)), order.counts)
        self.locations.flags.writeable = self.slides.flags.writeable = False

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Batch]:
        return batches_of(self, self._epoch)

    def __repr__(self) -> str:
        count, shape = len(self._cutters), self._cutters[0].shape
        glass = f"; {self._left_out:,} left out for lack of tissue" if self._left_out else ""
        return (
            f"<Patches: {len(self.locations):,} of {shape} from {count} slide{'s' * (count > 1)}, "
            f"{len(self):,} batch{'es' * (len(self) != 1)} on {self.device}{glass}>"
        )

    @property
    def device(self) -> Device:
        """Where the pixels are: "cuda" or "cpu"."""
        return self._cutters[0].source.device

    @property
    def epoch(self) -> int:
        """The number that chooses the shuffle. It is 0 until `set_epoch` is called."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the passes that start from now on. Call it on every rank.

        Parameters
        ----------
        epoch
            A number from 0 up. With the same seed, the same epoch gives the same order.
        """
        self._epoch = as_integer("epoch", epoch, 0)


def fields_of(patches: Patches) -> tuple[str, ...]:
    return (LabelledBatch if patches._labels else Batch)._fields


def batches_of(
    patches: Patches, epoch: int, part: slice = slice(None), allocate: Allocate | None = None
) -> Iterator[Batch]:
    """Memory is allocated on the consumer's thread, so that it belongs to the consumer's stream."""
    first, depth = patches._cutters[0], patches._prefetch
    pool = ThreadPoolExecutor(max(1, depth), "gpuarrays-loader")
    ahead: deque[Future[Batch]] = deque()

    def submit(numbers: Column) -> Future[Batch]:
        numbers = numbers[np.argsort(patches.slides[numbers], kind="stable")]
        pixels, out = allocated(len(numbers), first.shape, first.source.dtype)
        batch = Batch(pixels, patches.locations[numbers], patches.slides[numbers], numbers)
        jobs: list[tuple[Sequence[Any], Block]] = [(patches._cutters, out)]
        if cutters := patches._labels:
            labels, out = allocated(len(numbers), cutters[0].shape, cutters[0].boxes.source.dtype)
            batch, jobs = LabelledBatch(*batch, labels), [*jobs, (cutters, out)]  # type: ignore[call-arg]
        return pool.submit(_fill, batch, jobs, _after_queued_work(out))

    def allocated(count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, Block]:
        if allocate:
            return allocate((count, *shape), dtype)
        return (out := empty_patches(count, shape, dtype, patches.device)), out

    try:
        for numbers in patches._order.batches(epoch)[part]:
            ahead.append(submit(numbers))
            if len(ahead) > depth:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        # The collector may close this on any thread, the pool's included.
        pool.shutdown(wait=False, cancel_futures=True)


def _after_queued_work(out: Block) -> AbstractContextManager[None]:
    """Kernels that this thread has queued may still use the memory that `out` was given."""
    if device_of(out) == "cpu":
        return nullcontext()
    return following(module_of(out).cuda.get_current_stream().record(), out.device.id)


def _fill(
    batch: Batch, jobs: Sequence[tuple[Sequence[Any], Block]], ordered: AbstractContextManager[None]
) -> Batch:
    """Each job has a cutter for every slide, and the array that those fill."""
    slides, starts, counts = np.unique(batch.slides, return_index=True, return_counts=True)
    with ordered:
        for slide, start, stop in np.column_stack((slides, starts, starts + counts)).tolist():
            for cutters, out in jobs:
                cutters[slide].cut(batch.locations[start:stop], out[start:stop])
    return batch
