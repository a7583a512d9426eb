"""The kernels that correlate along one axis, bit for bit against a sum taken tap by tap."""

import itertools

import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.graph.boundary import MODES
from gpuarrays.ndimage.line import Line
from gpuarrays.runtime.arrays import cast
from tests.support import sanitised, shim

PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}
TYPES = [("u1", "f4", "f4"), ("f4", "f4", "f4"), ("f8", "f8", "i2")]


def expected(line, block, span, real, dtype):
    options = {"constant_values": line.cval} if line.mode == "constant" else {}
    widths = ((0, 0), (line.before, line.depth), (0, 0))
    padded = np.pad(block.astype(real), widths, PADS.get(line.mode, line.mode), **options)
    sums = np.zeros((len(block), len(span), block.shape[2]), real)
    for tap, weight in enumerate(line.weights):
        sums += real.type(weight) * padded[:, span.start + tap : span.stop + tap]
    return cast(sums / real.type(line.divisor), dtype)


def cases(rng):
    """The length of the axis, how many lines are interleaved, and the taps."""
    for taps in range(1, 36):  # Every remainder, on both kernels.
        yield from ((60, 19, taps), (800, 3, taps))
    for inner in range(1, 19):  # Rows of several stretches.
        yield 5000 // inner, inner, int(rng.integers(1, 40))
    for length, inner, taps in itertools.product((1, 2, 3, 26), (1, 10), (2, 61)):
        yield length, inner, taps
    # The longest weights that fit in shared memory, as floats and as doubles, and one more.
    for inner, longest in ((1, (897, 897)), (3, (289, 293)), (10, (76, 81))):
        for taps in {*longest, *(n + 1 for n in longest)}:
            yield 2400 // inner, inner, taps


def check(xp, types):
    given, real, dtype = map(np.dtype, types)
    rng = np.random.default_rng(0)
    for (length, inner, taps), mode in zip(cases(rng), itertools.cycle(MODES)):
        block = rng.uniform(0, 256, (2, length, inner)).astype(given)
        # Exact products make a fused multiply-add round as NumPy does. The order still matters.
        weights = rng.choice((-1, 1), taps) * 2.0 ** rng.integers(-20, 3, taps)
        origin = int(rng.integers(taps)) - taps // 2
        line = Line(1, tuple(weights), mode, 7.3, origin, int(rng.choice((1, 3))))
        trim = rng.integers(0, length // 16 + 1, 2)
        for span in (range(length), range(trim[0], length - trim[1])):
            found = ga.to_numpy(line(xp.asarray(block), span, real, dtype))
            wanted = expected(line, block, span, real, dtype)
            np.testing.assert_array_equal(
                found, wanted, f"{block.shape} {span} {line}", strict=True
            )


@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_sums_are_taken_in_the_order_of_the_taps(kernels, types):
    check(kernels.xp, types)


@pytest.mark.parametrize("inner", [3, 40])
def test_a_nan_reaches_only_the_results_that_it_is_part_of(kernels, inner):
    block, real = np.ones((1, 900, inner), "f4"), np.dtype("f4")
    block[0, ::101, 1] = np.nan
    line = Line(1, (1,) * 19, "reflect", 0)
    found = kernels.host(line(kernels.xp.asarray(block), range(900), real, real))
    np.testing.assert_array_equal(found, expected(line, block, range(900), real, real))


@pytest.mark.slow
def test_no_access_is_out_of_bounds():
    assert "checked" in sanitised.run("tests.ndimage.test_line")


if __name__ == "__main__":
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    check(np, TYPES[0])
    print("checked")
