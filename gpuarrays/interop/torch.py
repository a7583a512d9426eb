"""Patches as a PyTorch dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuarrays._util.optional import require
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import module_for
from gpuarrays.slide.loader.batches import Batch, Patches, batches_of

__all__ = ["PatchDataset"]

torch = require("torch", "torch")


class PatchDataset(torch.utils.data.IterableDataset):  # type: ignore[misc,name-defined]
    """An `IterableDataset` of a loader's batches, whose fields are tensors.

    The reader writes through DLPack into memory from PyTorch's own allocator, so nothing is
    copied. The pixels are complete when they arrive, and belong to the stream that is current
    then, like any tensor made there. So do any labels. The other fields are on the host.

    Iterate over it, or give it to a `DataLoader` with ``batch_size=None``. Slides opened with
    ``device="cpu"`` may use that loader's worker processes, which share out the batches.

    Parameters
    ----------
    patches
        A loader from `gpuarrays.patches` or `Slide.patches`.

    Examples
    --------
    >>> dataset = ga.interop.torch.PatchDataset(slide.patches(224, shuffle=True))
    >>> for batch in dataset:
    ...     model(batch.pixels.permute(0, 3, 1, 2) / 255)
    """

    def __init__(self, patches: Patches) -> None:
        if not isinstance(patches, Patches):
            raise ArgumentError(
                f"expected the result of slide.patches, not {type(patches).__name__}"
            )
        if patches.device == "cuda" and not torch.backends.cuda.is_built():
            raise ArgumentError("this PyTorch has no CUDA; open the slides with device='cpu'")
        self.patches = patches
        # Shared, so that persistent workers see it change. Until it is set, the loader's counts.
        self._epoch = torch.tensor(-1, device="cpu").share_memory_()

    def __len__(self) -> int:
        return len(self.patches)

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the passes that start from now on. Call it on every rank.

        Parameters
        ----------
        epoch
            A number from 0 up. With the same seed, the same epoch gives the same order.
        """
        self._epoch.fill_(as_integer("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Batch]:
        worker, on_gpu = torch.utils.data.get_worker_info(), self.patches.device == "cuda"
        if worker and on_gpu:
            raise ArgumentError(
                "patches on the GPU are read ahead by threads of the training process. Use "
                "num_workers=0, or open the slides with device='cpu'"
            )
        part = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        allocate = _on_gpu if on_gpu else _on_host
        epoch = self.patches.epoch if self._epoch < 0 else int(self._epoch)
        return map(_hand_over, batches_of(self.patches, epoch, part, allocate))


def _on_host(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, Block]:
    array = np.empty(shape, dtype)
    return torch.from_dlpack(array), array


def _on_gpu(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, Block]:
    """CuPy would reuse memory of its own as soon as the tensor was dropped, whatever was queued.

    DLPack makes CuPy's stream wait for PyTorch's, on which the memory may still be in use.
    """
    tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device="cuda")
    return tensor, module_for("cuda").from_dlpack(tensor)


def _hand_over(batch: Batch) -> Batch:
    for tensor in (batch.pixels, *batch[4:]):
        if tensor.is_cuda:  # It was allocated some batches ago, perhaps on another stream.
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return type(batch)(batch.pixels, *map(torch.from_numpy, batch[1:4]), *batch[4:])
