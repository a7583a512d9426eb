"""Task results with their CuPy arrays moved to the host, to be spilled or sent.

Arrays are found in lists, tuples and dicts of modest size and depth. The rest is left to pickle.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from numpy.typing import NDArray

from gpuarrays._util.optional import loaded
from gpuarrays.model import Block
from gpuarrays.runtime import pinned
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.memory import explain_if_full
from gpuarrays.workers.context_loss import watched

_CONTAINERS = (list, tuple, dict)
_DEPTH, _MOST_ITEMS = 4, 10_000
"""They bound the search, which holds up the worker, and end it in a value that contains itself."""


class Mark:
    """Tells the code under one of a worker's calls which call that is."""

    def __init__(self, name: str) -> None:
        self._marks: ContextVar[list[bool]] = ContextVar(name)

    def __bool__(self) -> bool:
        return bool(self._marks.get(None))

    def on(self, call: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        @wraps(call)
        async def marked(*args: Any, **kwargs: Any) -> Any:
            token = self._marks.set(mark := [True])
            try:
                return await call(*args, **kwargs)
            finally:
                mark.clear()  # Tasks that the call has started keep a copy of its context.
                self._marks.reset(token)

        return marked


SENDING, STORING = Mark("sending"), Mark("storing")
"""Values that leave or enter a worker's store need not visit the GPU."""


def pickle_cupy_arrays() -> None:
    """Make distributed pickle CuPy arrays in this process, if it is in use here.

    Its own serialiser imports rmm or numba, and fails without trying pickle when both are absent.
    """
    if loaded("distributed"):
        from distributed.protocol import dask_serialize

        dask_serialize.register_lazy("cupy", lambda: None)


def device_arrays(value: object, depth: int = _DEPTH) -> Iterator[Block]:
    kind = _device_array()
    if type(value) is kind:
        yield value
    elif depth:
        for item in _items(value, kind):
            yield from device_arrays(item, depth - 1)


@dataclass(frozen=True)
class _HostArray:
    values: NDArray[Any]
    """With the axes in the order of their strides, so that a transposed array needs no copy."""
    axes: list[int]

    @classmethod
    def of(cls, array: Block) -> "_HostArray":
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        return cls(pinned.download(array.transpose(order)), np.argsort(order).tolist())

    def on_device(self) -> Block:
        return pinned.upload(self.values).transpose(self.axes)

    def on_host(self) -> NDArray[Any]:
        return self.values.transpose(self.axes)

    def __sizeof__(self) -> int:
        return self.values.nbytes


@dataclass(frozen=True)
class Hosted:
    """A value that is on the host for now. It pickles as itself, as for the disk."""

    value: object

    @classmethod
    def of(cls, value: object) -> "Hosted":
        with watched():
            return cls(_replaced(value, _device_array(), _HostArray.of))

    def on_device(self) -> object:
        with watched():
            return explain_if_full(lambda: _replaced(self.value, _HostArray, _HostArray.on_device))

    def __sizeof__(self) -> int:
        return int(sizeof(self.value))


@dataclass(frozen=True)
class Outgoing:
    """Unpickles as its value: with CuPy arrays where there is a GPU, and else with NumPy's."""

    value: object

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.value if isinstance(self.value, Hosted) else Hosted.of(self.value),)

    def __sizeof__(self) -> int:
        return int(sizeof(self.value))


def _arrive(hosted: Hosted) -> object:
    from gpuarrays.workers.install import equip

    if STORING:
        return hosted  # The GPU may be full, and distributed does not recover from an error here.
    if why_no_gpu():
        return _replaced(hosted.value, _HostArray, _HostArray.on_host)
    equip()  # This worker may never run a task of ours, and yet have to pass the value on.
    return hosted.on_device()


def _device_array() -> type | None:
    return getattr(loaded("cupy"), "ndarray", None)


def _items(value: Any, kind: type | None) -> Any:
    """What a container holds, if that could lead to a `kind`."""
    if not (type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_make"))):
        return ()
    if len(value) > _MOST_ITEMS:
        return ()
    items = value.values() if isinstance(value, dict) else value
    leads = any(each is kind or issubclass(each, _CONTAINERS) for each in set(map(type, items)))
    return items if leads else ()


def _replaced(
    value: Any, kind: type | None, change: Callable[[Any], object], depth: int = _DEPTH
) -> Any:
    if type(value) is kind:
        return change(value)
    if not (depth and (items := _items(value, kind))):
        return value
    items = [_replaced(item, kind, change, depth - 1) for item in items]
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True))
    return getattr(type(value), "_make", type(value))(items)
