"""Transforms equal NumPy's on the whole array, however it is chunked."""

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpuarrays as ga
from gpuarrays.errors import ArgumentError

lengths = st.tuples(st.integers(2, 24), st.integers(2, 24))


@pytest.mark.parametrize("name", ga.fft.__all__)
@given(
    shape=lengths,
    chunk=st.integers(4, 15),
    dtype=st.sampled_from(["u1", "f4", "f8", "c8"]),
    block_size=st.sampled_from(["800 B", "1 MB"]),
    options=st.fixed_dictionaries(
        {"axes": st.sampled_from([(0, 1), (-1, 0), (-2, -1)])},
        optional={"s": lengths, "norm": st.sampled_from(["ortho", "forward"])},
    ),
)
@example(shape=(40, 40), chunk=10, dtype="f8", block_size="800 B", options={"axes": (0, 1)})
def test_transforms_equal_numpy(device, name, shape, chunk, dtype, block_size, options):
    values = np.random.default_rng(0).random((2, *shape, 3)) * 200
    is_complex = dtype == "c8" and name != "rfft2"
    values = (values[0] + 1j * values[1]).astype(dtype) if is_complex else values[0]
    values = values.astype("f4" if dtype == "c8" and not is_complex else dtype)
    expected = getattr(np.fft, name)(values, **options)
    tolerance = 30 * np.finfo(expected.dtype).eps * abs(expected).max()
    eager = device.xp.asarray(values)
    for array in (da.from_array(eager, chunk), eager):
        with dask.config.set({"gpuarrays.block-size": {"cpu": block_size, "cuda": block_size}}):
            found = getattr(ga.fft, name)(array, **options)
        assert (type(found), found.shape, found.dtype) == (
            type(array),
            expected.shape,
            expected.dtype,
        )
        assert_allclose(device.host(found), expected, atol=tolerance, rtol=0, strict=True)
    assert (device.host(eager) == values).all()


def test_a_large_transform_keeps_its_blocks_small():
    with dask.config.set({"gpuarrays.block-size.cpu": "1 MiB"}):
        spectrum = ga.fft.rfft2(da.ones((4096, 4096), dtype="f4", chunks=512))
    assert np.prod(spectrum.chunksize) * spectrum.itemsize <= 2 << 20


@pytest.mark.parametrize(
    "options", [{"axes": (0, 5)}, {"s": (4,)}, {"s": (0, 4)}, {"s": (4.5, 4)}, {"norm": "unit"}]
)
def test_wrong_arguments_raise_when_the_graph_is_built(options):
    with pytest.raises(ArgumentError):
        ga.fft.fft2(da.zeros((4, 4)), **options)


def test_a_real_transform_refuses_complex_values():
    with pytest.raises(ArgumentError, match="complex"):
        ga.fft.rfft2(da.zeros((4, 4), dtype=complex))
