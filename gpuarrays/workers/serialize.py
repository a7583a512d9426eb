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
from gpuarrays.runtime.memory import explain_if_full
from gpuarrays.workers.context_loss import watching_context

_CONTAINERS = (list, tuple, dict)
_DEPTH, _MOST_ITEMS = 4, 10_000
"""They bound the search, which holds up the worker, and end it in a value that contains itself."""


class CallFlag:
    """True for the code that runs within one of a worker's calls, and for no other."""

    def __init__(self, name: str) -> None:
        self._raised: ContextVar[list[bool]] = ContextVar(name)

    def __bool__(self) -> bool:
        return bool(self._raised.get(None))

    def during(self, call: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        @wraps(call)
        async def flagged(*args: Any, **kwargs: Any) -> Any:
            token = self._raised.set(flag := [True])
            try:
                return await call(*args, **kwargs)
            finally:
                flag.clear()  # Tasks that the call has started keep a copy of its context.
                self._raised.reset(token)

        return flagged


SENDING, STORING = CallFlag("sending"), CallFlag("storing")
"""Values that leave or enter a worker's store need not visit the GPU."""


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
class HostCopy:
    """A result whose CuPy arrays are on the host for now. It stays so when pickled for the disk."""

    value: object

    @classmethod
    def of(cls, value: object) -> "HostCopy":
        with watching_context():
            return cls(_replaced(value, _device_array(), _HostArray.of))

    def on_device(self) -> object:
        with watching_context():
            return explain_if_full(lambda: _replaced(self.value, _HostArray, _HostArray.on_device))

    def on_host(self) -> object:
        return _replaced(self.value, _HostArray, _HostArray.on_host)

    def __sizeof__(self) -> int:
        return int(sizeof(self.value))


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
