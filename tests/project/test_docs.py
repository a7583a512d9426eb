"""The manual's examples run, its links lead somewhere, and the docstrings are complete."""

import copy
import doctest
import inspect
import pkgutil
import re
from functools import partial
from importlib import import_module
from pathlib import Path

import dask
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from PIL import ImageCms
from scipy import ndimage

import gpuarrays as ga
from benchmarks.suites.nuclei import f1
from tests.support import ROOT, files

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
OPERATIONS = ("ndimage", "color", "stats", "fft", "segmentation")
ADAPTERS = {"interop.torch": "torch", "interop.dali": "nvidia.dali", "interop.onnx": "onnx"}
MODULES = ("", *OPERATIONS, "shapes", "kernels", *ADAPTERS, "filesystem", "errors")


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def run(codes, **names):
    for code in codes:
        exec(code, names)
    return names


def public(suffix):
    """The functions and classes of a module, each class followed by its methods and properties."""
    if suffix in ADAPTERS:
        pytest.importorskip(ADAPTERS[suffix])
    module = import_module(f"gpuarrays.{suffix}".rstrip("."))
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield name, value
        for base in value.__mro__ if inspect.isclass(value) else ():
            for key, member in vars(base).items() if "gpuarrays" in base.__module__ else ():
                is_code = inspect.isroutine(member) or isinstance(member, property)
                if is_code and (key == "__call__" or not key.startswith("_")):
                    yield f"{name}.{key}", getattr(value, key)


def parameters(value):
    """Users never call an error's constructor, or that of a class which says where to get one."""
    if not callable(value) or re.search(r"Get\s+one\s+from", inspect.getdoc(value)):
        return set()
    if inspect.isclass(value) and issubclass(value, BaseException):
        return set()
    return set(inspect.signature(value).parameters) - {"self"}


def described(value, *titles):
    """The names that have an entry, with some text, in those numpydoc sections."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{4,}\n", inspect.getdoc(value), flags=re.M)
    text = "".join(
        body for title, body in zip(parts[::2], parts[1::2], strict=True) if title in titles
    )
    entries = re.findall(r"^([\w*][\w*, ]*).*\n {4}\S", text, re.M)
    return {name.strip("* ") for entry in entries for name in entry.split(",")}


@pytest.fixture
def scan(device, sample, tmp_path, monkeypatch):
    """The pixels of "scan.svs", a small slide in the current folder."""
    monkeypatch.chdir(tmp_path)
    pixels = ga.open(sample, device="cpu").read_region((2400, 1600), (1344, 768))
    files.pyramid(Path("scan.svs"), [pixels[::n, ::n] for n in (1, 2, 4)], 0.5)
    small = {"n_workers": 1, "dashboard_address": None}
    monkeypatch.setattr(ga, "cluster", partial(ga.cluster, device=device.device, **small))
    monkeypatch.setattr(ga, "open", partial(ga.open, device=device.device))
    return pixels


def test_every_page_with_examples_is_named_by_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    names = [str(page.relative_to(ROOT)) for page in PAGES]
    assert [name for name in names if examples(name) and f'"{name}"' not in tests] == []


def test_links_lead_to_files_and_headings():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken = []
    for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")]:
        for link in re.findall(r"\]\((?!https:)([^\s)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


@pytest.mark.parametrize("module", MODULES, ids=lambda suffix: suffix or "top")
def test_every_parameter_is_documented(module):
    assert [name for name, value in public(module) if not inspect.getdoc(value)] == []
    wrong = {}
    for name, value in public(module):
        missing = parameters(value) - described(value, "Parameters", "Attributes")
        unknown = described(value, "Parameters") - parameters(value)
        if missing or unknown:
            wrong[name] = {"missing": sorted(missing), "unknown": sorted(unknown)}
    assert not wrong, "\n".join(f"{name}: {faults}" for name, faults in wrong.items())


def test_the_reference_lists_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    listed = re.findall(r"^::: gpuarrays\.(\S+)", text, re.M)
    assert sorted(listed) == sorted({*ga.__all__, *MODULES} - {"", "interop"})


def test_the_table_of_coverage_agrees_with_the_libraries():
    page = (ROOT / "docs/coverage.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)`.*?\|(.*?)\|(.*?)\|(.*?)\|$", page, re.M)
    ours = {
        name: f"{module}.{name}" for module in OPERATIONS for name in getattr(ga, module).__all__
    }
    covered = set()
    for library, *cells in rows:
        same, equivalent, absent = (re.findall(r"`([\w.]+)`", cell) for cell in cells)
        ours_too = {name.removeprefix("ga.") for name in equivalent if name.startswith("ga.")}
        theirs = {*same, *absent, *(name for name in equivalent if not name.startswith("ga."))}
        module = pkgutil.resolve_name(library)
        assert [name for name in theirs if not hasattr(module, name)] == [], library
        # SciPy's `histogram` of each object is not our `stats.histogram`.
        candidates = {*(ga.ndimage.__all__ if library == "scipy.ndimage" else ours)}
        assert {*same} <= candidates, library
        assert not {*absent} & candidates, library
        assert ours_too <= {*ours.values()}, library
        covered |= {ours[name] for name in same} | ours_too
    # These have no counterpart, as the page says below its table.
    alone = {"color.Macenko", "color.Reinhard", "color.apply_icc", "color.tissue_mask"}
    assert {*ours.values()} - covered == alone | {
        "segmentation.map_instances",
        "segmentation.nuclei",
    }


@pytest.mark.slow
def test_the_readme(scan):
    names = run(examples("README.md"))
    expected = ndimage.gaussian_filter(scan, 4, axes=(0, 1), output="f4")
    written = zarr.open_array("smooth.ome.zarr/0", mode="r")[:]
    np.testing.assert_allclose(np.moveaxis(written, 0, -1), expected, atol=1e-3)
    power = abs(np.fft.rfft2(expected[..., 1])).mean()
    assert float(names["power"]) == pytest.approx(power, 1e-3)


def test_nuclei(scan):
    names = run(examples("docs/nuclei.md"))
    labels, own, large = (ga.to_numpy(names[name]).compute() for name in ("labels", "own", "large"))
    assert len(names["table"]) == labels.max() > 500
    assert f1(labels, own) > 0.85
    assert f1(labels, large) > 0.7


def test_concepts(scan):
    names = run(examples("docs/concepts.md"))
    grey = scan @ [0.2125, 0.7154, 0.0721] / 255
    expected = (grey - ndimage.gaussian_filter(grey, 4)).std()
    assert float(names["spread"]) == pytest.approx(expected, 1e-4)


def test_reading(scan):
    with dask.config.set(gpuarrays=copy.deepcopy(dask.config.get("gpuarrays"))):
        names = run(examples("docs/reading.md"))
        assert dask.config.get("gpuarrays.fallback.codec") == "raise"
    assert dask.config.get("gpuarrays.fallback.codec") == "allow"
    assert (names["x"].shape, names["patch"].shape) == (scan.shape, (512, 512, 3))


def test_calibration(scan):
    names = run(examples("docs/calibration.md"))
    assert (names["again"].mpp, names["coarse"].mpp) == ((0.5, 0.5), (1.1, 1.1))
    (x, y), written = names["batch"].locations[0], ga.to_numpy(names["again"][0]).compute()
    assert_array_equal(ga.to_numpy(names["batch"].pixels[0]), written[y : y + 224, x : x + 224])
    assert names["nuclei"].shape == scan.shape[:2]


@pytest.mark.slow
def test_objects(device, scan):
    names = run(examples("docs/segmentation.md"))
    stained, nuclei, cells, found = (
        device.host(names[name]) for name in ("stained", "nuclei", "cells", "found")
    )
    assert_array_equal(nuclei > 0, stained)
    assert_array_equal(cells[stained], nuclei[stained])
    assert len(names["table"]) == nuclei.max() >= ndimage.label(stained)[1] > 100
    assert_array_equal(names["table"].area, np.bincount(nuclei.ravel())[1:] * 0.5**2)
    assert found.max() == pytest.approx(names["label_tile"](scan).max(), 0.02)


def test_migrating(scan):
    openslide = pytest.importorskip("openslide")
    theirs = openslide.OpenSlide("scan.svs").read_region((1000, 500), 0, (300, 200))
    assert_array_equal(run(examples("docs/migrating.md"))["picture"], theirs.convert("RGB"))


@pytest.mark.slow
def test_a_cluster(scan):
    assert run(examples("docs/clusters.md")[:1], ga=ga)["total"] == scan.sum()


def test_the_levels_of_a_volume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(examples("docs/zarr.md")[1:2], ga=ga, stack=np.zeros((24, 2048, 2048), "u1"))
    shapes = [level.shape for level in ga.open("brain.ome.zarr")]
    assert shapes == [(24, 2048, 2048), (24, 1024, 1024), (24, 512, 512), (12, 256, 256)]


@pytest.mark.parametrize("example", examples("docs/zarr.md")[::2], ids=["writing", "labels"])
def test_zarr(scan, example):
    slide = ga.open("scan.svs")
    mask = slide[0][..., 0] < 150
    run([example], ga=ga, slide=slide, mask=mask, nuclei=ga.ndimage.label(mask)[0])
    written = zarr.open_array("scan.ome.zarr/labels/nuclei/0", mode="r")[:]
    assert_array_equal(written.squeeze(), ndimage.label(scan[..., 0] < 150)[0])


def test_saving_and_tiff(scan):
    slide = ga.open("scan.svs")
    smooth = ga.ndimage.gaussian_filter(slide[0], 1, axes=(0, 1))
    nuclei = ga.ndimage.label(slide[0][..., 0] < 150)[0]
    for page in ("docs/converting.md", "docs/tiff.md"):
        Path("scan.ome.tif").unlink(missing_ok=True)
        run(examples(page), ga=ga, slide=slide, smooth=smooth, nuclei=nuclei)
        assert_array_equal(tifffile.imread("scan.ome.tif"), scan)
    assert_array_equal(tifffile.imread("nuclei.ome.tif"), ndimage.label(scan[..., 0] < 150)[0])


def test_volumes(scan):
    with Path("volume.raw").open("wb") as file:
        file.write(b"\7")
        file.truncate(1200 * 2048 * 2048 * 2)
    header = "NDims = 3\nDimSize = 2 2 2\nElementType = MET_USHORT\nElementDataFile = volume.raw\n"
    Path("ct.mhd").write_text(header)
    volume = run(examples("docs/formats.md")[:1], ga=ga)["volume"]
    assert ga.to_numpy(volume[0, 0, :2]).compute().tolist() == [7, 0]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_url(scan, s3, options, monkeypatch):
    s3.mkdirs("scans", exist_ok=True)
    s3.put("scan.svs", "scans/a.svs")
    keys = f"aws_access_key_id = {options['key']}\naws_secret_access_key = {options['secret']}"
    Path("keys").write_text(f"[lab]\n{keys}\n")
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(Path("keys").resolve()))
    monkeypatch.setenv("AWS_ENDPOINT_URL", options["client_kwargs"]["endpoint_url"])
    assert_array_equal(run(examples("docs/formats.md")[1:], ga=ga)["slide"][0], scan)


@pytest.mark.gpu
def test_a_file_read_into_the_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (values := np.arange(2000).astype("u1")).tofile("volume.raw")
    assert_array_equal(run(examples("docs/gds.md"))["buffer"][24:].get(), values[7:1007])


@pytest.mark.slow
def test_the_docstrings_of_operations(scan, monkeypatch):
    slide = ga.open("scan.svs")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    monkeypatch.setattr(ga.Slide, "icc_profile", profile)
    names = {"ga": ga, "slide": slide, "other": slide, "point_spread": np.ones((3, 3))}
    names["haematoxylin"] = ga.color.rgb2hed(slide[0], dtype="float32")[..., 0]
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name, value in (each for module in OPERATIONS for each in public(module)):
        runner.run(parser.get_doctest(inspect.getdoc(value), names, name, None, 0))
    assert runner.tries > 20
    assert runner.failures == 0


def test_the_transforms_of_the_geometry_page(device, scan):
    found = run(examples("docs/geometry.md")[:2])
    y, x = np.indices(scan.shape[:2], float)
    expected = {
        "turned": ndimage.rotate(scan, 30, output=float, order=1, cval=255),
        "waved": np.dstack(
            [
                ndimage.map_coordinates(colour, [y + 5 * np.sin(x / 100), x], float, order=1)
                for colour in np.moveaxis(scan, 2, 0)
            ]
        ),
    }
    for name, values in expected.items():
        assert_array_equal(device.host(found[name]), values.round())
    assert found["doubled"].shape == (2 * len(y), 2 * len(y[0]), 3)
