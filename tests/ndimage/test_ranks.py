"""Each way to pick a rank, against a sort of every window, at the sizes where the ways differ."""

import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.graph.boundary import MODES, copy_box
from gpuarrays.model import Region
from gpuarrays.runtime.kernel import Kernel
from tests.support import ROOT, sanitised, shim

PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}
DTYPES = ["u1", "i1", "u2", "i2", "u4", "f4", "i8", "f8"]


def disc(radius, ndim=2):
    return (np.square(np.indices((2 * radius + 1,) * ndim) - radius)).sum(axis=0) <= radius**2


def speckle(*shape):
    return np.random.default_rng(0).random(shape) < 0.6


def box(*shape):
    return np.ones(shape, bool)


WINDOWS = [
    ((40, 150), box(3, 3)),
    ((37, 131), box(5, 5)),
    ((21, 70), box(7, 7)),
    ((70, 135), disc(5)),
    ((75, 70), disc(15)),
    ((40, 45, 3), box(17, 16, 1)),
    ((20, 23, 3), box(4, 2, 1)),
    ((30, 41), speckle(25, 30)),
    ((3, 150), box(1, 101)),
    ((150, 140), box(51, 1)),
    ((3000,), box(700)),
    ((5, 4), disc(12)),
    ((12, 14, 20), disc(3, 3)),
    ((2, 9, 2, 30), speckle(1, 9, 1, 12)),
]


def values_of(shape, dtype, rng):
    """The dtype's whole range, beside a flat part that is full of ties."""
    if np.dtype(dtype).kind == "f":
        values = rng.normal(size=shape).astype(dtype)
        values.flat[rng.integers(values.size, size=3)] = np.nan, np.inf, -np.inf
    else:
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        values[-len(values) // 4 :][..., ::2] = rng.choice(
            np.array([limits.min, limits.max], dtype)
        )
    values[: len(values) // 3] = rng.integers(3, size=values[: len(values) // 3].shape)
    return values


def padded(values, widths, mode):
    options = {"constant_values": 7} if mode == "constant" else {}
    return np.pad(values, widths, PADS.get(mode, mode), **options)


def check(xp, dtype, windows=WINDOWS):
    rng = np.random.default_rng(0)
    for (shape, members), mode in zip(windows, itertools.cycle(MODES)):
        values = values_of(shape, dtype, rng)
        around = padded(values, [(n // 2, (n - 1) // 2) for n in members.shape], mode)
        ranked = np.sort(sliding_window_view(around, members.shape)[..., members])
        count = ranked.shape[-1]
        for percentile in (0, 20, 50, 97, 100):
            wanted = ranked[..., min(count * percentile // 100, count - 1)]
            wanted = wanted if count * percentile >= 100 else ranked.min(axis=-1)
            options = {"footprint": members, "mode": mode, "cval": 7}
            found = ga.ndimage.percentile_filter(xp.asarray(values), percentile, **options)
            note = f"{shape} {members.shape} {mode} {percentile}"
            assert_array_equal(ga.to_numpy(found), wanted, note, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_rank_of_any_window(reader, dtype):
    check(reader.xp, dtype)


@pytest.mark.parametrize("bits", [0, 12, 13, 14, 19, 20])
def test_values_that_differ_only_in_their_low_bits(kernels, bits):
    values = np.random.default_rng(0).integers(2**bits, size=(60, 70), dtype="i4") - 2**25
    found = ga.ndimage.median_filter(kernels.xp.asarray(values), 9)
    assert_array_equal(kernels.host(found), scipy.ndimage.median_filter(values, 9))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("size", [(15, 17), (16, 16), (255, 257), (256, 256)], ids=str)
def test_a_whole_window_fits_in_one_bin(reader, size, dtype):
    """The windows are the largest for a counter of 8 and of 16 bits, and one value larger."""
    values = np.full((3, 130), 9, dtype)
    values[:, 70:] = 200
    found = ga.ndimage.median_filter(reader.xp.asarray(values), size, mode="nearest")
    assert_array_equal(reader.host(found), values)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["u1", "i2", "f8"])
def test_a_box_is_copied_from_any_view(kernels, dtype, mode):
    values = values_of((9, 70, 4), dtype, np.random.default_rng(0))
    for view in (
        lambda x: x,
        lambda x: x[..., 1],
        lambda x: x[..., :3],
        lambda x: x[::-2, ::-1],
        lambda x: x[:1, :, :1],
        lambda x: x.transpose(2, 0, 1),
        lambda x: x.reshape(3, 3, 2, 5, 7, 2, 2),
    ):
        given = view(values)
        widths = [(11, 2), (3, 20), *[(0, 0)] * (given.ndim - 2)]
        spans = (range(-a, n + b) for (a, b), n in zip(widths, given.shape, strict=True))
        found = copy_box(view(kernels.xp.asarray(values)), Region(tuple(spans)), mode, 7)
        assert_array_equal(kernels.host(found), padded(given, widths, mode), strict=True)


@pytest.mark.parametrize("shape", [(41, 37), (1100, 1), (11, 12, 13)], ids=str)
def test_more_weights_than_scipy_is_given_at_once(shape):
    rng = np.random.default_rng(0)
    values, weights = rng.random((8,) * len(shape)), rng.normal(size=shape)
    around = padded(values, [(n // 2, (n - 1) // 2) for n in shape], "reflect")
    wanted = np.tensordot(sliding_window_view(around, shape), weights, len(shape))
    assert_allclose(ga.ndimage.correlate(values, weights), wanted, atol=1e-11)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f8"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("median_filter", {"size": (1, 9, 9)}),
        ("median_filter", {"size": (5, 3, 3)}),
        ("grey_opening", {"size": 51}),
        ("grey_closing", {"footprint": disc(15), "axes": (1, 2)}),
        ("binary_opening", {"structure": box(1, 41, 41), "iterations": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stencil_declares_the_memory_of_the_kernels(monkeypatch, name, options, dtype):
    monkeypatch.setattr(Kernel, "takes", staticmethod(lambda block: True))
    monkeypatch.setattr(Kernel, "launch", lambda *arguments: None)
    for module in ("sweeps", "binary"):
        monkeypatch.setattr(f"gpuarrays.ndimage.{module}.apply_stencil", lambda stencil, _: stencil)
    values = np.zeros((2, 700, 800), dtype)
    stencil = getattr(ga.ndimage, name)(values, **options)
    tracemalloc.start()
    stencil.function(values, Region.whole(values.shape))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= stencil.bytes_per_value * values.size < 4 * peak


LARGE_WINDOWS = """
import resource
import numpy as np, scipy.ndimage
from gpuarrays import ndimage
values, disc = np.random.default_rng(0).random((200, 200)), np.hypot(*np.ogrid[-75:76, -75:76]) < 75
ndimage.median_filter(values, 3)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
ndimage.median_filter((255 * values).astype("u1"), 151)
ndimage.percentile_filter(values, 10, footprint=np.eye(151) + np.eye(151)[::-1])
ndimage.grey_opening(values, footprint=disc)
ndimage.binary_closing(values > 0.5, disc)
ndimage.correlate(values[:80, :80], np.ones((75, 75)))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.slow
def test_large_windows_take_little_of_the_hosts_memory():
    """SciPy takes 4 GB for this median. It allocates in C, so only the process's size shows it."""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", LARGE_WINDOWS], cwd=ROOT))
    assert kilobytes < 40_000


@pytest.mark.slow
def test_no_access_is_out_of_bounds():
    assert "checked" in sanitised.run("tests.ndimage.test_ranks")


if __name__ == "__main__":
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    for dtype in ("u1", "u2"):
        check(np, dtype, [((9, 131), box(3, 3)), ((50, 21, 3), speckle(16, 9, 1))])
    print("checked")
