"""The benchmarks and the manual's examples run as shipped."""

import itertools
import mmap
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tifffile
from skimage.color import rgb2hed

import gpuarrays as ga
from benchmarks import chart, limits, ours, slides, soak, stages, starting, table, timing, volume
from benchmarks.processes import FailedError, Process
from benchmarks.report import Figure, Line, Report
from tests.support import ROOT, files


def test_the_benchmark():
    command = [sys.executable, "-m", "benchmarks", "--size", "2000", "--readers", "cpu"]
    report = subprocess.check_output([*command, "--job", "scanner", "ycbcr"], cwd=ROOT, text=True)
    cells = (line.strip("| ").split(" | ") for line in report.splitlines())
    rows = {name: values for name, *values in cells}
    assert rows["gpuarrays, CPU"][-1] == "0; 0"
    assert max(map(float, rows["scanner"][-2:] + rows["ycbcr"][-2:])) < 1e-3
    assert float(rows["rgb2hed, Gaussian, threshold, count"][1]) == 0


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return tmp_path_factory.mktemp("kept")


@pytest.fixture(scope="module")
def mosaics(sample, kept):
    return slides.both(sample, kept, 600)


def test_slides_are_kept(sample, kept, mosaics):
    times = {path: path.stat().st_mtime_ns for path in kept.iterdir()}
    again = slides.both(sample, kept, 600)
    assert times == {path: path.stat().st_mtime_ns for path in kept.iterdir()}
    assert again["ycbcr"].total() == ga.open(again["ycbcr"].path, device="cpu")[0].sum().compute()


def test_the_table(sample, kept, mosaics, tmp_path):
    command = [sys.executable, "-m", "benchmarks.table", sample, "--size", "600", "--keep", kept]
    command += ["--rows", "cpu-read", "cpu-gaussian"]
    command += ["--json", tmp_path / "a.json", "--chart", tmp_path / "a.svg"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.search(
        r"^\| CPU: read, GPix/s \| [\d.e-]+ \| cuCIM .*; libvips .* \| 0 \|$", printed, re.M
    )
    report = Report.load(tmp_path / "a.json")
    assert 0 < report.lines[1].measured("ours")[0].difference < 1e-3
    assert (tmp_path / "a.svg").read_text() == chart.draw(report)


def test_the_tables_rows_of_jpeg_2000(sample, kept, tmp_path):
    source = tmp_path / "small.svs"
    pixels, options = tifffile.imread(sample)[:300, :200], {"level": 35, "reversible": False}
    tifffile.imwrite(source, pixels, tile=(64, 64), compression=33005, compressionargs=options)
    command = [sys.executable, "-m", "benchmarks.table", sample, "--size", "600", "--keep", kept]
    command += ["--jpeg2000", source, "--rows", "cpu-jpeg2000", "--no-peers"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "jpeg2000 300 px square" in printed
    assert re.search(r"^\| CPU: read JPEG 2000, GPix/s \| [\d.e-]+ \|.* 0 \|$", printed, re.M)


def test_the_slide_of_distinct_tiles(tmp_path):
    tifffile.imwrite(source := tmp_path / "small.tif", files.picture(256, 256))
    mosaic = slides.distinct(source, tmp_path / "a.tif", 1100)
    assert ours.read(mosaic, "cpu", summed=True).difference == 0
    assert len({*map(files.digest, files.cut(mosaic.pattern, (256, 256)))}) == 2 * 5


def test_a_line_of_times_and_its_chart():
    figures = [Figure("gpuarrays", "ours", 2, 0), Figure("gone", "peer", note="not run: absent")]
    figures += [Figure("slow", "peer", 16, 44), Figure("fast", "peer", 8, 0, "512 px")]
    figures += [Figure("loose", "limit", 0.1), Figure("tight", "limit", 0.5)]
    line = Line("A < B", "ms", figures)
    peers = "gone not run: absent; slow 16; fast 8 (512 px)"
    assert line.cells() == ["A < B, ms", "2", peers, "loose 0.1; tight 0.5", "25%", "0; slow 44"]
    bars = ElementTree.fromstring(chart.draw(Report({}, [line]))).findall(".//{*}rect")
    lengths = np.array([float(bar.get("width")) for bar in bars])
    assert (lengths / lengths[0]).tolist() == [1, 0.25, 4]


def test_the_table_fails_only_for_gpuarrays():
    right = Figure("gpuarrays", "ours", 1, 0)
    wrong = [replace(right, difference=n) for n in (1, np.nan)]
    wrong.append(Figure("gpuarrays", "ours", note="failed: its process died"))
    assert table.is_right(right, 0)
    assert not any(table.is_right(figure, 1e-3) for figure in wrong)
    assert all(table.is_right(replace(figure, role="peer"), 0) for figure in wrong)


def test_a_peer_that_dies_is_replaced():
    with closing(Process(patience=120)) as process:
        with pytest.raises(timing.UnavailableError, match="no_such_peer"):
            process(__import__, "no_such_peer")
        with pytest.raises(FailedError, match="died"):
            process(os._exit, 1)
        assert process(abs, -3) == 3


def test_the_benchmarks_notice_one_wrong_pixel(reader, mosaics):
    mosaic = mosaics["scanner"]
    wrong = replace(mosaic, pattern=mosaic.pattern.copy())
    wrong.pattern[20, 30, 1] ^= 4
    block = reader.open(mosaic.path).read_region((10, 5), (300, 200))
    where = [{"array-location": [(5, 205), (10, 310), (0, 3)]}]
    assert [ours._difference(block, m, where).item() for m in (mosaic, wrong)] == [0, 4]


def test_the_benchmarks_of_latency(device, mosaics):
    mosaic = mosaics["scanner"]
    assert ours.region(mosaic, timing.random_boxes(mosaic, 100, 10), device.device).difference == 0
    assert starting.ours(mosaic, device.device).difference == 0


def test_a_cold_read_refuses_a_file_that_stays_cached(mosaics):
    path = mosaics["scanner"].path
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        mapped.read()
        with pytest.raises(timing.UnavailableError, match="keeps 100%"):
            timing.cold_rate(path, [path.read_bytes])


def test_the_bytes_under_regions(mosaics):
    with tifffile.TiffFile(mosaics["ycbcr"].path) as tiff:
        lengths = np.array(tiff.pages.first.databytecounts)
    groups = [[(256, 0, 256, 256)], [(255, 0, 2, 1), (0, 255, 1, 2)]]
    assert limits.stored_bytes(mosaics["ycbcr"], groups) == [lengths[1], lengths[[0, 1, 3]].sum()]


def test_the_soak(sample, kept, mosaics):
    command = [sys.executable, "-m", "benchmarks.soak", sample, "--size", "600", "--keep", kept]
    printed = subprocess.check_output([*command, "--passes", "8", "--threads", "4"], cwd=ROOT)
    assert b"| Host, resident |" in printed
    assert b"Passed" in printed


def test_the_soak_detects_a_wrong_and_a_changed_result():
    calls = itertools.count()
    steady = soak.Task("steady", partial(np.ones, 3), np.all)
    wrong = soak.Task("wrong", partial(np.zeros, 3), np.all)
    drifting = soak.Task("drifting", lambda: np.array([next(calls) < 5]), np.all)
    assert soak.soak([steady], [], 8, 2) == []
    assert soak.soak([steady, wrong], [], 8, 2) == ["in pass 1, wrong differs from the reference"]
    assert soak.soak([steady, drifting], [], 8, 2) == ["in pass 6, drifting differs from pass 1"]


def test_the_soak_detects_a_leak(device):
    held = []

    def leak():
        held.append(device.xp.ones(32 * soak.MB, np.uint8))
        return held[-1][:8]

    faults = soak.soak([soak.Task("leak", leak, np.all)], soak.gauges_of(device.device), 8, 2)
    gauge = "Host, resident" if device.device == "cpu" else "GPU, in CuPy's arrays"
    assert any(fault.startswith(f"{gauge} grew by") for fault in faults)


def test_the_stages(kernels, mosaics, capsys):
    def clock(run):
        start = time.perf_counter()
        return run(), time.perf_counter() - start

    on_host = kernels.xp is np
    job = replace(stages.jobs_of(mosaics)["gaussian"], repeats=1)
    stages.show(job, clock if on_host else stages.with_events, 1e6, 1e9)
    cells = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    spent = {name: float(figures[1]) for name, *figures in cells}
    launched = sum(ms for name, ms in spent.items() if name.startswith("`"))
    assert spent[stages.KERNELS] == pytest.approx(launched, abs=0.01)
    assert min(launched, spent[stages.FETCH], spent[stages.PYTHON]) > 0
    assert on_host or spent[stages.SUM] > 0
    assert float(cells[0][3]) == pytest.approx(mosaics["scanner"].path.stat().st_size / 1e3)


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


def test_the_benchmark_of_patches(sample):
    command = [sys.executable, "-m", "benchmarks.patches", sample, "--size", "2048"]
    report = subprocess.check_output([*command, "--batch", "8", "--readers", "cpu"], cwd=ROOT)
    assert re.search(rb"^\| `patches`, CPU \| [\d,]+ \| 0 \|$", report, re.MULTILINE)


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


def test_the_benchmark_of_security(sample, kept, mosaics):
    command = [sys.executable, "-m", "benchmarks.security", sample, "--size", "600", "--keep", kept]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    report = subprocess.check_output([*command, "--rounds", "1"], cwd=ROOT, env=env, text=True)
    assert len(re.findall(r"^\| (Default|`security=False`)( \| [\d.]+){3} \|$", report, re.M)) == 2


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
