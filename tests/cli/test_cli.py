"""The command line, run as a user runs it."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from gpuarrays.storage import gds
from tests.support import files


def run(*arguments, cwd=None):
    command = [sys.executable, "-m", "gpuarrays", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
def test_info(sample):
    summary = json.loads(run("info", sample, "--json").stdout)
    assert summary["mpp"] == [0.5, 0.5]
    assert [level["downsample"] for level in summary["levels"]] == [1, 4, 16]
    assert "(4096, 6144, 3), downsample 1, jpeg tiles of (256, 256)" in run("info", sample).stdout


def test_info_gives_each_level_its_route(device, tmp_path, monkeypatch):
    if device.device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pixels = files.picture(128, 128)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(pixels, tile=(32, 32), compression="zstd", subifds=1)
        tiff.write(pixels[::2, ::2], tile=(32, 32), compression="lzma", subfiletype=1)
    printed = run("info", tmp_path / "a.tif", "--json").stdout
    zstd, lzma = json.loads(printed)["levels"]
    assert (zstd["encoding"], lzma["encoding"]) == ("zstd", "lzma")
    if device.device == "cpu":
        assert zstd["route"] == lzma["route"] == "host preads, decoded on the CPU"
    else:
        assert zstd["route"].endswith("decoded on the GPU")
        assert lzma["route"].endswith("then uploaded: lzma has no GPU decoder")


def test_doctor_says_which_route_and_why(sample, tmp_path):
    for path in (None, str(sample)):
        report = run("doctor", *[path] * bool(path), cwd=tmp_path)
        assert report.returncode == 0, report.stderr
        reason = gds.why_off(path)
        assert (f"off: {reason}" if reason else " on") in report.stdout
    assert re.search(r"level 0 +jpeg: .*, decoded on the [CG]PU", report.stdout)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["info", "doctor"])
def test_a_path_may_start_with_a_tilde(sample, monkeypatch, command):
    monkeypatch.setenv("HOME", str(sample.parent))
    assert "jpeg" in run(command, f"~/{sample.name}").stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", ["info", "doctor", "demo"])
def test_a_bad_file_is_one_line_of_plain_text(tmp_path, command):
    path = tmp_path / "\x1b[2J[bold].svs"
    path.write_text("not a slide")
    result = run(command, path, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert r"\x1b[2J[bold].svs is not in a format" in result.stderr


@pytest.mark.slow
def test_the_demo_on_slides_of_other_kinds(tmp_path):
    stack = np.stack([files.picture(90, 700, 1, seed) for seed in range(2)]).astype("u2") * 200
    tifffile.imwrite(tmp_path / "a.tif", stack, tile=(64, 64), metadata={"axes": "CYX"})
    files.jpeg_tiff(tmp_path / "b.tif")
    for name, shape in (("a.tif", (2, 90, 700)), ("b.tif", (3, 200, 300))):
        result = run("demo", name, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        first, warm = result.stdout.split("Warm, ")
        assert "GPix/s" not in first
        assert warm.startswith(f"on {shape[2]} x {shape[1]} pixels of the slide, so few that")
        assert warm.count("GPix/s") == 2
        assert zarr.open_array(tmp_path / "gpuarrays-demo/smooth.ome.zarr/0").shape == shape
        assert np.asarray(Image.open(tmp_path / "gpuarrays-demo/demo.png")).std() > 10
