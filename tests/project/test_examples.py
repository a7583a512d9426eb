"""The manual's longer examples run as shipped."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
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
    nuclei = pd.read_parquet("nuclei.parquet")
    assert len(nuclei) == pytest.approx(10_000, 0.005)
    assert 25 < nuclei.area.median() < 50  # They are drawn with about 36 square micrometres.
    opened = ga.ndimage.binary_opening(names["haematoxylin"] > 0.05)
    assert len(opened.dask) == opened.npartitions
    assert names["labels"].shape == names["normal"].shape[:2]


@pytest.fixture
def worked(device, tmp_path, monkeypatch):
    """Runs the code under a heading of the worked examples, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ga, "open", partial(ga.open, device=device.device))

    def run(heading):
        section = (ROOT / "docs/examples.md").read_text().split(f"## {heading}")[1].split("## ")[0]
        exec("".join(re.findall(r"```python\n(.*?)```", section, re.S)), names := {})
        return names

    return run


def test_aligning_a_second_round(worked):
    rng, shift = np.random.default_rng(0), np.array([-37.3, 52.6])
    centres = rng.uniform(-100, 1500, (2500, 2))

    def scan(name, shape, moved, markers):
        """Each channel shows some of the nuclei, with a background and shot noise."""
        pixels = np.full((len(markers), *shape), 100.0)
        for plane, shown in zip(pixels, markers.values(), strict=True):
            down, across = (
                np.exp(-(((np.arange(n)[:, None] - at) / 6) ** 2))
                for n, at in zip(shape, (centres[shown] - moved).T, strict=True)
            )
            plane += 2000 * down @ across.T
        notes = {"axes": "CYX", "Channel": {"Name": [*markers]}}
        notes |= {"PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65}
        counts = rng.poisson(pixels).astype("u2")
        tifffile.imwrite(name, counts, tile=(256, 256), photometric="minisblack", metadata=notes)
        return counts

    first = scan("round1.ome.tif", (1300, 1400), 0, {"DAPI": np.s_[:], "CD3": np.s_[::3]})
    markers = {"CD8": np.s_[::3], "DAPI": np.s_[200:], "Ki67": np.s_[::7]}  # Some cells washed off.
    scan("round2.ome.tif", (1350, 1300), shift, markers)
    names = worked("Align")
    assert_allclose([names["down"], names["right"]], shift, atol=0.1)

    saved = ga.open("both.ome.zarr")
    assert saved.mpp == (0.65, 0.65)
    assert [*saved.channel_names] == ["DAPI", "CD3", *(f"{name} (round 2)" for name in markers)]
    pixels = ga.to_numpy(saved[0]).compute()
    assert_array_equal(pixels[:2], first, strict=True)
    cd3, cd8 = pixels[1:3, :, 54:1350].reshape(2, -1)
    assert np.corrcoef(cd3, cd8)[0, 1] > 0.99
    assert not pixels[2:, :, :52].any()


@pytest.mark.slow
def test_deskewing_and_deconvolving(worked):
    rng, angle, sigmas = np.random.default_rng(0), np.radians(31.8), np.array([0.45, 0.2, 0.2])
    steps = np.array([0.4 * np.sin(angle), 0.104, 0.104])
    beads = np.array([[2.5, 2, 9], [4.2, 4.5, 12], [5.9, 2.3, 15.5], [4, 1.9, 14]])  # Micrometres.

    def spot(places, centre):
        return np.exp(-0.5 * (((np.stack(places, -1) - centre) / sigmas) ** 2).sum(axis=-1))

    z, y, x = np.indices((40, 64, 112))
    seen = z * steps[0], y * steps[1], x * steps[2] + z * 0.4 * np.cos(angle)
    raw = rng.poisson(3000 * sum(spot(seen, bead) for bead in beads)) + rng.normal(100, 2, z.shape)
    tifffile.imwrite("cells.tif", raw.round().astype("u2"))
    psf = spot(
        [at * step for at, step in zip(np.indices((15,) * 3), steps, strict=True)], 7 * steps
    )
    tifffile.imwrite("psf.tif", (50_000 * psf).astype("u2"))
    blurred = ga.to_numpy(worked("Deskew")["deskewed"]).compute()

    saved = ga.open("cells.ome.zarr")
    assert_allclose([saved.spacing[axis] for axis in "zyx"], steps)
    sharp = ga.to_numpy(saved[0]).compute()
    assert sharp.sum() == pytest.approx(blurred.sum(), 1e-3)
    for bead in beads:
        box = tuple(slice(at - 8, at + 9) for at in np.round(bead / steps).astype(int))
        places = np.mgrid[box].reshape(3, -1) * steps[:, None]
        before, after = (np.cov(places, aweights=v[box].ravel().clip(0)) for v in (blurred, sharp))
        assert_allclose(before, np.diag(sigmas**2), atol=0.015)  # It is no longer sheared.
        assert (np.diag(after) < 0.4 * np.diag(before)).all()
        assert_allclose(np.average(places, 1, sharp[box].ravel()), bead, atol=0.02)
