"""A resume builds only on shards that provably came from the same pixels."""

import importlib
import os
import shutil
import subprocess
import sys
from unittest import mock

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import FileChangedError, ResumeError
from gpuarrays.writing.folder import Folder
from tests.support import files, zarrs
from tests.support.zarrs import SMALL, interrupt, read

VALUES = np.random.default_rng(0).random((256, 250), "f4")
AGAIN, RESUMED = "starting again with 0 shards reused", "resuming with 6 of 16 shards reused"


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", VALUES)
    return tmp_path / "out.zarr"


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Saves and imports a function, under the same name each time."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def define(result):
        (tmp_path / "analysis.py").write_text(f"def step(block):\n    return {result}\n")
        sys.modules.pop("analysis", None)
        importlib.invalidate_caches()
        return importlib.import_module("analysis").step

    yield define
    del sys.modules["analysis"]


def level():
    return ga.open("a.npy", device="cpu", chunks=64)[0]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "apply",
    [
        lambda step: level().map_blocks(step),
        lambda step: ga.map_overlap(step, level(), depth=1),
        lambda step: level().map_blocks(step).persist(),
        lambda step: da.from_delayed(dask.delayed(step, pure=True)(VALUES), VALUES.shape, "f4"),
    ],
    ids=["map_blocks", "map_overlap", "persisted", "delayed"],
)
def test_an_imported_function_may_have_changed(out, define, caplog, apply, overwrite):
    interrupt(first := apply(define("block + 1")), out, **SMALL)
    second = apply(define("block + 2"))
    assert first.name == second.name
    ga.to_zarr(second, out, overwrite=overwrite, **SMALL)
    assert_array_equal(read(out)[1][0], VALUES + 2)
    assert AGAIN in caplog.text


def test_what_is_persisted_on_a_cluster_may_have_changed(out, define):
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with distributed.Client(set_as_default=False, **options) as client:
        first = client.persist(level().map_blocks(define("block + 1")))
        with (
            zarrs.stopping_after(6),
            dask.config.set(scheduler=client),
            pytest.raises(ZeroDivisionError),
        ):
            ga.to_zarr(first, out, **SMALL)
    assert list(out.parent.glob("*.partial/*/image/0/c/*/*"))
    with distributed.Client(**options) as client:
        ga.to_zarr(client.persist(level().map_blocks(define("block + 2"))), out, **SMALL)
    assert_array_equal(read(out)[1][0], VALUES + 2)


@pytest.mark.parametrize(
    "lazy",
    [
        lambda: da.from_delayed(dask.delayed(np.load, pure=True)("a.npy"), VALUES.shape, "f4"),
        lambda: da.Array({("a", 0, 0): (np.load, "a.npy")}, "a", ((256,), (250,)), "f4"),
        lambda: da.from_array(np.load("a.npy", mmap_mode="r"), 64, name="a"),
        lambda: ga.open("a.npy", device="cpu"),
    ],
    ids=["delayed", "graph", "named", "slide"],
)
def test_an_input_file_may_have_changed_and_kept_its_size_and_time(out, lazy):
    interrupt(lazy(), out, **SMALL)
    status = os.stat("a.npy")  # noqa: PTH116
    np.save("a.npy", VALUES + 2)
    os.utime("a.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    ga.to_zarr(lazy(), out, **SMALL)
    assert_array_equal(read(out)[1][0], VALUES + 2)


@pytest.mark.parametrize(
    "lazy",
    [
        lambda: ga.ndimage.gaussian_filter(level(), 1) * 2,
        lambda: ga.ndimage.median_filter(level().T.rechunk(50), 3).T - level().mean(),
        lambda: ga.ndimage.label(level() > ga.stats.percentile(level(), 60))[0].astype("f4"),
        lambda: abs(ga.fft.fft2(level())),
        lambda: ga.color.rgb2gray(da.stack([level()] * 3, axis=-1)),
        lambda: ga.map_overlap(ndimage.laplace, level(), depth=1),
        lambda: np.sqrt(da.from_array(VALUES, 100)).persist(),
        lambda: da.from_zarr("a.zarr") + 1,
    ],
    ids=["chain", "blocks", "labels", "fft", "colour", "scipy", "persisted", "zarr"],
)
def test_known_operations_on_known_values_resume(out, caplog, lazy):
    zarr.create_array("a.zarr", data=VALUES)
    interrupt(array := lazy(), out, **SMALL)
    with zarrs.stopping_after(0), pytest.raises(ZeroDivisionError):
        ga.to_zarr(array, out, **SMALL)
    ga.to_zarr(lazy(), out, **SMALL)
    assert caplog.text.count(RESUMED) == 2
    np.testing.assert_allclose(read(out)[1][0], lazy().compute(), rtol=1e-5)


def test_a_whole_image_of_a_changed_function_is_kept_until_it_is_replaced(out, define):
    with mock.patch.object(Folder, "take", side_effect=OSError), pytest.raises(OSError):  # noqa: PT011
        ga.to_zarr(level().map_blocks(define("block + 1")), out, **SMALL)
    interrupt(level().map_blocks(define("block + 2")), out, **SMALL)
    assert_array_equal(read(out)[1][0], VALUES + 1)
    ga.to_zarr(level().map_blocks(define("block + 3")), out, **SMALL)
    assert_array_equal(read(out)[1][0], VALUES + 3)
    assert sorted(path.name for path in out.parent.glob("out*")) == ["out.zarr"]


def test_a_store_over_http_starts_again(out, web, caplog):
    source = zarr.create_array("a.zarr", data=VALUES, chunks=(64, 64))
    for lazy in (lambda slide: slide, lambda slide: slide[0].T.T.map_blocks(np.abs)):
        interrupt(lazy(ga.open(f"{web.url}/a.zarr", device="cpu")), out, **SMALL)
        source[:] += 1
        ga.to_zarr(lazy(ga.open(f"{web.url}/a.zarr", device="cpu")), out, **SMALL)
        assert_array_equal(read(out)[1][0], source[:])
        shutil.rmtree(out)
    assert caplog.text.count(AGAIN) == 2


def test_a_filter_of_a_store_in_a_bucket_resumes(out, bucket, options, caplog):
    source = zarr.create_array(f"{bucket}/a.zarr", data=VALUES, storage_options=options)

    def lazy():
        return ga.open(f"{bucket}/a.zarr", device="cpu", storage_options=options)[0] + 1

    interrupt(lazy(), out, **SMALL)
    ga.to_zarr(lazy(), out, **SMALL)
    assert RESUMED in caplog.text
    interrupt(lazy(), out, overwrite=True, **SMALL)
    source[:] = 5
    with pytest.raises(ResumeError, match="before it changed"):
        ga.to_zarr(lazy(), out, **SMALL)


def test_a_store_that_is_edited_during_a_conversion_is_not_published(out):
    source = zarr.create_array("a.zarr", data=VALUES, chunks=(64, 64))

    def edit(block):
        source[-1, -1] = 7
        return block

    array = ga.open("a.zarr", device="cpu", chunks=64)[0].map_blocks(edit, meta=VALUES[:0, :0])
    with pytest.raises(FileChangedError, match="while it was being converted"):
        ga.to_zarr(array, out, **SMALL)
    assert not out.exists()


def test_the_command_shows_the_count(out):
    arguments = ("a.npy", out, "--chunks", 32, "--shards", "16KiB")
    with zarrs.stopping_after(6):
        assert zarrs.convert(*arguments).exit_code == 1
    assert RESUMED in zarrs.convert(*arguments).stderr


def test_a_model_resumes_until_its_file_changes(out, caplog):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")

    def lazy(operator):
        header = '<ir_version: 8, opset_import: ["" : 17]>'
        graph = f"g (float[N, 1, H, W] x) => (float[N, 1, H, W] y) {{ y = {operator}(x) }}"
        onnx.save(onnx.parser.parse_model(f"{header} {graph}"), "m.onnx")
        model = ga.interop.onnx.Model("m.onnx")
        return ga.interop.onnx.map_dense(model, level()[..., None], size=64, overlap=0)[..., 0]

    interrupt(lazy("Neg"), out, **SMALL)
    with pytest.raises(ResumeError, match="before it changed"):
        ga.to_zarr(lazy("Abs"), out, **SMALL)
    ga.to_zarr(lazy("Neg"), out, **SMALL)
    assert RESUMED in caplog.text
    assert_array_equal(read(out)[1][0], -VALUES)


@pytest.mark.parametrize(
    "lazy",
    [
        lambda a, b: level().map_blocks(ndimage.gaussian_filter, sigma=(a, b), name="smooth"),
        lambda a, b: level().map_blocks(np.sin if a < b else np.cos, name="wave"),
        lambda a, b: da.full(VALUES.shape, a, dtype="f4", chunks=64, name="flat"),
    ],
    ids=["argument", "function", "constant"],
)
def test_a_name_that_was_given_proves_nothing(out, lazy):
    interrupt(lazy(1, 3), out, overwrite=True, **SMALL)
    ga.to_zarr(lazy(3, 1), out, overwrite=True, **SMALL)
    assert_array_equal(read(out)[1][0], lazy(3, 1))


IN_ANOTHER_PROCESS = """
import gpuarrays as ga
from gpuarrays.graph.provenance import provenance_of

x = ga.open("a.npy", device="cpu", chunks=64)[0]
mask = ga.ndimage.median_filter(x.T.rechunk(50), 3) > ga.stats.percentile(x, 9)
labels, _ = ga.ndimage.label(mask)
y = abs(ga.fft.fftshift(ga.fft.fft2(x))) + labels.T - x[3:9].mean()
print(y.name, provenance_of(y).data)
"""


def test_another_process_has_the_same_proof(out):
    command = [sys.executable, "-c", IN_ANOTHER_PROCESS]
    found = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": n}) for n in "12"}
    assert len(found) == 1
    assert b"None" not in found.pop()


def test_a_conversion_with_the_former_default_of_0_4_names_its_codec(out):
    pixels = np.arange(300 * 400, dtype="u2").reshape(300, 400)
    interrupt(pixels, out, format="0.4", codec="zlib", **SMALL)
    with pytest.raises(ResumeError, match="with other options: codec='zlib'"):
        ga.to_zarr(pixels, out, format="0.4", **SMALL)
    ga.to_zarr(pixels, out, format="0.4", codec="zlib", **SMALL)
    assert_array_equal(read(out)[1][0], pixels)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2])
def test_an_array_on_the_gpu_resumes_only_with_the_same_values(tmp_path, step, caplog):
    import cupy

    out, values = tmp_path / "a.zarr", cupy.asarray(files.picture(1500, 1500, 1))[:, ::step]
    options = {"chunks": 64, "shards": "64 KiB"}
    zarrs.interrupt(values, out, **options)
    values[-1, -1] += 1
    with pytest.raises(ResumeError, match="another source"):
        ga.to_zarr(values, out, **options)
    values[-1, -1] -= 1
    ga.to_zarr(values, out, **options)
    assert "6 of" in caplog.text
    assert_array_equal(zarrs.read(out)[1][0], values.get())
