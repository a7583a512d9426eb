"""The kernels that correlate with 1-D weights, bit for bit against a sum taken tap by tap."""

import itertools

import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.graph import apply_stencil
from gpuarrays.graph.boundary import MODES
from gpuarrays.model import Region, along
from gpuarrays.ndimage.line import Line
from gpuarrays.ndimage.plane import passes
from gpuarrays.runtime.arrays import cast
from tests.support import sanitised, shim

PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}
TYPES = [("u1", "f4", "f4"), ("f4", "f4", "f4"), ("f8", "f8", "i2")]


def expected(lines, block, place, real, dtype):
    block = block.astype(real)
    for line in lines:
        options = {"constant_values": line.cval} if line.mode == "constant" else {}
        widths = [(line.before, line.depth) if n == line.axis else (0, 0) for n in range(4)]
        padded = np.pad(block, widths, PADS.get(line.mode, line.mode), **options)
        span, block = place.spans[line.axis], real.type(0)
        for tap, weight in enumerate(line.weights):
            under = along(line.axis, slice(span.start + tap, span.stop + tap))
            block += real.type(weight) * padded[under]
        block /= real.type(line.divisor)
    return cast(block, dtype)


def cases(rng):
    """The height, the width and the channels; and the taps along y, if any, and along x."""
    for taps in range(1, 36):  # Every remainder, on each kernel.
        yield from (((1, 60, 19), 0, taps), ((21, 300, 3), 36 - taps, taps))
    for channels in (*range(1, 19), 24, 49):  # Rows of several steps and stretches.
        yield (18, 2000 // channels, channels), *rng.integers(1, 2 + 60 // channels, 2).tolist()
        yield (channels, 5000 // channels, channels), 0, int(rng.integers(1, 40))
    for height, width, channels, taps in itertools.product((1, 2, 26), (1, 3, 40), (1, 4), (2, 61)):
        yield (height, width, channels), taps, taps
    # The longest weights that fit in shared memory, as floats and as doubles, and one more.
    for taps in (57, 58, 177, 178):
        yield (40, 50, 1), taps, 3
    for channels, longest in (
        (1, (317, 319, 897)),
        (3, (103, 105, 289, 293)),
        (10, (29, 31, 76, 81)),
    ):
        for taps in sorted({*longest, *(n + 1 for n in longest)}):
            yield (9, 2400 // channels, channels), 5, taps
    yield from (((9, 700, 1), 177, 317), ((9, 700, 1), 57, 319))  # The longest along both.


def random_line(rng, axis, taps, divisor):
    # Exact products make a fused multiply-add round as NumPy does. The order still matters.
    weights = rng.choice((-1, 1), taps) * 2.0 ** rng.integers(-20, 3, taps)
    origin = int(rng.integers(taps)) - taps // 2
    return Line(axis, tuple(weights), str(rng.choice(MODES)), rng.uniform(0, 9), origin, divisor)


def filtered(xp, lines, block, place, real, dtype):
    *earlier, last = passes(lines, block.shape, real)
    block = xp.asarray(block)
    for one in earlier:
        block = one(block, place, real, real)
    return ga.to_numpy(last(block, place, real, dtype))


def check(xp, types):
    given, real, dtype = map(np.dtype, types)
    rng = np.random.default_rng(0)
    for shape, down, across in cases(rng):
        block = rng.uniform(0, 256, (2, *shape)).astype(given)
        lines = [random_line(rng, 1, down, 1)] if down else []
        lines.append(random_line(rng, 2, across, int(rng.choice((1, 3)))))
        whole = trimmed = Region.whole(block.shape)
        for line in lines:
            length = block.shape[line.axis]
            low, high = rng.integers(0, length // 8 + 1, 2).tolist()
            trimmed = trimmed.replace(line.axis, range(low, length - high))
        for place in (whole, trimmed):
            job = (lines, block, place, real, dtype)
            note = f"{shape} {place} {lines}"
            np.testing.assert_array_equal(filtered(xp, *job), expected(*job), note, strict=True)


@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_sums_are_taken_in_the_order_of_the_taps(kernels, types):
    check(kernels.xp, types)


@pytest.mark.parametrize("channels", [3, 40])
def test_a_nan_reaches_only_the_results_that_it_is_part_of(kernels, channels):
    block, real = np.ones((1, 40, 900, channels), "f4"), np.dtype("f4")
    block[0, ::23, ::101, 1] = np.nan
    lines = [Line(1, (1,) * 6, "reflect", 0), Line(2, (1,) * 19, "reflect", 0)]
    job = (lines, block, Region.whole(block.shape), real, real)
    np.testing.assert_array_equal(filtered(kernels.xp, *job), expected(*job))


@pytest.mark.parametrize("real", ["f4", "f8"])
def test_no_block_takes_more_passes_than_its_array(real):
    """A filter declares its memory from the array's shape."""
    for taps in range(1, 500):
        lines = [Line(0, (1,) * 9, "reflect", 0), Line(1, (1,) * taps, "reflect", 0)]
        counts = [len(passes(lines, (99, 3, n), np.dtype(real))) for n in range(1, 60)]
        assert counts == sorted(counts), taps


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "output", "sigma", "most"),
    [
        ("u1", "f4", (0, 4, 4), 5),
        ("u1", "u1", (0, 4, 4), 2),
        ("u2", "f4", (0, 60, 4), 8),
        ("u1", "u1", (1, 2, 2), 9),
    ],
)
def test_a_filter_keeps_to_the_memory_it_declares(
    monkeypatch, peak_device_memory, dtype, output, sigma, most
):
    import cupy

    stencils = []

    def note(stencil, array):
        stencils.append(stencil)
        return apply_stencil(stencil, array)

    monkeypatch.setattr("gpuarrays.ndimage.separable.apply_stencil", note)
    base = cupy.ones((8, 512, 512, 4), dtype)
    view = base[..., :3]
    ga.ndimage.gaussian_filter(view, sigma, output=output, axes=(0, 1, 2))
    assert stencils[0].bytes_per_value == most
    assert peak_device_memory() - base.nbytes <= most * view.size + 4096


@pytest.mark.slow
def test_no_access_is_out_of_bounds():
    assert "checked" in sanitised.run("tests.ndimage.test_line")


if __name__ == "__main__":
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    check(np, TYPES[0])
    print("checked")
