"""The manual's longer examples run as shipped."""

import re
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from skimage.color import rgb2hed

import gpuarrays as ga
from tests.support import ROOT, files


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


@pytest.mark.slow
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
