"""Warping, resampling, deconvolution and registration, for gpuarrays and a peer, with checks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.ndimage

import gpuarrays as ga
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import check_sum
from gpuarrays.runtime.arrays import module_of

_COS, _SIN = np.cos(np.radians(5)), np.sin(np.radians(5))
_TURN = np.array([[_COS, -_SIN, 0], [_SIN, _COS, 0], [0, 0, 1]])
_MPP, _NEW_MPP = 0.25, 0.55
_STEP = _NEW_MPP / _MPP
_ITERATIONS, _UPSAMPLING, _SHIFT = 20, 10, (37, -52)
_CHECKED_EDGE, _SAMPLES, _SUM_TOLERANCE = 64, 1000, 5e-3


def _as_it_is(x: Any) -> Any:
    return x


def _level(mosaic: Mosaic) -> Any:
    return ga.open(mosaic.path)[0][: mosaic.size, : mosaic.size]


@dataclass(frozen=True)
class Transform:
    title: str
    ours: Callable[[Any], Any]
    peer: str
    ways: Callable[[Any], list[Callable[[], Any]]]
    """The peer's calls on a CuPy array. One that works on each colour gives a list."""
    difference: Callable[[Mosaic, Any], float]
    """The largest one between part of a result and the reference."""
    tolerance: float
    total: Callable[[Mosaic], float] | None = None
    """About what the result adds up to. Without it, gpuarrays too starts from pixels on the GPU."""
    prepare: Callable[[Any], Any] = _as_it_is
    """Makes the input from RGB."""
    open: Callable[[Mosaic], Any] = _level

    def from_file(self, mosaic: Mosaic) -> Any:
        """The lazy result."""
        return self.ours(self.prepare(self.open(mosaic)))

    def check_total(self, mosaic: Mosaic, found: float) -> None:
        check_sum(found, self.total(mosaic), _SUM_TOLERANCE)


def _middle(result: Any) -> tuple[Any, Any]:
    """The indices of the rows, and of the columns, of a square there, and its values."""
    start = max(0, len(result) - _CHECKED_EDGE) // 2
    values = np.asarray(ga.to_numpy(result[start:, start:][:_CHECKED_EDGE, :_CHECKED_EDGE]))
    return start + np.arange(len(values)), values


def _offset(size: int) -> Any:
    """That of a turn about the centre."""
    centre = np.array([size - 1, size - 1, 0]) / 2
    return centre - _TURN @ centre


def _turned(x: Any) -> Any:
    return ga.ndimage.affine_transform(x, _TURN, _offset(len(x)), order=1)


def _turned_by_cupy(x: Any) -> list[Callable[[], Any]]:
    import cupy
    from cupyx.scipy.ndimage import affine_transform

    turn, offset, planes = cupy.asarray(_TURN), _offset(len(x)).tolist(), _planes(x)
    flat = partial(affine_transform, matrix=turn[:2, :2].copy(), offset=offset[:2], order=1)
    return [partial(affine_transform, x, turn, offset, order=1), lambda: [*map(flat, planes)]]


def _planes(x: Any) -> list[Any]:
    return [x[..., colour].copy() for colour in range(3)]


def _turned_at(mosaic: Mosaic, indices: Any) -> Any:
    """SciPy's result in those rows and columns."""
    places = np.stack(np.meshgrid(indices, indices, indexing="ij"), -1)
    places = places @ _TURN[:2, :2].T + _offset(mosaic.size)[:2]
    inside = ((places >= 0) & (places <= mosaic.size - 1)).all(axis=-1, keepdims=True)
    sample = partial(scipy.ndimage.map_coordinates, output=float, order=1, mode="grid-wrap")
    colours = [sample(plane, np.moveaxis(places, -1, 0)) for plane in _planes(mosaic.pattern)]
    return np.dstack(colours) * inside


def _turn_difference(mosaic: Mosaic, result: Any) -> float:
    indices, found = _middle(result)
    return float(abs(found - _turned_at(mosaic, indices).round()).max())


def _turned_total(mosaic: Mosaic) -> float:
    indices = np.linspace(0, mosaic.size - 1, min(mosaic.size, _SAMPLES)).round()
    return _turned_at(mosaic, indices).mean() * 3 * mosaic.size**2


def _resampled(mosaic: Mosaic) -> Any:
    edge = round(mosaic.size / _STEP)
    return ga.open(mosaic.path, mpp=_MPP).at(mpp=_NEW_MPP)[0][:edge, :edge]


def _resized_by_cucim(x: Any) -> list[Callable[[], Any]]:
    from cucim.skimage.transform import resize

    shape, planes = (round(len(x) / _STEP),) * 2, _planes(x)
    smaller = partial(resize, output_shape=shape, order=1, preserve_range=True, anti_aliasing=True)
    return [partial(smaller, x), lambda: [*map(smaller, planes)]]


def _area_difference(mosaic: Mosaic, result: Any) -> float:
    indices, found = _middle(result)
    low, high = indices[:, None] * _STEP, (indices[:, None] + 1) * _STEP
    under = np.arange(int(low.min()), min(mosaic.size, int(high.max()) + 1))
    shares = (np.minimum(under + 1, high) - np.maximum(under, low)).clip(0)
    shares /= shares.sum(axis=1, keepdims=True)
    means = np.einsum(
        "ay,yxc,bx->abc", shares, mosaic.expected(under, under), shares, optimize=True
    )
    return float(abs(found - means.round()).max())


def _green(x: Any) -> Any:
    return x[..., 1].astype("f4")


def _volume(x: Any) -> Any:
    """The green channel's 10 x 10 squares, as planes."""
    edge = len(x) // 10
    squares = _green(x[: 10 * edge, : 10 * edge]).reshape(10, edge, 10, edge)
    return squares.swapaxes(1, 2).reshape(100, edge, edge)


def _deconvolution(psf_shape: tuple[int, ...], prepare: Any, total: Any = None) -> Transform:
    places = np.meshgrid(*(np.linspace(-3, 3, k) for k in psf_shape), indexing="ij")
    psf = np.exp(-0.5 * np.square(places).sum(axis=0)).astype("f4")
    psf /= psf.sum()
    options = {"num_iter": _ITERATIONS, "clip": False}

    def ways(x: Any) -> list[Callable[[], Any]]:
        import cupy
        from cucim.skimage.restoration import richardson_lucy

        return [partial(richardson_lucy, x, cupy.asarray(psf), **options)]

    def difference(mosaic: Mosaic, result: Any) -> float:
        """In a corner. What lies four times as far out bears on it by less than the rounding."""
        from skimage.restoration import richardson_lucy

        corner, near = (tuple(slice(n * k) for k in psf_shape) for n in (2, 8))
        every = range(min(mosaic.size, 8 * psf_shape[0]) if total else mosaic.size)
        expected = richardson_lucy(prepare(mosaic.expected(every, every))[near], psf, **options)
        return float(abs(np.asarray(ga.to_numpy(result[corner])) - expected[corner]).max())

    shape = " x ".join(map(str, psf_shape))
    title = f"Richardson-Lucy, {_ITERATIONS} iterations, PSF of {shape}"
    ours = partial(ga.fft.richardson_lucy, psf=psf, **options)
    return Transform(title, ours, "cuCIM", ways, difference, 0.05, total, prepare)


def _pair(x: Any) -> Any:
    """Noise makes the mosaic's periods differ, so that only one shift is right."""
    noise = np.random.default_rng(0).random(x.shape[:2], "f4") * 20
    image = _green(x) + module_of(x).asarray(noise)
    return image, np.roll(image, _SHIFT, (0, 1))


def _registered_by_cucim(pair: Any) -> list[Callable[[], Any]]:
    from cucim.skimage.registration import phase_cross_correlation

    return [partial(phase_cross_correlation, *pair, upsample_factor=_UPSAMPLING)]


TRANSFORMS = {
    "affine": Transform(
        "Linear affine of RGB, a turn of 5 degrees",
        *(_turned, "CuPy", _turned_by_cupy, _turn_difference, 1, _turned_total),
    ),
    "resample": Transform(
        f"`slide.at(mpp={_NEW_MPP})` from {_MPP}, in pixels of the source",
        *(_as_it_is, "cuCIM", _resized_by_cucim, _area_difference, 1),
        total=lambda mosaic: mosaic.total() * (round(mosaic.size / _STEP) / mosaic.size) ** 2,
        open=_resampled,
    ),
    # The iterations keep the image's sum.
    "deconvolve": _deconvolution((25, 25), _green, lambda part: part.counts()[1] @ np.arange(256)),
    "deconvolve-3d": _deconvolution((15, 9, 9), _volume),
    "register": Transform(
        f"Phase correlation, upsampled {_UPSAMPLING} times",
        lambda pair: ga.fft.phase_cross_correlation(*pair, upsample_factor=_UPSAMPLING),
        "cuCIM",
        _registered_by_cucim,
        lambda _, result: float(abs(np.add([*map(float, result[0])], _SHIFT)).max()),
        tolerance=0,
        prepare=_pair,
    ),
}
