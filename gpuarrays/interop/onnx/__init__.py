"""ONNX models on batches and on every window of a slide, through ONNX Runtime's I/O binding."""

from gpuarrays.interop.onnx.maps import map_dense, map_windows
from gpuarrays.interop.onnx.model import Model

__all__ = ["Model", "map_dense", "map_windows"]
