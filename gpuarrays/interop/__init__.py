"""Adapters for PyTorch, DALI and ONNX Runtime. Each imports its library when it is first used."""

from typing import TYPE_CHECKING

from gpuarrays._util.lazy import on_first_use

__all__ = ["dali", "onnx", "torch"]

if TYPE_CHECKING:
    from gpuarrays.interop import dali, onnx, torch
else:
    __getattr__, __dir__ = on_first_use(__name__, {})
