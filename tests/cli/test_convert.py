"""``gpuarrays convert``."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays._util.progress import Pace
from gpuarrays.errors import ArgumentError
from tests.support import clusters, dicoms, files, omes, zarrs
from tests.support.zarrs import convert

COMMAND = [sys.executable, "-m", "gpuarrays", "convert"]


def outputs(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.zarr"))


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "scans/more").mkdir(parents=True)
    for name in ("../a.svs", "../a.tif", "../B.OME.TIFF", "no extension"):
        files.jpeg_tiff(folder / name)
    (folder / "notes.txt").write_text("not a slide")
    return folder.parent


def test_a_slide_of_several_files_is_converted_once(tmp_path):
    pixels, planes = files.picture(64, 64), omes.planes(3, 2)
    for folder in ("in/dicom", "in/mixed", "in/ome"):
        (tmp_path / folder).mkdir(parents=True)
    for folder, name, uid in (("dicom", "a", "1.1"), ("mixed", "b", "1.2"), ("mixed", "c", "1.3")):
        for step in (1, 2):
            path = tmp_path / "in" / folder / f"{name}{step}.dcm"
            dicoms.write(path, pixels[::step, ::step], SeriesInstanceUID=uid)
    omes.file_set(tmp_path / "in/ome", planes)
    np.save(tmp_path / "in/features.npy", np.ones((4, 4)))
    (tmp_path / "in/script.py").write_text("import numpy\nndims = 3\n")
    assert convert(tmp_path / "in", tmp_path / "out").exit_code == 0
    *dicom, ome = outputs(tmp_path / "out")
    assert dicom == ["dicom.ome.zarr", "mixed/b1.ome.zarr", "mixed/c1.ome.zarr"]
    assert_array_equal(zarr.open_array(tmp_path / "out" / ome / "0")[:].squeeze(), planes)

    inside = tmp_path / "in/dicom/slide.zarr"
    assert convert(inside.parent, inside).exit_code == 0
    assert_array_equal(zarr.open_array(inside / "0"), pixels.transpose(2, 0, 1))
    assert "is finished" in convert(inside.parent, tmp_path / "out/").stdout


@pytest.mark.filterwarnings("ignore::gpuarrays.errors.TruncatedFileWarning")
def test_labels_and_strays_beside_a_dicom_slide_are_not_slides(tmp_path):
    (folder := tmp_path / "in").mkdir()
    pixels = files.picture(64, 64)
    dicoms.write(folder / "a.dcm", ~pixels, flavour="LABEL", SeriesInstanceUID="1.2")
    dicoms.write(folder / "b.dcm", pixels)
    dicoms.write(folder / "notes.dcm", ~pixels, SOPClassUID="1.2.840.10008.5.1.4.1.1.91.1")
    (folder / "empty.dcm").touch()
    assert convert(folder, tmp_path / "one.zarr").exit_code == 0
    assert_array_equal(zarr.open_array(tmp_path / "one.zarr/0"), pixels.transpose(2, 0, 1))

    (folder / "notes.dcm").unlink()
    files.jpeg_tiff(folder / "c.tif")
    assert "empty.dcm: failed" in convert(folder, tmp_path / "out").stderr
    assert outputs(tmp_path / "out") == ["b.ome.zarr", "c.ome.zarr"]


@pytest.mark.parametrize("kind", ["dcm", "mha", "nrrd"])
def test_dicom_attributes_are_left_out_unless_asked_for(tmp_path, kind):
    source, out = tmp_path / f"a.{kind}", tmp_path / "out/a.ome.zarr"
    if kind == "dcm":
        dicoms.write(source, files.picture(8, 8), PatientName="Doe^Jane")
    elif kind == "mha":
        fields = "NDims = 2\nDimSize = 2 2\nElementType = MET_UCHAR\n0010|0010 = Doe^Jane"
        source.write_text(f"{fields}\nElementDataFile = LOCAL\nabcd")
    else:
        fields = "dimension: 2\nsizes: 2 2\ntype: uchar\nencoding: raw"
        source.write_text(f"NRRD0004\n{fields}\n0010|0010:=Doe\nDICOM_0010_0010:=Doe\n\nabcd")
    assert convert(source, f"{out.parent}/", "--associated").exit_code == 0
    lost = ga.open(source).properties.items() - ga.open(out).properties.items()
    assert lost <= {("metaimage.ElementDataFile", "LOCAL")}
    assert "Doe" in (out / "zarr.json").read_text()
    assert "1 failed" in convert(source, f"{out.parent}/").stdout
    assert convert(source, out, "--overwrite").exit_code == 0
    assert "Doe" not in (out / "zarr.json").read_text()
    assert ga.open(out).mpp == ga.open(source).mpp


def test_a_conversion_spares_the_files_that_a_header_names(tmp_path):
    (data := tmp_path / "data.zarr").mkdir()
    (data / "a.raw").write_bytes(bytes(6))
    header = (
        "NDims = 2\nDimSize = 2 3\nElementType = MET_UCHAR\nElementDataFile = data.zarr/a.raw\n"
    )
    (tmp_path / "a.mhd").write_text(header)
    assert "which is being read" in convert(tmp_path / "a.mhd", data, "--overwrite").stderr
    assert (data / "a.raw").exists()


def test_a_batch_goes_on_past_a_bad_slide_and_skips_what_is_finished(scans, tmp_path):
    (bad := scans / "A\x1b[2J.svs").write_text("not a slide")
    files.jpeg_tiff(scans / "torn.tif", change=lambda streams: streams.__setitem__(3, b"junk"))
    out = tmp_path / "out"
    result = convert(scans, tmp_path / "missing.svs", out)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (
        1,
        "4 converted, 0 skipped, 3 failed",
    )
    assert r"A\x1b[2J.svs is not in a format" in result.stderr
    assert "tile 3 (row 0, column 3) is corrupt" in result.stderr
    assert "Pass --on-error fill" in result.stderr
    names = ["B.ome.zarr", "a.svs.ome.zarr", "a.tif.ome.zarr", "more/no extension.ome.zarr"]
    assert outputs(out) == names

    bad.unlink()
    files.jpeg_tiff(scans / "torn.tif")
    before = (out / names[0]).stat()
    result = convert(scans, out)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (
        0,
        "1 converted, 4 skipped, 0 failed",
    )
    assert (out / names[0]).stat() == before


def test_an_output_of_something_else_is_not_taken_for_finished(scans, tmp_path):
    out = tmp_path / "out"
    assert convert(scans / "a.svs", f"{out}/").exit_code == 0
    for arguments in ([scans / "a.tif", out], [scans / "a.svs", out, "--codec", "gzip"]):
        result = convert(*arguments)
        assert result.exit_code == 1
        assert "exists; pass --overwrite" in result.stderr
        assert "of another source, or has other options" in result.stderr
    assert convert(scans / "a.tif", out, "--overwrite", "--format", "0.4").exit_code == 0
    assert (out / "a.ome.zarr/.zgroup").exists()


def test_outputs_beside_their_slides_are_not_converted_in_turn(scans):
    for summary in ("4 converted, 0 skipped", "0 converted, 4 skipped"):
        assert summary in convert(scans, scans).stdout
    assert len(outputs(scans)) == 4


def test_no_source_is_dropped_and_no_other_image_is_taken_for_an_output(scans, tmp_path):
    ga.to_zarr(files.picture(9, 9, 1), scans / "B.ome.zarr")
    (scans / "link.svs").symlink_to(scans / "a.svs")
    (tmp_path / "empty").mkdir()
    result = convert(scans, tmp_path / "empty", "~nobody-here/a", tmp_path)
    assert result.stdout.splitlines()[-1] == "6 converted, 0 skipped, 2 failed"
    assert convert(scans, scans, "--overwrite").exit_code == 0
    assert ga.open(scans / "B.ome.zarr")[0].shape == (9, 9)


def test_an_output_never_replaces_another_source(scans):
    ga.to_zarr(files.picture(9, 9, 1), scans / "more/B.ome.zarr")
    result = convert(scans, scans / "more", "--overwrite")
    assert (result.exit_code, "holds a source of this batch" in result.stderr) == (1, True)
    assert ga.open(scans / "more/B.ome.zarr")[0].shape == (9, 9)


def test_links_are_followed(scans, tmp_path):
    for name in ("top", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "top/linked").symlink_to(scans)
    (scans / "loop").symlink_to(scans)
    assert "4 converted" in convert(tmp_path / "top", tmp_path / "out").stdout
    (tmp_path / "a.zarr").symlink_to(tmp_path / "scratch")
    assert convert(scans / "a.svs", tmp_path / "a.zarr").exit_code == 0
    assert ga.open(tmp_path / "a.zarr").axes == "cyx"


def test_labels_that_cannot_be_written_can_be_left_out(tmp_path):
    source, out = tmp_path / "a.zarr", tmp_path / "b.zarr"
    ga.to_zarr(np.eye(9), source, labels={"a": np.eye(9) > 0})
    zarr.create_array(source / "labels/a/0", data=np.eye(9), overwrite=True)
    assert "pass --no-labels" in convert(source, out).stderr
    assert convert(source, out, "--no-labels").exit_code == 0
    assert not ga.open(out).labels


def test_a_mask_becomes_a_label_image(tmp_path):
    mask = np.indices((600, 9), "u1").sum(axis=0, dtype="u1") % 2 * 100
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    ga.to_zarr(mask, tmp_path / "a.zarr", format="0.4")
    assert convert(tmp_path / "mask.tif", tmp_path / "a.zarr/labels/m").exit_code == 0
    assert_array_equal(ga.open(tmp_path / "a.zarr", device="cpu").labels["m"][1], zarrs.modes(mask))


def test_two_slides_never_share_an_output(scans, tmp_path):
    files.jpeg_tiff(scans / "more/a.svs")
    with pytest.raises(ArgumentError, match="would both be written"):
        convert(scans / "a.svs", scans / "more/a.svs", tmp_path / "out")
    with pytest.raises(ArgumentError, match="names one image"):
        convert(scans / "a.svs", scans / "a.tif", tmp_path / "out.zarr")
    # The shell's *.svs with the destination forgotten.
    assert convert(scans / "a.svs", scans / "a.tif").exit_code == 1
    assert convert(scans / "a.svs", scans / "B.OME.TIFF", scans / "a.tif").exit_code == 1
    assert not outputs(tmp_path)


def test_the_rate_leaves_out_what_was_resumed():
    pace = Pace(pixels=10**9)
    assert pace.describe(0.5, now=100) == " 50%"
    assert pace.describe(0.6, now=120) == " 60%, 5 MPix/s, 0:01:20 left"


def test_a_terminal_gets_a_bar(sample, tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    command, shown = [*COMMAND, sample, tmp_path / "a.zarr", "--device", "cpu"], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):
            while text := os.read(ours, 4096):
                shown += text
    os.close(ours)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "MPix/s", " left", "converted"))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_finishes_after_a_kill(device, sample, tmp_path, how):
    out = tmp_path / "a.zarr"
    arguments = [sample, out, "--shards", "1MiB", "--device", device.device]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        while len(list(tmp_path.glob("*.partial/*/image/0/c/0/*/*"))) < 20:
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(how)
        assert (b"for a resume" in process.stderr.read()) == (how == signal.SIGINT)
    assert not out.exists()
    finished = {path.stat().st_ino for path in tmp_path.glob("*.partial/*/image/0/c/0/*/*")}
    assert convert(*arguments).exit_code == 0
    assert finished <= {path.stat().st_ino for path in out.glob("0/c/0/*/*")}
    _, levels = zarrs.read(out)
    assert_array_equal(levels[0], ga.open(sample, device="cpu")[0].transpose(2, 0, 1))
    zarrs.check_means(levels[1:])
    assert_array_equal(levels[1][:, :900], zarrs.quads(levels[0][:, :1800]).mean(axis=0).round())


@pytest.mark.slow
def test_a_cluster_does_the_work(device, scans, tmp_path):
    with ga.cluster(device=device.device, n_workers=2, threads_per_worker=2) as client:
        options = ["--scheduler", client.scheduler.address, "--shards", "16KiB", "--chunks", "32"]
        options += ["--levels", "3"]
        result = subprocess.run(
            [*COMMAND, scans, tmp_path, *options], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert "100%" in result.stderr
    _, levels = zarrs.read(tmp_path / "B.ome.zarr")
    assert_array_equal(levels[0], ga.open(scans / "a.svs", device="cpu")[0].transpose(2, 0, 1))
    zarrs.check_means(levels)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("scheduler", 1)])
def test_a_batch_on_a_cluster_says_why_it_waits_and_why_it_stops(scans, tmp_path, how, status):
    file = tmp_path / "scheduler.json"
    command = [*COMMAND, scans, tmp_path / "out", "--scheduler", file]
    with (
        clusters.started([*clusters.DASK_SCHEDULER, "--scheduler-file", file]) as head,
        clusters.started(command, stderr=subprocess.PIPE) as process,
    ):
        assert process.stderr.readline().startswith("Waiting for a worker")
        process.send_signal(signal.SIGINT) if how == "interrupt" else head.kill()
        assert process.wait(60) == status
        assert "resume" in process.stderr.read()


@pytest.mark.slow
def test_a_terminal_gets_each_line_whole(tmp_path):
    (source := tmp_path / f"{'long ' * 30}name.svs").write_text("no slide")
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, source, tmp_path / "a.zarr"], stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert f"{source}: failed" in shown
