"""Geometric transforms give SciPy's values, whatever the chunks, the route and the device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.runtime.arrays import cast
from tests.support.arrays import ALL_MODES, cases, check, forms

pytestmark = pytest.mark.filterwarnings("ignore:It is recommended to use mode")

ROUND = [0, 1, -1, 0.5, -0.5, 2, 1 / 3, 0.1, 1.5]
factors = st.sampled_from(ROUND) | st.floats(-3, 3).map(lambda x: round(x, 3))
moves = st.sampled_from(ROUND) | st.integers(-140, 140).map(lambda n: n / 2) | factors
options = st.fixed_dictionaries(
    {
        "order": st.sampled_from([0, 1, 3]),
        "mode": st.sampled_from(ALL_MODES),
        "cval": st.sampled_from([0, 8, 64.25]),
        "prefilter": st.sampled_from([True, True, False]),
    }
)


def lists(values, count):
    return st.lists(values, min_size=count, max_size=count)


def compare(backend, name, values, arrays, *arguments, **options):
    """Orders 0 and 1 agree to the last bit, so that integers round alike."""
    exact = np.result_type(values, "f8")
    expected = getattr(ndimage, name)(values, *arguments, output=exact, **options)
    is_cubic = options.get("order", 3) == 3
    output = exact if is_cubic else values.dtype
    atol = 1e-12 * max(100, abs(values.astype(exact)).max()) if is_cubic else 0
    for array in arrays:
        found = getattr(ga.ndimage, name)(array, *arguments, output=output, **options)
        check(backend, found, cast(expected, output), array, atol)


@st.composite
def transforms(draw, shape):
    """A function's name and arguments. Each axis moves, since SciPy also blends those that stay."""
    ndim, name = (
        len(shape),
        draw(st.sampled_from(["affine", "diagonal", "zoom", "shift", "rotate"])),
    )
    offset = draw(lists(moves.filter(bool), ndim))
    if name == "affine":
        return "affine_transform", draw(lists(lists(factors, ndim), ndim)), offset
    if name == "diagonal":
        return "affine_transform", draw(lists(factors.filter(bool), ndim)), offset
    if name == "zoom":
        return name, draw(lists(st.sampled_from([0.1, 0.4, 1.6, 2, 3]), ndim))
    if name == "shift":
        return name, offset
    axes = tuple(draw(st.permutations(range(ndim)))[:2])
    return name, draw(st.sampled_from([30, 45, 90, 180, -7.3])), axes, draw(st.booleans())


@given(st.data(), cases(["u1", "f4"], least=2), options)
def test_transforms_give_scipys_values(reader, tmp_path, data, case, options):
    name, *arguments = data.draw(transforms(case.shape))
    if name == "zoom":
        options["grid_mode"] = data.draw(st.booleans())
    arrays = forms(reader, tmp_path, case.values, case.chunks)
    compare(reader, name, case.values, arrays, *arguments, **options)
