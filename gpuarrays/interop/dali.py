"""Sources for DALI's ``fn.external_source``.

The functions of `gpuarrays.color` and `gpuarrays.ndimage` go into ``fn.python_function`` as they
are: they queue their work on CuPy's current stream, which DALI sets to its own.
"""

import copyreg
import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer
from gpuarrays.interop.deferred_free import defer_free, free_pending
from gpuarrays.model import Block, Device
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish, module_of
from gpuarrays.slide import Batch, Patches, Slide
from gpuarrays.slide.arguments import as_locations, check_alike, pair, width_and_height
from gpuarrays.slide.loader.batches import fields_of
from gpuarrays.slide.loader.order import Order
from gpuarrays.slide.slide import pyramid_of

__all__ = ["PatchSource", "RegionSource"]


class RegionSource:
    """Batches of regions that may differ in size, level and slide. ``len`` counts the batches.

    DALI calls it for each batch. A batch depends only on its number and the epoch, so it suits
    checkpoints, and ``parallel=True`` if the slides are on the CPU.

    Parameters
    ----------
    regions
        For each, ``(slide, location, size)`` or ``(slide, location, size, level)``, as in
        `Slide.read_patches`. The slides need the same axes, dtype and device.
    batch_size
        How many regions a batch holds; at most the pipeline's. The last may hold fewer.
    outputs
        A field of `gpuarrays.Batch`, or a sequence of them, whose length is DALI's `num_outputs`.
        "indices" are positions in `regions`. "slides" are numbered as they first appear there.
    shuffle, seed, slides_per_batch, rank, world_size, drop_last
        As in `gpuarrays.patches`. To shuffle, give DALI ``batch_info=True``.

    Examples
    --------
    >>> regions = [(slide, (0, 0), 256), (slide, (2048, 1024), (300, 200), 1)]
    >>> pixels = fn.external_source(RegionSource(regions, 32), device="gpu", layout="HWC")
    """

    def __init__(
        self,
        regions: Iterable[Sequence[Any]],
        batch_size: int,
        *,
        outputs: str | Sequence[str] = "pixels",
        shuffle: bool = False,
        seed: int = 0,
        slides_per_batch: int = 8,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        self._outputs = _as_outputs(outputs)
        order = Order(batch_size, shuffle, seed, slides_per_batch, rank, world_size, drop_last)
        self._slides, table = _tabulate(regions)
        self._owners, self._levels, self._sizes = table[:, 0], table[:, 1], table[:, 2:4]
        self._locations = table[:, 4:]
        self._order = replace(order, counts=np.bincount(self._owners).tolist())
        self._planned: tuple[int | None, list[Column]] = None, []

    def __len__(self) -> int:
        return len(self._order)

    def __call__(self, step: Any) -> Any:
        """Read a batch, or raise `StopIteration` past the last.

        Parameters
        ----------
        step
            The batch's number, or DALI's ``BatchInfo``, which also gives the epoch.
        """
        _prepare_worker(self._slides[0].device)
        if hasattr(step, "idx_in_batch"):
            raise ArgumentError("this source gives whole batches: pass batch=True to DALI")
        if self._order.shuffle and not hasattr(step, "epoch_idx"):
            raise ArgumentError("shuffle needs the epoch: pass batch_info=True to DALI")
        number = as_integer("the batch's number", getattr(step, "iteration", step), 0)
        if number >= len(self):
            free_pending()
            raise StopIteration
        rows = self._batches(getattr(step, "epoch_idx", 0))[number]
        batch = Batch(self._read(rows), self._locations[rows], self._owners[rows], rows.copy())
        return _select(batch, self._outputs)

    def _batches(self, epoch: int) -> list[Column]:
        planned, batches = self._planned
        if planned != epoch:
            batches = self._order.batches(epoch)
            if self._order.shuffle:  # The shuffle numbers the regions slide after slide.
                rows = np.argsort(self._owners, kind="stable")
                batches = [rows[numbers] for numbers in batches]
            self._planned = epoch, batches
        return batches

    def _read(self, rows: Column) -> Block | list[Block]:
        """Sizes within an octave are read together and cropped: a read costs more than a crop."""
        sizes = self._sizes[rows]
        octaves = np.ceil(np.log2(sizes)).astype(int)
        kinds = np.column_stack([self._owners[rows], self._levels[rows], octaves])
        crops = {}
        for kind in np.unique(kinds, axis=0):
            members = np.flatnonzero((kinds == kind).all(axis=1))
            slide, largest = self._slides[kind[0]], sizes[members].max(axis=0)
            patches = slide.read_patches(self._locations[rows[members]], largest, kind[1])
            if len(members) == len(rows) and (sizes == largest).all():
                return defer_free(patches)
            for member, patch in zip(members.tolist(), patches, strict=True):
                lengths = dict(zip("xy", sizes[member].tolist(), strict=True))
                crops[member] = patch[tuple(slice(lengths.get(axis)) for axis in slide.axes)]
        return _pack([crops[member] for member in range(len(rows))])


class PatchSource:
    """The batches of a patch loader, which reads ahead of the pipeline. ``len`` counts them.

    DALI iterates over it, so give it ``cycle="raise"`` for epochs, or "quiet" for no end. Each pass
    moves the loader on to its next epoch, and so to a new shuffle.

    Parameters
    ----------
    loader
        From `gpuarrays.patches` or `Slide.patches`, with at most the pipeline's batch size.
    outputs
        A field of `gpuarrays.Batch`, or a sequence of them, whose length is DALI's `num_outputs`.
        "labels" is one if the loader has them.

    Examples
    --------
    >>> source = PatchSource(slide.patches(256, 32, shuffle=True), outputs=("pixels", "indices"))
    >>> pixels, indices = fn.external_source(source, 2, cycle="raise", layout=["HWC"])
    """

    def __init__(self, loader: Patches, *, outputs: str | Sequence[str] = "pixels") -> None:
        if not isinstance(loader, Patches):
            raise ArgumentError(f"expected what slide.patches returns, not {type(loader).__name__}")
        self._loader, self._outputs = loader, _as_outputs(outputs, fields_of(loader))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        _prepare_worker(self._loader.device)
        # DALI makes iterators that it never uses, so the epoch moves only once this body runs.
        batches = iter(self._loader)
        self._loader.set_epoch(self._loader.epoch + 1)
        for batch in batches:
            images = {"pixels", "labels"} & {*batch._fields}
            held = {name: defer_free(getattr(batch, name)) for name in images}
            yield _select(batch._replace(**held), self._outputs)
        free_pending()


def _as_outputs(outputs: Any, fields: tuple[str, ...] = Batch._fields) -> str | tuple[str, ...]:
    if isinstance(outputs, str) or not isinstance(outputs, Sequence) or not outputs:
        return str(choice("outputs", outputs, fields))
    return tuple(choice("outputs", name, fields) for name in outputs)


def _select(batch: Batch, outputs: str | tuple[str, ...]) -> Any:
    if isinstance(outputs, str):
        return getattr(batch, outputs)
    return tuple(getattr(batch, name) for name in outputs)


def _tabulate(regions: Any) -> tuple[list[Slide], Column]:
    """The slides, and for each region: its slide's number, level, width, height, x and y."""
    if isinstance(regions, Slide) or not isinstance(regions, Iterable):
        raise ArgumentError("regions must be a list of (slide, location, size, level)")
    slides: dict[Slide, int] = {}
    rows, locations = [], []
    for index, region in enumerate(regions):
        try:
            match region:
                case (Slide() as slide, location, size, *level) if len(level) < 2:
                    number = pyramid_of(slide).number(as_integer("level", level[0]) if level else 0)
                    owner = slides.setdefault(slide, len(slides))
                    rows.append((owner, number, *width_and_height("size", size)))
                    locations.append(pair("location", location))
                case _:
                    raise ArgumentError(f"expected (slide, location, size, level), not {region!r}")
        except (ArgumentError, IndexError) as error:
            raise ArgumentError(f"region {index}: {error}") from None
    if not rows:
        raise ArgumentError("there are no regions")
    check_alike((held.name, held.pixels(0), ()) for held in map(pyramid_of, slides))
    return list(slides), np.column_stack([np.array(rows, np.int64), as_locations(locations)])


def _pack(crops: Sequence[Block]) -> list[Block]:
    """DALI refuses strided samples, and takes a GPU batch uncopied only if it is in one piece."""
    memory = defer_free(module_of(crops[0]).empty(sum(crop.size for crop in crops), crops[0].dtype))
    samples, start = [], 0
    for crop in crops:
        samples.append(memory[start : start + crop.size].reshape(crop.shape))
        samples[-1][...] = crop
        start += crop.size
    finish(memory)
    return samples


def _prepare_worker(device: Device) -> None:
    """With ``parallel=True``, a source runs in a process of DALI's."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    if not str(getattr(target, "__module__", "")).startswith("nvidia.dali."):
        return
    # DALI accepts the end of an epoch, and errors, only as plain pickles of these two classes.
    # Importing dask has told pickle to write exceptions through tblib.
    for kind in (StopIteration, RuntimeError):
        copyreg.dispatch_table.pop(kind, None)
    if device == "cuda":
        raise ArgumentError('parallel=True needs slides that were opened with device="cpu"')
