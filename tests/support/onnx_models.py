"""Small ONNX models, and what they should give. Importing this skips a test file without ONNX."""

import numpy as np
import pytest
import scipy.ndimage
import tifffile
from numpy.testing import assert_allclose

import gpuarrays as ga

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

Model = ga.interop.onnx.Model
map_dense, map_windows = ga.interop.onnx.map_dense, ga.interop.onnx.map_windows
EXACT = {"provider_options": {"use_tf32": False}}
WEIGHTS = np.random.default_rng(1).normal(size=(3, 5)).astype("f4")
KERNEL = np.random.default_rng(2).normal(size=(2, 3, 3, 3)).astype("f4")

HAS_CUDA = "CUDAExecutionProvider" in ort.get_available_providers()
NO_CUDA = "this build of ONNX Runtime has no CUDA provider"
needs_cuda_provider = pytest.mark.skipif(not HAS_CUDA, reason=NO_CUDA)
any_provider = pytest.mark.filterwarnings(
    f"{'error' if HAS_CUDA else 'ignore'}:.*{NO_CUDA}:gpuarrays.errors.FallbackWarning"
)
"""Lets a test run on CuPy's arrays with a build for the CPU. Any other fallback is an error."""


def save(path, signature, body, weights=None, **options):
    """A model from ONNX's text format."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> net {signature} {{ {body} }}'
    )
    for name, values in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, path, **options)
    return path


def encoder(folder, shape="N, 3, 8, 8", out="N, 5", weights=WEIGHTS, axes="2, 3", **options):
    """The mean of each channel, times a matrix."""
    body = f"m = ReduceMean <axes = [{axes}], keepdims = 0> (x) y = MatMul(m, w)"
    signature = f"(float[{shape}] x) => (float[{out}] y)"
    return save(folder / "encoder.onnx", signature, body, {"w": weights}, **options)


def encoded(images):
    return images.mean(axis=(-3, -2)) @ WEIGHTS.astype("f8")


def convolution(folder, pad=1, shape="N, 3, H, W", out="N, 2, Y, X"):
    body = f"y = Conv <pads = [{pad}, {pad}, {pad}, {pad}]> (x, w)"
    signature = f"(float[{shape}] x) => (float[{out}] y)"
    return save(folder / "convolution.onnx", signature, body, {"w": KERNEL})


def correlated(image):
    planes = [
        sum(scipy.ndimage.correlate(image[..., c].astype("f8"), own[c]) for c in range(3))
        for own in KERNEL
    ]
    return np.stack(planes, -1)


def unary(folder, operator="Identity", kind="float[N, 3, H, W]", out=None):
    signature = f"({kind} x) => ({out or kind} y)"
    return save(folder / f"{operator}.onnx", signature, f"y = {operator}(x)")


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, "u1")


def level(backend, folder, image, chunks):
    path = folder / f"{len([*folder.iterdir()])}.tif"
    tifffile.imwrite(path, image, tile=(16, 16), photometric="rgb")
    return backend.open(path, chunks=chunks)[0]


def close(found, expected):
    assert found.shape == np.shape(expected)
    assert_allclose(found, expected, rtol=1e-4, atol=2e-3)
