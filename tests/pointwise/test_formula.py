"""A formula has the values and the dtype that NumPy, and CuPy step by step, would give."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpuarrays.pointwise import Formula, deferred, evaluated, stand_in, terms
from tests.support.arrays import Case

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LOGICAL = ["logical_and", "logical_or", "logical_xor", "logical_not"]


def awkward(dtype):
    """Every pair of some ordinary and some extreme values."""
    values = Case((9,), (), dtype).values
    if values.dtype.kind == "f":
        values = np.r_[values / 50, 0, -0.0, 0.5, np.inf, -np.inf, np.nan].astype(dtype)
    elif values.dtype.kind != "b":
        values = np.array([*values, 0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return values[:, None], values


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i4", "i8", "u8", "f4", "f8"])
def test_every_ufunc(kernels, dtype):
    """Those with one dtype of result are stacked, to be one kernel."""
    given, kind, by_dtype = awkward(dtype), np.dtype(dtype).kind, {}
    formulas = [deferred(kernels.xp.asarray(each)) for each in np.broadcast_arrays(*given)]
    for name in [*(name for name, kinds in terms.KINDS.items() if kind in kinds), *LOGICAL]:
        if kind == "b" and name in ("subtract", "negative"):
            continue
        ufunc = getattr(np, name)
        found = ufunc(*formulas[: ufunc.nin])
        expected = ufunc(*np.broadcast_arrays(*given)[: ufunc.nin])
        assert (type(found), found.dtype) == (Formula, expected.dtype), name
        by_dtype.setdefault(found.dtype, []).append((name, found, expected))
    for cases in by_dtype.values():
        stacked = kernels.host(evaluated(np.stack([found for _, found, _ in cases])))
        for (name, _, expected), found in zip(cases, stacked, strict=True):
            if expected.dtype.kind == "f":
                assert_allclose(found, expected, 8 * np.finfo(dtype).eps, 1e-37, err_msg=name)
            else:
                assert_array_equal(found, expected, name)


NOTED = {
    "scale": lambda x: 1 - x / 255,
    "single": lambda x: x.astype("f4") * 0.1 + np.float32(3),
    "wrap round": lambda x: x * 3 + 200,
    "a wider number": lambda x: x + np.int16(-300),
    "band": lambda x: (x > 50) & ~(x > 200.5),
    "where": lambda x: np.where(x > 99, x, 0.5),
    "clip": lambda x: np.clip(x, 50, None) + np.clip(x, 3.5, 80),
    "narrowing": lambda x: (x / 2).astype("i1").astype(bool) + (x == 3),
    "channels": lambda x: (x + 1.0)[:, 2:, 0, None] ** 2,
    "root": lambda x: np.where(x > 99, x, -np.inf) ** 0.5,
    "views": lambda x: np.transpose(x + 1, (2, 0, 1))[1:, ::-2, None, 3],
    "broadcast": lambda x: x[:, :, :1] * x[0] - x[4, 5],
    "parts": lambda x: np.stack([x[0] + 1, x[1], x[2] * 2]).transpose((1, 0, 2))[2:, 1:] - x[3, 0],
    "one part": lambda x: np.stack([x[:, 0, 0], x[:, 0, 1]]).transpose((1, 0))[:, :1] + x[:, 0],
}
PASSED_ON = {
    "half precision": np.sqrt,
    "floor division": lambda x: (x + 1) // 7,
    "beyond the dtype": lambda x: x + 1 > 300,
    "complex": lambda x: (x + 1) * 1j,
    "a list of indices": lambda x: (x + 1)[[3, 1]],
    "nothing": lambda x: (x + 1)[2:2],
    "an option": lambda x: np.add(x, x, dtype="i2"),
    "an axis with no keyword": lambda x: np.sum(x, 1) + np.max(x, 1),
    "no axes": np.transpose,
    "a fourth argument": lambda x: np.clip(x, 3, 99, None),
    "a condition alone": lambda x: np.where(x > 99)[1],
    "another function": lambda x: np.round(x / 3),
    "parts on two axes": lambda x: (s := np.stack([*x[:2, :2, 0]])) + s.transpose((1, 0)),
}


@pytest.mark.parametrize("name", [*NOTED, *PASSED_ON])
def test_expressions(kernels, name):
    values, step = Case((7, 50, 3), (), "u1").values, (NOTED | PASSED_ON)[name]
    array = kernels.xp.asarray(values)
    found, expected = step(deferred(array)), step(values)
    assert isinstance(found, Formula) == (name in NOTED)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(kernels.host(evaluated(found)), expected)


def test_fusing_changes_no_bit(kernels):
    array = kernels.xp.asarray(Case((4000,), (), "f4").values)

    def steps(x):
        return np.log(abs(x * 1.1 + x * x) + 1) * 0.3 - x / 7

    found, one_by_one = evaluated(steps(deferred(array))), steps(array)
    assert_allclose(kernels.host(found), kernels.host(one_by_one), atol=1e-5 * (kernels.xp is np))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i4", "u8"])
def test_floats_beyond_an_integer_are_cast_as_cupy_does(dtype):
    import cupy

    array = cupy.asarray([-1e30, -300.5, -1, 255.9, 300, 70000, 1e30, np.nan, np.inf], "f4")
    found = evaluated(deferred(array).astype(dtype).astype("f8"))
    assert_array_equal(found.get(), array.astype(dtype).astype("f8").get())


def test_a_long_loop_is_cut_into_several_kernels(kernels):
    values = Case((300,), (), "i8").values
    found = deferred(kernels.xp.asarray(values))
    for n in range(500):
        found, values = found * 3 + n, values * 3 + n
    assert_array_equal(kernels.host(evaluated(found)), values)


def test_other_numbers_and_sizes_compile_nothing(kernels, monkeypatch):
    used = set()
    monkeypatch.setattr(
        "gpuarrays.runtime.kernel.Kernel.launch", lambda kernel, *_: used.add(kernel)
    )
    for n in range(2, 6):
        evaluated(deferred(kernels.xp.ones((n, 7 * n), "u1")) * 0.5 > n / 4)
    assert len(used) == 1


SHAPES = [(1,), (5000,), (3, 9000), (9000, 3), (700, 5), (40, 130), (9, 70, 3), (3, 2, 33, 17)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[("sum", "u1"), ("sum", "i2"), ("sum", "?"), ("sum", "i4"), ("sum", "f4")],
        *[("nansum", "f8"), ("min", "i1"), ("max", "u8"), ("max", "f4"), ("min", "f8")],
        *[("nanmin", "f4"), ("nanmax", "u2"), ("any", "?"), ("all", "u1")],
    ],
)
@settings(max_examples=12)
@given(shape=st.sampled_from(SHAPES), data=st.data())
def test_reductions(kernels, name, dtype, shape, data):
    values = Case(shape, (), dtype).values
    if values.dtype.kind == "f" and data.draw(st.booleans()):
        values.flat[values.size // 2] = np.nan
    order = data.draw(st.permutations(range(len(shape))))
    axis = data.draw(st.none() | st.sets(st.sampled_from(order)).map(tuple))
    options = {"axis": axis, "keepdims": data.draw(st.booleans())}
    formula = deferred(kernels.xp.asarray(values).transpose(order)[::-1])
    expected = getattr(np, name)(values.transpose(order)[::-1], **options)
    found = kernels.host(getattr(np, name)(formula, **options))
    if name.endswith("sum") and values.dtype.kind == "f":
        assert_allclose(
            found, expected, atol=2e4 * np.finfo(dtype).eps * values.size**0.5, strict=True
        )
    else:
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2), (1, 2)], ids=str)
def test_the_parts_of_a_formula_are_reduced_together(kernels, axis):
    values = Case((3, 600, 70), (), "u1").values
    formula = np.stack([*deferred(kernels.xp.asarray(values))]).transpose((1, 0, 2))
    expected = values.transpose(1, 0, 2).sum(axis)
    assert_array_equal(kernels.host(np.sum(formula, axis=axis)), expected, strict=True)


@pytest.mark.parametrize(
    ("given", "dtype"), [("u1", "u1"), ("i1", "u8"), ("i2", "f8"), ("f8", "i4"), ("u2", "f2")]
)
def test_a_sum_in_another_dtype(kernels, given, dtype):
    values = Case((40000,), (), given).values if dtype != "f2" else np.arange(9, dtype=given)
    found = np.sum(deferred(kernels.xp.asarray(values)), dtype=dtype)
    assert_array_equal(kernels.host(found), values.sum(dtype=dtype), strict=True)


@pytest.mark.gpu
def test_more_values_than_a_word_counts():
    import cupy

    array = cupy.full((70_000, 22_000, 3), 255, "u1")
    array[-1, -2] = cupy.asarray([0, 1, 2])
    formula, count = deferred(array)[:, :-1], 70_000 * 21_999
    assert np.sum(formula, axis=(0, 1)).tolist() == [255 * count - 255 + n for n in range(3)]
    assert evaluated(formula < 2)[-1, -1].tolist() == [True, True, False]


def test_a_fault_in_a_step_is_not_taken_for_a_missing_kernel(monkeypatch):
    formula = stand_in(np.dtype("f4"))
    assert np.sum(formula, initial=2) == 3
    assert_array_equal(np.where(formula), [[0]])
    monkeypatch.setattr(terms, "astype", lambda: None)
    with pytest.raises(TypeError, match="positional"):
        formula + 1
