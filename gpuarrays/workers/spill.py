"""Where a worker keeps its results: on the GPU within a budget, and otherwise on the host."""

import asyncio
import threading
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from typing import Any

from dask.sizeof import sizeof

from gpuarrays.errors import DeviceMemoryError
from gpuarrays.workers.serialize import SENDING, HostCopy, device_arrays

Allocation = tuple[int, int]
"""An address and a size. A view counts as all that it keeps alive, and views share the count."""


class DeviceBuffer(MutableMapping[Any, object]):
    """Stands before a worker's own `host` store, which goes on spilling to disk.

    The least recently used values leave the GPU first. One that comes back keeps its copy on the
    host, so passes over a level that does not fit copy it in one direction only.

    `limit` gives the bytes that may stay on the GPU. A value that the worker is about to send is
    passed through `for_sending`, from wherever it is.
    """

    def __init__(
        self,
        host: MutableMapping[Any, object],
        limit: Callable[[], float],
        for_sending: Callable[[object], object],
    ) -> None:
        self._host, self._limit, self._for_sending = host, limit, for_sending
        self._device: OrderedDict[Any, tuple[object, set[Allocation]]] = OrderedDict()
        self._users: Counter[Allocation] = Counter()
        self._lock = threading.RLock()
        self.device_bytes = 0

    def __setitem__(self, key: Any, value: object) -> None:
        with self._lock:
            if key in self:
                del self[key]
            if not self._keep(key, value):
                self._host[key] = value
            try:
                self._make_room(0)
            except BaseException:
                del self[key]  # The worker takes a failure to mean that nothing was stored.
                raise

    def __getitem__(self, key: Any) -> object:
        with self._lock:
            if key in self._device:
                self._device.move_to_end(key)
                value, _ = self._device[key]
                return self._for_sending(value) if SENDING else value
            if not isinstance(value := self._host[key], HostCopy):
                return value
            if SENDING:
                return self._for_sending(value)
            self._make_room(sizeof(value))
            self._keep(key, restored := _restored(value))
            return restored

    def __delitem__(self, key: Any) -> None:
        with self._lock:
            if key not in self:
                raise KeyError(key)
            if key in self._device:
                self._drop(key)
            if key in self._host:
                del self._host[key]

    def __contains__(self, key: object) -> bool:
        with self._lock:
            return key in self._device or key in self._host

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            return iter(self._device.keys() | set(self._host))

    def __len__(self) -> int:
        with self._lock:
            return len(self._host) + sum(key not in self._host for key in self._device)

    def __getattr__(self, name: str) -> Any:
        """What the worker's memory monitor and its metrics ask of the host's store."""
        return getattr(self._host, name)

    def evict(self) -> int:
        """From the host to the disk, if the host's store does that."""
        with self._lock:
            return int(getattr(self._host, "evict", lambda: -1)())

    def spill_while(self, crowded: Callable[[], bool]) -> None:
        """Any thread may call this."""
        while self._device and crowded():
            with self._lock:
                if self._device and crowded():
                    self._spill(next(iter(self._device)))

    def _make_room(self, size: int) -> None:
        self.spill_while(lambda: self.device_bytes + size > self._limit())

    def _keep(self, key: Any, value: object) -> bool:
        """Returns whether the value is one for the GPU."""
        if held := {(array.data.mem.ptr, array.data.mem.size) for array in device_arrays(value)}:
            self._device[key] = value, held
            self.device_bytes += sum(size for at, size in held if not self._users[at, size])
            self._users.update(held)
        return bool(held)

    def _spill(self, key: Any) -> None:
        if key not in self._host:
            self._host[key] = HostCopy.of(self._device[key][0])
        self._drop(key)

    def _drop(self, key: Any) -> None:
        for allocation in self._device.pop(key)[1]:
            self._users[allocation] -= 1
            if not self._users[allocation]:
                del self._users[allocation]
                self.device_bytes -= allocation[1]


def _restored(value: HostCopy) -> object:
    try:
        return value.on_device()
    except DeviceMemoryError as error:
        # The worker's log will keep the frame that holds the task's other inputs.
        with suppress(RuntimeError):
            asyncio.get_running_loop().call_soon(_clear_frames, error)
        raise


def _clear_frames(error: BaseException) -> None:
    traceback.clear_frames(error.__traceback__)
