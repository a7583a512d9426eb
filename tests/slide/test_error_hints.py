"""A newcomer's slips get answers that say what to write instead."""

import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays import errors
from gpuarrays.cli import app
from tests.support import files


@pytest.fixture
def slide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.jpeg_tiff(tmp_path / "a.tif")
    return ga.open("a.tif", device="cpu")


@pytest.mark.parametrize(
    ("slip", "kind", "answer"),
    [
        (lambda s: s.read_region((0, 0), 0, (8, 8)), errors.ArgumentError, "size before level"),
        (lambda s: s.level_count, AttributeError, r"len\(slide\)"),
        (lambda s: s.shape, AttributeError, r"slide\[0\]\.shape"),
        (lambda s: s.associated["lable"], KeyError, r"not among the associated images, \[\]"),
        (lambda s: s.nothing, AttributeError, "no attribute 'nothing'$"),
        (lambda s: s[:8, :8], TypeError, r"slide\[0\]\[y0:y1"),
        (np.asarray, TypeError, "thumbnail"),
        (lambda s: ga.to_zarr("b.zarr", s), errors.ArgumentError, "image comes first"),
        (lambda s: ga.to_zarr(s, "b.ome.TIFF"), errors.ArgumentError, "or ga.to_tiff"),
        (lambda s: ga.to_zarr(s[0], "b.zarr"), errors.ArgumentError, "axes='yxc'"),
        (lambda s: ga.write_sample("absent/b.svs"), errors.MissingFileError, "folder: 'absent'"),
    ],
)
def test_a_slip(slide, tmp_path, slip, kind, answer):
    with pytest.raises(kind, match=answer):
        slip(slide)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


def test_a_slide_in_a_with_block(slide):
    with slide as entered:
        assert entered is slide
    assert pickle.loads(pickle.dumps(slide)).read_region((0, 0), (8, 4)).shape == (4, 8, 3)


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("https", "http")])
def test_a_url_names_the_extra_that_it_lacks(monkeypatch, scheme, extra):
    def lacking(*args, **kwargs):
        raise ImportError("not installed")

    monkeypatch.setattr("fsspec.core.url_to_fs", lacking)
    with pytest.raises(errors.MissingLibraryError, match=rf"pip install 'gpuarrays\[{extra}\]'"):
        ga.open(f"{scheme}://127.0.0.1:9/a.svs", device="cpu")


@pytest.mark.parametrize(
    ("arguments", "status", "answer"),
    [
        (["--version"], 0, f"gpuarrays {ga.__version__}"),
        (["info", "-h"], 0, "Describe"),
        (["convert", "a.tif"], 2, "destination"),
    ],
)
def test_the_command_line(arguments, status, answer):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == status
    assert answer in result.output
