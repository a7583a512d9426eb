"""The demo's rates are of the pixels that it names."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

import gpuarrays as ga
from gpuarrays.cli import rates
from tests.support import files


@pytest.fixture
def small(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", files.picture(64, 96), tile=(32, 32), compression="jpeg")
    return tmp_path / "a.tif"


@pytest.mark.parametrize("times", [1, 3])
def test_tiles_that_are_repeated_are_stored_once(reader, small, tmp_path, times):
    path = rates.repeat(small, tmp_path / "b.tif", times)
    expected = np.tile(tifffile.imread(small), (times, times, 1))
    np.testing.assert_array_equal(ga.to_numpy(reader.open(path)[0].compute()), expected)
    assert path.stat().st_size < 1.2 * small.stat().st_size


@pytest.mark.parametrize(
    ("is_sample", "wanted", "shape", "words"),
    [
        (True, 50_000, (192, 288), "the sample's tiles"),
        (False, 960, (10, 96), "the slide:"),
        (False, 50_000, (64, 96), "the slide, so few"),
    ],
)
def test_a_rate_is_of_the_pixels_that_were_computed(
    small, monkeypatch, capsys, is_sample, wanted, shape, words
):
    def smooth(x):
        assert x.shape == (*shape, 3)
        return x

    monkeypatch.setitem(rates._PIXELS, "cpu", wanted)
    microseconds = itertools.count(step=1e-6)
    monkeypatch.setattr(rates, "time", SimpleNamespace(perf_counter=microseconds.__next__))
    rates.show(ga.open(small, device="cpu"), smooth, small if is_sample else None)
    heading, *lines = capsys.readouterr().out.splitlines()
    assert heading.startswith(f"Warm, on {shape[1]} x {shape[0]} pixels of {words}")
    assert [float(line.split()[-2]) for line in lines] == [shape[0] * shape[1] / 1e3] * 2
