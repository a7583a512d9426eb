"""One session of a model in each process, run through I/O binding on either provider."""

import math
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.interop.onnx.files import File, Port
from gpuarrays.interop.onnx.providers import Options, guarded, open_session
from gpuarrays.model import Block, Device
from gpuarrays.runtime.arrays import address_of, device_of, finish, module_for, to_device
from gpuarrays.workers.warn import fall_back

_MOST_SESSIONS = _MOST_BINDINGS = 8
"""A sweep over checkpoints, or over constants, must not keep them all on the GPU."""
_ALIGNMENT = 256
"""That of ``cudaMalloc``. The CUDA provider's vector loads take it for granted."""


@dataclass(frozen=True)
class Network:
    """What a session is made from."""

    files: tuple[File, ...]
    """The model, and then its external data."""
    options: Options

    @property
    def path(self) -> str:
        return self.files[0].path

    def check(self) -> None:
        for file in self.files:
            file.check()

    def session(self, gpu: int | None) -> "Session":
        """This process's. A fallback is announced to each caller, whose settings may differ."""
        self.check()  # A session may map its external data, and then changes with it.
        session = _session(self, gpu)
        if session.fallback:
            fall_back("provider", session.fallback)
        return session


class Constant(NamedTuple):
    """An input that is the same for every batch."""

    port: Port
    shape: tuple[int, ...]
    content: bytes


@dataclass(frozen=True)
class Wiring:
    """Which values go in and come out."""

    input: Port
    outputs: tuple[Port, ...]
    constants: tuple[Constant, ...]


def gpu_of(array: Block) -> int | None:
    return getattr(array.device, "id", 0) if device_of(array) == "cuda" else None


class Session:
    """Threads take turns at it. A binding is not thread-safe, and each run needs its own memory."""

    def __init__(self, network: Network, gpu: int | None) -> None:
        self._path = network.path
        self._session, self._gpu, self.fallback = open_session(self._path, gpu, network.options)
        network.check()
        self._device: Device = "cpu" if self._gpu is None else "cuda"
        self._lock = threading.Lock()
        self._bindings: dict[Wiring, tuple[Any, list[Block]]] = {}
        """With the constants that are bound, of which ONNX Runtime keeps only the addresses."""

    def run(self, wiring: Wiring, batch: Block) -> list[Block]:
        """The outputs for a C-contiguous batch: complete, in new memory, on the batch's device."""
        xp = module_for(self._device)
        values = to_device(batch, self._device)
        if self._device == "cuda" and address_of(values) % _ALIGNMENT:
            values = values.copy()
        shapes = (_declared_shape(port, len(values)) for port in wiring.outputs)
        pairs = zip(shapes, wiring.outputs, strict=True)
        buffers = [xp.empty(shape, port.dtype) if shape else None for shape, port in pairs]
        # ONNX Runtime works on a stream of its own. Ours may still be writing the input, or using
        # the memory that the pool has just given out for the outputs.
        finish(values)
        with self._lock:
            doing = f"run {self._path} on a batch of shape {values.shape}"
            results = guarded(lambda: self._run(wiring, values, buffers), doing, self._gpu)
        return [finish(to_device(result, device_of(batch))) for result in results]

    def _run(self, wiring: Wiring, values: Block, buffers: list[Block | None]) -> list[Block]:
        binding = self._binding(wiring)
        try:
            binding.bind_input(wiring.input.name, *self._describe(values))
            for port, buffer in zip(wiring.outputs, buffers, strict=True):
                where = self._place if buffer is None else self._describe(buffer)
                binding.bind_output(port.name, *where)
            self._session.run_with_iobinding(binding)  # It waits for its stream before it returns.
            made = zip(buffers, binding.get_outputs(), wiring.outputs, strict=True)
            return [self._copy(it, port.dtype) if own is None else own for own, it, port in made]
        finally:
            binding.clear_binding_outputs()  # Or the next run would write into the same memory.

    def _binding(self, wiring: Wiring) -> Any:
        if wiring not in self._bindings:
            binding, held = self._session.io_binding(), []
            for port, shape, content in wiring.constants:
                values = np.frombuffer(content, port.dtype).reshape(shape).copy()
                held.append(finish(to_device(values, self._device)))
                binding.bind_input(port.name, *self._describe(held[-1]))
            if len(self._bindings) == _MOST_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[wiring] = binding, held
        return self._bindings[wiring][0]

    @property
    def _place(self) -> tuple[Any, ...]:
        return self._device, self._gpu or 0

    def _describe(self, array: Block) -> tuple[Any, ...]:
        assert array.flags.c_contiguous  # A binding has no strides.
        return *self._place, array.dtype.type, array.shape, address_of(array)

    def _copy(self, value: Any, dtype: np.dtype[Any]) -> Block:
        """Out of ONNX Runtime's arena, which reuses memory with no regard for our streams."""
        if self._gpu is None:
            return value.numpy().copy()
        cupy, shape = module_for("cuda"), tuple(value.shape())
        result = cupy.empty(shape, dtype)
        if size := math.prod(shape) * dtype.itemsize:
            memory = cupy.cuda.UnownedMemory(value.data_ptr(), size, None, self._gpu)
            result[...] = cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
        return finish(result)


_session = per_process(_MOST_SESSIONS)(Session)


def _declared_shape(port: Port, count: int) -> tuple[int, ...] | None:
    """That of an output for a batch of `count`, if it is known before the run."""
    if port.item_shape is None or not port.fits(shape := (count, *port.item_shape)):
        return None
    return shape
