"""The notebooks run as shipped, and what they find is right.

A test adds a last cell that saves some values, and judges them by independent references.
"""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import zarr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.color import rgb2gray, rgb2hed

import gpuarrays as ga
from tests.support import ROOT, drivers
from tests.support.user_kernels import compile_log

NOTEBOOKS = {int(path.name[0]): path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
OPTIONAL = ("pyopencl", "nvidia.dali", "torch", "onnx", "onnxruntime")
OUR_WARNINGS = [name for name in ga.errors.__all__ if name.endswith("Warning")]
CORNER = "np.s_[y : y + 64, x : x + 64]"


@dataclass
class Runner:
    folder: Path
    device: str
    jupyter: bool

    def __call__(self, number, *, path=None, without=(), then="", **wanted):
        """The values of some expressions at a notebook's end, and all that it printed."""
        cells = sources(number, "code")
        if path:
            cells[0], changed = re.subn(r"(?m)^path = .*", f"path = {str(path)!r}", cells[0])
            assert changed == 1
        values = ", ".join(f"{name}={code}" for name, code in wanted.items())
        first = f"import pickle, sys, numpy as np\nsys.modules |= dict.fromkeys({without})"
        last = f"Path('found').write_bytes(pickle.dumps(dict(device=slide.device, {values})))"
        shown = (self._in_jupyter if self.jupyter else self._as_script)([first, *cells, then, last])
        found = SimpleNamespace(**pickle.loads((self.folder / "found").read_bytes()), **shown)
        assert found.device == self.device
        assert not [name for name in OUR_WARNINGS if name in found.text], found.text
        return found

    @property
    def _environment(self):
        paths = os.pathsep.join(map(os.path.abspath, [ROOT, *sys.path]))
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {}
        return os.environ | {"PYTHONPATH": paths} | hidden

    def _in_jupyter(self, cells):
        nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
        nbclient.NotebookClient(notebook).execute(cwd=self.folder, env=self._environment)
        outputs = [output for cell in notebook.cells for output in cell.outputs]
        return {
            "text": "".join(output.get("text", "") for output in outputs),
            "figures": sum("image/png" in output.get("data", {}) for output in outputs),
        }

    def _as_script(self, cells):
        count = "import matplotlib.pyplot as plt\nprint('figures:', len(plt.get_fignums()))"
        (self.folder / "script.py").write_text("\n".join([*cells, count]))
        done = subprocess.run(
            [sys.executable, "script.py"],
            cwd=self.folder,
            env=self._environment | {"MPLBACKEND": "agg"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        figures = int(re.search(r"figures: (\d+)", done.stdout)[1])
        return {"text": done.stdout + done.stderr, "figures": figures}


def read(number):
    return json.loads(NOTEBOOKS[number].read_text())["cells"]


def sources(number, kind):
    return ["".join(cell["source"]) for cell in read(number) if cell["cell_type"] == kind]


@pytest.fixture(params=["jupyter", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path, sample):
    """In Jupyter on the CPU, or as a plain script on the GPU, which then needs no Jupyter."""
    shutil.copyfile(sample, tmp_path / "sample.tif")
    on_gpu = request.param == "cuda"
    return Runner(tmp_path, "cuda" if on_gpu else "cpu", jupyter=not on_gpu)


@pytest.fixture(scope="module")
def pixels(sample):
    return tifffile.imread(sample)


@pytest.mark.parametrize("number", range(1, 6))
def test_it_is_stored_without_outputs_and_its_links_lead_somewhere(number):
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in read(number))
    text = "".join(sources(number, "markdown"))
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (ROOT / "notebooks" / link).exists()
    assert NOTEBOOKS[number].name in (ROOT / "notebooks/README.md").read_text()


@pytest.mark.slow
def test_files(run, pixels):
    (run.folder / "sample.tif").unlink()
    found = run(1, sums="sums", mean="mean", module="type(again).__module__")
    region = pixels[:, :4096]
    assert set(found.sums.values()) == {region.sum()}
    assert ("staged" in found.sums) == (run.device == "cuda")
    assert found.mean == pytest.approx(region.mean())
    assert found.module == {"cpu": "numpy", "cuda": "cupy"}[run.device]
    assert (run.folder / "output/region.raw").read_bytes() == b"PIXELS\n" + region.tobytes()
    assert "the same pixels: True" in found.text
    assert re.search(r"^GDS +(on|off)", found.text, re.MULTILINE)


@pytest.mark.slow
def test_nuclei(run, pixels):
    pytest.importorskip("anywidget")
    found = run(
        2,
        then="slider.value = 9",
        overlay="ga.to_numpy(viewer.overlay)",
        wider="ga.to_numpy(ga.segmentation.nuclei(spot, 9)).compute()",
    )
    nuclei = ga.shapes.read(run.folder / "output/nuclei.geojson")
    assert f"{len(nuclei)} nuclei in 6,144 x 4,096 pixels" in found.text
    assert "section with 10000 nuclei" in found.text
    assert len(nuclei) == pytest.approx(10_000, 0.005)
    x, y = nuclei.centroid.get_coordinates().astype(int).T.values
    assert (rgb2hed(pixels[y, x])[:, 0] > 0.05).sum() == pytest.approx(10_000, 0.005)
    assert_allclose(nuclei["area"], nuclei.area * 0.5**2)
    assert found.overlay.any()
    assert_array_equal(found.overlay, found.wider)
    assert found.figures == 1


@pytest.mark.slow
def test_filters(run, pixels, request):
    if run.device == "cpu":
        drivers.need(request, None, "nbclient")
    images = ("median", "edges", "blobs", "bilateral")
    corners = {name: f"ga.to_numpy({name}[{CORNER}]).compute()" for name in images}
    found = run(3, x="x", y="y", spectrum="spectrum", **corners)
    assert {"cpu": "OpenCLKernel", "cuda": "CudaKernel"}[run.device] + ", built for" in found.text

    grey = rgb2gray(pixels[found.y - 64 : found.y + 1024, found.x - 64 : found.x + 1024])
    assert_allclose(found.spectrum, np.fft.fftshift(np.fft.fft2(grey[64:, 64:])), 1e-5, 0.05)
    grey = grey[:192, :192]
    near = sliding_window_view(np.pad(grey, 4), (9, 9))
    weights = np.exp(-0.5 * ((near - grey[..., None, None]) / 0.12) ** 2)
    expected = {
        "median": ndimage.median_filter(grey, 7),
        "edges": ndimage.gaussian_gradient_magnitude(grey, 1.5),
        "blobs": ndimage.gaussian_filter(grey, 3) - ndimage.gaussian_filter(grey, 12),
        "bilateral": np.average(near, (2, 3), weights),
    }
    for name, image in expected.items():
        assert_allclose(getattr(found, name), image[64:128, 64:128], atol=1e-4, err_msg=name)
    assert found.figures == 4


@pytest.mark.slow
def test_filters_finishes_with_a_driver_that_builds_nothing(sample, tmp_path, request, monkeypatch):
    drivers.need(request, "portable")
    for name, value in drivers.BROKEN_POCL.items():
        monkeypatch.setenv(name, value)
    found = Runner(tmp_path, "cpu", jupyter=True)(3, path=sample)
    assert re.search(r"left out: .*cannot build an empty kernel.*pocl-opencl-icd", found.text)
    assert found.figures == 3


def test_the_cuda_kernel_compiles():
    names = dict(vars(ga.kernels))
    exec(next(code for code in sources(3, "code") if "__global__" in code), names)
    code, options = names["cuda"] + names["body"], {"size": "width", "macros": {"RADIUS": 4}}
    assert (
        compile_log(ga.kernels.CudaKernel(code, "bilateral", names["parameters"], **options)) == ""
    )


@pytest.mark.slow
def test_cluster(run, sample, pixels):
    found = run(4, table="table", failed="list(failures)", status="client.status")
    assert found.failed == ["output/scans/broken.tif"]
    assert list(found.table.index) == ["output/scans/a.tif", "output/scans/b.tif"]
    share = (rgb2hed(tifffile.imread(sample, key=1))[..., 0] > 0.05).mean()
    assert_allclose(found.table.nuclei, share, atol=1e-4)
    written = zarr.open_group(run.folder / "output/a.ome.zarr", mode="r")
    assert_array_equal(written["0"], pixels.transpose(2, 0, 1))
    assert_allclose(found.table.tissue, written["labels/tissue/0"][:].mean(), atol=1e-3)
    assert "the same pixels: True" in found.text
    assert found.status == "closed"
    assert found.figures == 1


@pytest.mark.slow
def test_deep_learning(run, pixels):
    for module in OPTIONAL[1:]:
        pytest.importorskip(module)
    found = run(
        5,
        augmented="np.stack(augmented)",
        losses="losses",
        trained_on="images.device.type",
        heat="heat",
        corner="(64 * row, 64 * column)",
    )
    assert found.augmented.shape == (128, 64, 64, 3)
    assert found.augmented.std(axis=(1, 2)).min() > 5  # None is blank.

    assert found.trained_on == run.device
    assert np.mean(found.losses[-8:]) < np.mean(found.losses[:8]) / 2

    (top, left), (rows, columns) = found.corner, found.heat.shape
    stained = rgb2hed(pixels[top : top + 64 * rows, left : left + 64 * columns])[..., 0] > 0.05
    assert found.heat.max() > 0.2
    assert_allclose(found.heat, stained.reshape(rows, 64, -1, 64).mean(axis=(1, 3)), atol=0.03)
    assert found.figures == 4


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, 6))
def test_twice_on_a_small_slide_with_no_pixel_size_and_no_extras(number, pixels, tmp_path):
    """Each run is in a namespace of its own, as after a restart."""
    tifffile.imwrite(tmp_path / "mine.tif", pixels[1500:2111, 2000:2777], tile=(256, 256))
    script = "\n".join(sources(number, "code"))
    again = re.sub(r"(?m)^path = .*", "path = 'mine.tif'", script)
    found = Runner(tmp_path, "cpu", jupyter=False)(
        number, path="mine.tif", without=OPTIONAL, then=f"exec({again!r}, {{}})", mpp="slide.mpp"
    )
    said = {
        1: "the same pixels: True",
        2: "nuclei in 777 x 611 pixels",
        3: "left out: this needs pyopencl, which is not installed: pip install",
        4: "the same pixels: True",
        5: "To run this section: pip install",
    }
    assert found.text.count(said[number]) == (6 if number == 5 else 2)
    assert found.mpp is None
    assert not (tmp_path / "sample.tif").exists()
