"""The notebook, the benchmark and the manual's examples run as shipped."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from skimage.color import rgb2hed

import gpuarrays as ga
from benchmarks import volume
from tests import files

ROOT = Path(__file__).parents[1]


def test_the_notebook(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "notebooks/slide_to_zarr.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert "written: 0 1 2 3 4 zarr.json" in "".join(output.get("text", "") for output in outputs)


def test_the_benchmark():
    command = [sys.executable, "-m", "benchmarks", "--size", "2000", "--readers", "cpu"]
    report = subprocess.check_output([*command, "--job", "scanner", "ycbcr"], cwd=ROOT, text=True)
    cells = (line.strip("| ").split(" | ") for line in report.splitlines())
    rows = {name: values for name, *values in cells}
    assert rows["gpuarrays, CPU"][-1] == "0; 0"
    assert max(map(float, rows["scanner"][-2:] + rows["ycbcr"][-2:])) < 1e-3
    assert float(rows["rgb2hed, Gaussian, threshold, count"][1]) == 0


def test_the_benchmark_of_conversions(sample, tmp_path):
    command = [sys.executable, "-m", "benchmarks.convert", sample, "--size", "2048", "--peers"]
    command += ["--ways", "cpu", "--memory", tmp_path, "--disk", tmp_path]
    report = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.search(r"^\| cpu( \| [\d.e-]+){5} \|$", report, re.MULTILINE)
    assert "% of its synced" in report


def test_the_benchmark_of_encodings(sample):
    command = [sys.executable, "-m", "benchmarks.encodings", sample, "--size", "1024"]
    report = subprocess.check_output([*command, "--readers", "cpu"], cwd=ROOT, text=True)
    assert len(re.findall(r"^\| [\w+]+ \| \d+ \| [\d.e-]+ \|$", report, re.MULTILINE)) == 6


def test_the_benchmarks_volume(tmp_path):
    total = volume.write(tmp_path / "a.mhd", 3)
    assert ga.open(tmp_path / "a.mhd", device="cpu")[0].sum().compute() == total


def test_the_benchmark_of_clusters(sample, tmp_path):
    command = [sys.executable, "-m", "benchmarks.cluster", sample, "--size", "768", "--gpus", "2"]
    command += ["--parts", "one", "batches", "spilling", "model", "--memory", tmp_path]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    report = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert re.search(r"^\| 20 slides, summed \| [\d.]+ GPix/s", report, re.MULTILINE)
    assert re.search(r"^\| 2( \| \d+ \(\d+\)){2} \|$", report, re.MULTILINE)


def test_the_example_of_many_slides(device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = {"n_workers": 1, "dashboard_address": None}
    monkeypatch.setattr(ga, "cluster", partial(ga.cluster, device=device.device, **small))
    Path("scans").mkdir()
    Path("scans/a.svs").write_text("no slide")
    files.jpeg_tiff(Path("scans/b.svs"), change=lambda streams: streams.__setitem__(3, b"junk"))
    _, pixels = files.jpeg_tiff(Path("scans/c.svs"))
    text = (ROOT / "docs/clusters.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", text, re.S)[-1], {"ga": ga})
    lines = dict(line.split(" ", 1) for line in capsys.readouterr().out.splitlines())
    assert "a.svs" in lines["a.svs"]
    assert "tile 3" in lines["b.svs"]
    assert float(lines["c.svs"]) == pytest.approx((rgb2hed(pixels)[..., 0] > 0.05).mean())


def test_the_examples_of_analysis(device, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ga, "open", partial(ga.open, device=device.device))
    for name in ("scan.svs", "reference.svs"):
        Path(name).symlink_to(sample)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/analysis.md").read_text(), re.S):
        exec(code, names)
    nuclei = pd.read_csv("nuclei.csv")
    assert len(nuclei) > 1000
    assert 100 < nuclei.area.median() < 250  # They are drawn with about 145 pixels.
    opened = ga.ndimage.binary_opening(names["stained"])
    assert len(opened.dask) == opened.npartitions
    assert names["labels"].shape == names["normal"].shape[:2]
