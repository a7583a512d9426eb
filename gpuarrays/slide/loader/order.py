"""Which patches make up each batch of a rank. Pure arithmetic, on which all ranks agree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuarrays._util.settings import count
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer
from gpuarrays.model.tiles import Column


@dataclass
class Order:
    """It checks a user's options, which is best done before the slow search for `counts`."""

    batch_size: int
    shuffle: bool
    seed: int
    slides_per_batch: int
    rank: int
    world_size: int
    drop_last: bool
    counts: Sequence[int] = ()
    """Of each slide's patches, which are numbered slide after slide."""

    def __post_init__(self) -> None:
        for name in ("batch_size", "slides_per_batch", "world_size"):
            setattr(self, name, count(name, getattr(self, name)))
        self.seed, self.rank = as_integer("seed", self.seed, 0), as_integer("rank", self.rank, 0)
        if self.rank >= self.world_size:
            raise ArgumentError(
                f"rank must be less than world_size, {self.world_size}, not {self.rank}"
            )

    def __len__(self) -> int:
        return len(self._share[:: self.batch_size])

    def batches(self, epoch: int) -> list[Column]:
        share = self._share
        if self.shuffle:
            numbers = self._shuffled(epoch)[share.start : share.stop]
        else:
            numbers = np.arange(share.start, share.stop)
        return [numbers[n : n + self.batch_size] for n in range(0, len(share), self.batch_size)]

    @property
    def _share(self) -> range:
        """It is one stretch, so that a rank's patches share tiles and come from few slides."""
        total = sum(self.counts)
        if self.drop_last:
            total -= total % (self.batch_size * self.world_size)
        return range(*(total * n // self.world_size for n in (self.rank, self.rank + 1)))

    def _shuffled(self, epoch: int) -> Column:
        """Each slide's patches are shuffled and cut into runs, and then all runs are shuffled.

        A read costs some milliseconds for each slide in a batch, and little for each patch.
        """
        random = np.random.default_rng([self.seed, epoch])
        run = -(-self.batch_size // self.slides_per_batch)
        slides = list(zip(np.cumsum(self.counts) - self.counts, self.counts, strict=True))
        numbers = np.concatenate([first + random.permutation(n) for first, n in slides])
        starts = np.concatenate([first + np.arange(0, n, run) for first, n in slides])
        picked = random.permutation(len(starts))
        starts, lengths = starts[picked], np.diff(starts, append=len(numbers))[picked]
        moves = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        shuffled: Column = numbers[np.arange(len(numbers)) + moves]
        return shuffled
