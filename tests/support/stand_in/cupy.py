"""Enough of CuPy, in the host's memory, for real workers to hold, spill and send blocks in CI.

It has no kernels. Like CuPy's, its pickles need this module, and its context can be lost.
"""

import gc
import weakref
from types import SimpleNamespace

import numpy as np

_sizes = {}


class CUDARuntimeError(RuntimeError):
    status = 700


class OutOfMemoryError(MemoryError):
    pass


def _allocate(size):
    if _state.limit and _used() + size > _state.limit:
        gc.collect()
        if _used() + size > _state.limit:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")


_state = SimpleNamespace(lost=False, limit=None, allocator=_allocate)


def _call():
    if _state.lost:
        raise CUDARuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def _owner(array):
    owner = array
    while (array := getattr(array, "base", None)) is not None:
        owner = array if isinstance(array, np.ndarray) else owner
    return owner


class ndarray(np.ndarray):
    def __new__(cls, shape, dtype, memory):
        return empty(shape, dtype)

    def __array_finalize__(self, source):
        owner = _owner(self)
        if id(owner) not in _sizes:
            _state.allocator(owner.nbytes)
            _sizes[id(owner)] = owner.nbytes
            weakref.finalize(owner, _sizes.pop, id(owner), None)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array.view(ndarray)

    def __array_function__(self, function, types, args, kwargs):
        result = super().__array_function__(function, types, args, kwargs)
        return result.view(ndarray) if type(result) is np.ndarray else result

    def __reduce_ex__(self, protocol):
        return asarray, (self.get(),)

    @property
    def data(self):
        return SimpleNamespace(mem=SimpleNamespace(ptr=id(_owner(self)), size=_owner(self).nbytes))

    def get(self, out=None):
        _call()
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self
        return out

    def set(self, values):
        self[...] = values


def asarray(values):
    _call()
    return values if isinstance(values, ndarray) else np.array(values).view(ndarray)


def ascontiguousarray(array):
    return array if array.flags.c_contiguous else array.copy()


def empty(shape, dtype=float):
    _call()
    return np.empty(shape, dtype).view(ndarray)


def _as_strided(array, shape, strides):
    view = np.lib.stride_tricks.as_strided(np.asarray(array), shape, strides)
    return view.view(ndarray)


def lose_context():
    _state.lost = True


def _used():
    return sum(_sizes.copy().values())


def get_default_memory_pool():
    return SimpleNamespace(
        used_bytes=_used,
        total_bytes=_used,
        free_bytes=int,
        free_all_blocks=int,
        set_limit=lambda size: setattr(_state, "limit", size),
    )


lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))
cuda = SimpleNamespace(
    compiler=SimpleNamespace(_compile_module_with_cache=None),
    get_allocator=lambda: _state.allocator,
    set_allocator=lambda allocator: setattr(_state, "allocator", allocator),
    MemoryPointer=lambda *_: None,
    UnownedMemory=lambda *_, **__: None,
    driver=SimpleNamespace(ctxGetCurrent=int),
    runtime=SimpleNamespace(CUDARuntimeError=CUDARuntimeError),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    get_current_stream=lambda: SimpleNamespace(done=False, synchronize=_call),
)


def __getattr__(name):
    return getattr(np, name)
