"""`Model`: an ONNX file, and how pixels are fed to it."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import dask.array as da
from dask.base import normalize_token

from gpuarrays._util.settings import choice, count
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_axis, as_real_array
from gpuarrays.graph.named_axes import Call, rule
from gpuarrays.interop.onnx import arguments
from gpuarrays.interop.onnx.files import read_signature
from gpuarrays.interop.onnx.session import Network
from gpuarrays.interop.onnx.stage import Chain, Stage
from gpuarrays.runtime.arrays import device_of, finish, module_of


@rule
def _batched(call: Call) -> Any:
    """The items keep their coordinates, and so do maps of the images' own size."""
    channel = call.channel_axis() if len(call.dims) == 4 else None
    result, (items, *rest) = call.run(), call.dims
    if channel is None or result.ndim != 4:
        own = result_dims(result.ndim - 1)
        return call.wrap(result, [items, *own], dict.fromkeys([*rest, *own]))
    lengths = zip(call.dims, call.image.shape, result.shape, strict=True)
    return call.wrap(result, new={dim: None for dim, n, m in lengths if n != m or dim == channel})


def result_dims(count: int) -> list[str]:
    """Names for the axes of what a model gives for one item."""
    return ["c"] if count == 1 else [f"output_{n}" for n in range(count)]


class Model:
    """An ONNX model that runs where its input is: CuPy arrays on the GPU, NumPy's on the CPU.

    It pickles as the paths and checksums of its files, so every worker has to see them at the same
    paths. Each process loads one session when it first needs it, and its threads share that.

    Parameters
    ----------
    path
        An ``.onnx`` file. Any external data lies in its folder.
    scale, mean, std
        The model gets ``(pixels * scale - mean) / std``, in its input's dtype. `mean` and `std`
        are numbers, or one for each channel. By default, only the dtype changes.
    layout
        Where the model has the channels of its images. By default its input's shape tells.
    output_layout
        Likewise for outputs with four axes, if they differ from the input.
    output
        The name of the output, if there are several. A list of names gives those outputs from
        one run, joined along their last axis.
    constants
        Values for all inputs but the one that takes the batch, by name. They are bound once in
        each process. They travel with every task, so large weights belong in the model.
    batch_size
        How many items go through at a time: by default 64 of 256 x 256 x 3, and fewer of larger
        ones. A model whose batch size is fixed gets that size, with a short batch filled up.
    provider_options
        For ONNX Runtime's CUDA provider, such as ``{"use_tf32": False}``.

    Examples
    --------
    >>> model = ga.interop.onnx.Model("encoder.onnx", scale=1 / 255, mean=0.5, std=0.25)
    >>> for batch in slide.patches(224):
    ...     features = model(batch.pixels)
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        scale: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        layout: Literal["nchw", "nhwc"] | None = None,
        output_layout: Literal["nchw", "nhwc"] | None = None,
        output: str | Sequence[str] | None = None,
        constants: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        provider_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(
                f"expected the path of an .onnx file, not {type(path).__name__}. Save the model "
                "first: each worker loads it from there"
            )
        signature = read_signature(path)
        network = Network(signature.files, arguments.as_options(provider_options))
        wiring = arguments.as_wiring(network.path, signature, output, constants)
        order = arguments.as_layout(network.path, layout, wiring.input)
        stage = Stage(
            network,
            wiring,
            order,
            choice("output_layout", output_layout or order, arguments.LAYOUTS),
            arguments.as_normalisation(scale, mean, std, wiring.input),
        )
        self._chain = Chain(
            (stage,), None if batch_size is None else count("batch_size", batch_size)
        )

    @_batched
    def __call__(self, batch: Any, *, channel_axis: int = -1) -> Any:
        """Run on a batch of any length, now.

        Parameters
        ----------
        batch
            A CuPy or NumPy array whose first axis counts the items, or a batch of
            `gpuarrays.patches`. Images with one channel need no axis for it.
        channel_axis
            Where a batch with four axes has its channels, whatever the model's layout. A result
            with four axes has them there too.

        Returns
        -------
        A new array on the batch's device, complete, with a result for each item.
        """
        items = as_real_array(getattr(batch, "pixels", batch))
        if isinstance(items, da.Array) or not items.ndim:
            raise ArgumentError(
                "expected an eager batch; map_windows and map_dense take lazy arrays"
            )
        xp, axis = module_of(items), as_axis(channel_axis, 4, "channel_axis")
        if axis == 0:
            raise ArgumentError("channel_axis cannot be 0, which counts the items of a batch")
        items = xp.moveaxis(items, axis, -1) if items.ndim == 4 else items
        if len(items):
            self._chain.stages[0].accept(items.shape[1:], items.dtype)
            results = self._chain.results(items.__getitem__, len(items), items[0, ...])
            parts = [values for _, values in results]
        else:
            shape = self._chain.shapes(items.shape[1:], items.dtype, device_of(items))[-1]
            parts = [xp.empty((0, *shape), self._chain.dtype)]
        parts = [xp.moveaxis(part, -1, axis) if part.ndim == 4 else part for part in parts]
        return finish(xp.ascontiguousarray(xp.concatenate(parts)))

    def then(self, other: "Model") -> Self:
        """A model that feeds this one's output to `other`, batch by batch, on the device.

        Each keeps its own layout and normalisation. The smaller `batch_size` holds for both.

        Parameters
        ----------
        other
            The model that takes this one's output as its input.

        Examples
        --------
        >>> classifier = encoder.then(ga.interop.onnx.Model("head.onnx"))
        """
        chains = self._chain, chain_of(other)
        size = min(filter(None, (chain.batch_size for chain in chains)), default=None)
        joined = copy.copy(self)
        joined._chain = Chain(chains[0].stages + chains[1].stages, size)
        return joined

    def __dask_tokenize__(self) -> object:
        return normalize_token(self._chain)

    def __repr__(self) -> str:
        first, *rest = (f"Model({stage.network.path!r})" for stage in self._chain.stages)
        return first + "".join(f".then({other})" for other in rest)


def chain_of(model: Any) -> Chain:
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a ga.interop.onnx.Model, not {type(model).__name__}")
    return model._chain
