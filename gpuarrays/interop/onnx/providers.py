"""Opening a session on the provider that suits a device, and noticing when it is another."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dask.system import CPU_COUNT

from gpuarrays._util.optional import require
from gpuarrays._util.process import per_process
from gpuarrays.errors import DeviceMemoryError, GPUArraysError, MissingLibraryError, ModelError
from gpuarrays.runtime.gpus import load_cupy
from gpuarrays.workers.local import local_workers

T = TypeVar("T")
Options = tuple[tuple[str, str], ...]

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_FULL = re.compile("Failed to allocate memory|out of memory|ALLOC_FAILED|smaller than requested")
_SHAPE_ARITHMETIC = (
    "Abs Add And Cast Ceil Clip Concat ConstantOfShape Div Equal Expand Flatten Floor Gather "
    "Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range "
    "Reciprocal ReduceMax ReduceMin ReduceProd Reshape ScatterND Shape Size Slice Split Sqrt "
    "Squeeze Sub Tile Transpose Unsqueeze Where"
)
"""ONNX Runtime keeps calculations on shapes on the CPU by choice. They are made of these."""


class Opened(NamedTuple):
    session: Any
    gpu: int | None
    """Where its inputs and outputs are bound. None is the host."""
    fallback: str | None = None
    """What runs on the CPU though a GPU was wanted, and why."""


def open_session(path: str, gpu: int | None, options: Options) -> Opened:
    ort = require("onnxruntime", "onnxruntime" if gpu is None else "'onnxruntime-gpu[cuda,cudnn]'")
    if gpu is None:
        return Opened(_create(ort, path, None, ()), None)
    if CUDA not in ort.get_available_providers():
        reason = "this build of ONNX Runtime has no CUDA provider; replace it with onnxruntime-gpu"
        return _on_cpu(_create(ort, path, None, ()), path, reason)
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24):
        raise MissingLibraryError(
            f"ONNX Runtime {ort.__version__} cannot tell which operators it leaves to the CPU: "
            "pip install 'onnxruntime-gpu>=1.24'"
        )
    _load_cuda_libraries(ort)
    try:
        session = _create(ort, path, gpu, options)
    except ModelError as error:
        if "provider option" in str(error):
            raise
        # A model that is itself at fault fails here as well.
        return _on_cpu(_create(ort, path, None, ()), path, f"on the GPU, {error}")
    if CUDA not in session.get_providers():
        reason = "the CUDA provider did not load; pip install 'onnxruntime-gpu[cuda,cudnn]'"
        return _on_cpu(session, path, reason)
    if operators := ", ".join(_left_to_the_cpu(session)):
        reason = "the CUDA provider has no kernel for their opset or dtype"
        return Opened(session, gpu, f"{path} runs its {operators} nodes on the CPU: {reason}")
    return Opened(session, gpu)


def guarded(call: Callable[[], T], doing: str, gpu: int | None) -> T:
    """Turn ONNX Runtime's errors, which share no base class and do not pickle, into ours."""

    def attempt() -> T:
        try:
            return call()
        except (GPUArraysError, MemoryError):
            raise
        except Exception as error:
            if gpu is None or not _FULL.search(str(error)):
                raise ModelError(f"ONNX Runtime cannot {doing}: {error}") from None
            remedy = (
                "Lower batch_size, or gpuarrays.device-budget, which its memory comes on top of"
            )
            message = f"ONNX Runtime has no room on the GPU to {doing}. {remedy}. {error}"
            raise DeviceMemoryError(message) from None

    try:
        return attempt()
    except DeviceMemoryError:
        load_cupy().get_default_memory_pool().free_all_blocks()  # It cannot use CuPy's cache.
    return attempt()


def _create(ort: Any, path: str, gpu: int | None, options: Options) -> Any:
    settings = ort.SessionOptions()
    # Its defaults take every core of the host, and spin on them while dask's threads decode.
    threads = sum(worker.state.nthreads for worker in local_workers())
    settings.intra_op_num_threads = min(threads or CPU_COUNT, CPU_COUNT)
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [CPU] if gpu is None else [(CUDA, {**dict(options), "device_id": str(gpu)}), CPU]
    # With its own fallback, it would swap providers after an error and only print that it had.
    return guarded(
        lambda: ort.InferenceSession(path, settings, providers, enable_fallback=False),
        f"load {path}",
        gpu,
    )


def _on_cpu(session: Any, path: str, reason: str) -> Opened:
    return Opened(session, None, f"{path} runs on the CPU provider, through host copies: {reason}")


@per_process()
def _load_cuda_libraries(ort: Any) -> None:
    """Those of NVIDIA's wheels are not on the loader's path."""
    ort.preload_dlls()


def _left_to_the_cpu(session: Any) -> list[str]:
    parts = session.get_provider_graph_assignment_info()
    nodes = {(node.op_type, part.ep_name) for part in parts for node in part.get_nodes()}
    has_shapes = any(operator in ("Shape", "Size") for operator, _ in nodes)
    excused = _SHAPE_ARITHMETIC.split() if has_shapes else []
    return sorted(operator for operator, where in nodes if where == CPU and operator not in excused)
