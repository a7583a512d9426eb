"""Every benchmark runs at a tiny size, its checks notice faults, and the page shows the results."""

import itertools
import json
import mmap
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.ndimage
import tifffile

import gpuarrays as ga
from benchmarks import report
from benchmarks.__main__ import SUITES, main
from benchmarks.harness import (
    batches,
    chart,
    limits,
    multiplex,
    ours,
    processes,
    slides,
    starting,
    tables,
    timing,
)
from benchmarks.harness.operations import OPERATIONS, Filter, error
from benchmarks.harness.processes import FailedError, Process, attempt
from benchmarks.harness.records import Figure, Record, Run
from benchmarks.harness.transforms import TRANSFORMS
from benchmarks.peers import arrays, nvcomp, resident
from benchmarks.suites import analysis, compare, encode, operations, soak, stages, volume
from gpuarrays.runtime.memory import device_budget
from tests.support import ROOT, files
from tests.support.executors import Inline

OLD = Run("", "1111111", {"GPU": "old"}, {"dask": "1"})
NEW = Run("", "2222222", {"GPU": "new"}, {"dask": "2"})
MODULE = ["-m", "benchmarks"]
INLINE = [
    "-c",
    "from benchmarks.harness import processes; from tests.support.executors import Inline; "
    "from benchmarks.__main__ import main; "
    "processes.ProcessPoolExecutor = Inline; raise SystemExit(main())",
]


class InThisProcess:
    def __init__(self, patience=None):
        pass

    def __call__(self, *call):
        return Inline().submit(*call).result()

    def close(self):
        pass


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "small.tif"
    return files.jpeg_tiff(path, (512, 1024, 3), (256, 256))[0]


@pytest.fixture(scope="module")
def options(source, tmp_path_factory):
    return Namespace(source=source, tissue=source, size=600, keep=tmp_path_factory.mktemp("kept"))


@pytest.fixture(scope="module")
def mosaics(options):
    return slides.from_arguments(options, options.keep, ["ycbcr", "tissue"])


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Runs a subcommand and gives its figures by cell. `python` runs it apart, with no GPU."""
    monkeypatch.setattr(processes, "ProcessPoolExecutor", Inline)

    def run(*words, python=None, status=0):
        saved = tmp_path / "run.json"
        words = [*map(str, words), "--json", str(saved), "--scratch", str(tmp_path)]
        if python:
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            subprocess.run([sys.executable, *python, *words], cwd=ROOT, env=env, check=True)
        else:
            assert main(words) == status
        assert str(tmp_path.parent) not in saved.read_text()
        return {(figure.row, figure.column): figure for figure in Record.load(saved).figures}

    return run


def assert_fills_the_page(subcommand, figures, *names):
    """A new run has these tables, and every row and column of them that the page shows."""
    published = Record.load(report.RESULTS / f"{subcommand}.json").tables()
    cells = {figure.cell for figure in figures.values() if figure.value is not None}
    assert {figure.cell for name in names for figure in published[name]} <= cells


def test_the_page_and_its_chart_show_the_results():
    for path, text in report.outputs().items():
        assert path.read_text() == text, "run python -m benchmarks report"
    records = {path.stem: Record.load(path) for path in report.RESULTS.iterdir()}
    assert all(name == record.subcommand and name in SUITES for name, record in records.items())
    shown = set(report.MARKED.findall(report.PAGE.read_text()))
    assert {name for name, _ in shown} == records.keys() - {"soak"}


def test_a_merged_figure_keeps_its_own_run(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "RESULTS", shutil.copytree(report.RESULTS, tmp_path / "results"))
    (page := tmp_path / "page.md").write_text(report.PAGE.read_text())
    monkeypatch.setattr(report, "PAGE", page)
    before = Record.load(report.RESULTS / "compare.json").figures
    retaken = Figure(tables.COMPARISON, "CPU: read", "gpuarrays", "GPix/s", 7.25, run=NEW)
    absent = replace(retaken, column="cuCIM", role="peer", value=None, note="not run")
    newer = tmp_path / "new.json"

    Record("compare", [replace(retaken, failed=True)]).save(newer)
    with pytest.raises(SystemExit, match="failed a check"):
        main(["report", "--merge", str(newer)])
    Record("compare", [retaken, absent]).save(newer)
    assert main(["report", "--merge", str(newer)]) == 0
    after = Record.load(report.RESULTS / "compare.json").figures
    assert after == [retaken if figure.cell == retaken.cell else figure for figure in before]
    assert "| CPU: read, GPix/s | 7.25<sup>" in page.read_text()
    assert "</sup>*Commit 2222222. GPU: new." in page.read_text()
    assert "from another run" in page.with_suffix(".svg").read_text()


def test_a_record_is_rounded_and_leaves_out_reasons(tmp_path):
    record = Record("volume")
    record.add(Figure("T", "a", "Rate", "GB/s", np.float64(12.345)), OLD)
    record.add(Figure("T", "b", "Rate", "GB/s", note="not run", reason="no /some/path"), OLD)
    record.add(Figure("T", "a", "Other", "px", 61_441), OLD)
    record.add(Figure("T", "b", "Other", "s", 3e-8, failed=True), NEW)
    record.save(tmp_path / "a.json")
    assert "/some/path" not in (tmp_path / "a.json").read_text()
    assert tables.table(Record.load(tmp_path / "a.json").figures).splitlines() == [
        "| T | Rate, GB/s | Other |",
        "|---|---|---|",
        "| a | 12.3 | 61,441 px |",
        "| b | not run | 3e-8 s (failed its check)<sup>1</sup> |",
        "",
        "*Commit 1111111. GPU: old.*",
        "",
        "<sup>1</sup>*Commit 2222222. GPU: new.*",
    ]


def test_a_row_of_times_and_its_chart():
    def figure(name, role, value=None, difference=None, note=""):
        return Figure(
            tables.COMPARISON, "A < B", name, "ms", value, role, difference, note, run=OLD
        )

    row = [figure("gpuarrays", "ours", 2, 0), figure("gone", "peer", note="not run")]
    row += [figure("slow", "peer", 16, 44), figure("fast", "peer", 8, 0, "512 px")]
    row += [figure("loose", "limit", 0.1), figure("tight", "limit", 0.5)]
    peers = "gone not run; slow 16 (off by 44); fast 8 (512 px)"
    assert f"| A < B, ms | 2 | {peers} | loose 0.1; tight 0.5 | 25% |" in tables.table(row)
    bars = ElementTree.fromstring(chart.draw(row)).findall(".//{*}rect")
    lengths = np.array([float(bar.get("width")) for bar in bars])
    assert (lengths / lengths[0]).tolist() == [1, 0.25, 4]


def test_only_gpuarrays_has_to_be_right():
    mine, peer = Figure("T", "a", "b"), Figure("T", "a", "b", role="peer")
    wrong = [partial(timing.Result, 1, 1), partial(timing.Result, 1, np.nan), partial(int, "x")]
    assert not attempt(mine, partial(timing.Result, 1, 0)).failed
    assert not attempt(mine, partial(__import__, "no_such_peer")).failed
    assert all(attempt(mine, measure, 1e-3).failed for measure in wrong)
    assert not any(attempt(peer, measure).failed for measure in wrong)


def test_a_peer_that_dies_is_replaced():
    with closing(Process(patience=120)) as process:
        with pytest.raises(timing.UnavailableError, match="no_such_peer"):
            process(__import__, "no_such_peer")
        with pytest.raises(FailedError, match="died"):
            process(os._exit, 1)
        assert process(abs, -3) == 3


def test_an_isolated_call_has_a_process_of_its_own():
    assert processes.isolated(os.getpid) != os.getpid()


def test_the_benchmarks_notice_one_wrong_pixel(reader, mosaics):
    mosaic = mosaics["scanner"]
    wrong = replace(mosaic, pattern=mosaic.pattern.copy())
    wrong.pattern[20, 30, 1] ^= 4
    block = reader.open(mosaic.path).read_region((10, 5), (300, 200))
    where = [{"array-location": [(5, 205), (10, 310), (0, 3)]}]
    assert [ours._difference(block, m, where).item() for m in (mosaic, wrong)] == [0, 4]


@pytest.mark.slow
def test_the_benchmarks_of_latency(device, mosaics):
    mosaic = mosaics["scanner"]
    assert ours.region(mosaic, timing.random_boxes(mosaic, 100, 10), device.device).difference == 0
    assert starting.ours(mosaic, device.device).difference == 0


@pytest.mark.slow
def test_the_first_sum_has_no_kernels_and_is_checked(device, mosaics, monkeypatch):
    mosaic = mosaics["scanner"].corner(500)
    empty = "assert not os.listdir(os.environ['CUPY_CACHE_DIR'])"
    off = "assert os.environ['CUDA_CACHE_DISABLE'] == '1'"
    monkeypatch.setattr(starting, "_OUR_LEVEL", f"import os; {empty}; {off}{starting._OUR_LEVEL}")
    monkeypatch.setattr(starting, "_REPEATS", 1)
    result = starting.ours_uncached(mosaic, device.device)
    assert 0 < result.value < float(result.note.split()[0])
    with pytest.raises(AssertionError, match="the sum is"):
        starting.ours_uncached(replace(mosaic, pattern=mosaic.pattern // 2), device.device)


@pytest.mark.parametrize(("peak", "failed"), [(8e9, False), (8.01e9, True)])
def test_a_row_fails_if_it_passes_its_budget(mosaics, monkeypatch, peak, failed):
    @contextmanager
    def gpu_peak():
        assert device_budget() == compare.BUDGET
        yield lambda: peak

    monkeypatch.setattr(ours, "gpu_peak", gpu_peak)
    monkeypatch.setattr(ours, "open_on", lambda _, mosaic: ga.open(mosaic.path, device="cpu"))
    row = compare.ROWS["scanner-budget"]
    figure = compare.measure(row, *row.entries, mosaics["scanner"], InThisProcess())
    assert (figure.difference, figure.failed) == (0, failed)
    assert figure.note == f"peak {peak / 1e9:g} GB"


@pytest.mark.gpu
def test_the_peak_counts_freed_memory_until_its_end():
    import cupy

    with timing.gpu_peak() as peak:
        cupy.empty(1 << 26, np.uint8)
        cupy.empty(1 << 27, np.uint8)
    cupy.empty(1 << 30, np.uint8)
    assert 3 << 26 <= peak() < 1 << 30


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


def test_slides_are_kept(options, mosaics):
    times = {path: path.stat().st_mtime_ns for path in options.keep.iterdir()}
    again = slides.from_arguments(options, options.keep, ["ycbcr", "tissue"])
    assert times == {path: path.stat().st_mtime_ns for path in options.keep.iterdir()}
    for mosaic in again.values():
        assert mosaic.total() == ga.open(mosaic.path, device="cpu")[0].sum().compute()


@pytest.mark.parametrize("size", [5, 30, 47, 48, 150])
@pytest.mark.parametrize("key", OPERATIONS)
def test_a_reference_equals_the_operation_on_every_pixel(key, size):
    operation = OPERATIONS[key]
    if is_filter := isinstance(operation, Filter):
        operation = replace(operation, width=5)
    mosaic = slides.Mosaic(None, size, files.picture(16, 23))
    pixels = mosaic.expected(range(size), range(size))
    if is_filter:
        found = [operation.bound(scipy.ndimage)(operation.plane(pixels)).sum()]
    else:
        found = operation.apply(pixels)
    assert error(found, operation.expected(mosaic)) < 1e-12


def test_an_integer_has_to_be_exact():
    assert error([np.uint64(10**14 - 1), 2.0], [10**14, 2.0]) == 1
    assert error([1, 3.0], [1, 4.0]) == 0.25
    assert np.isnan(error([1, np.nan], [1, 4.0]))
    with pytest.raises(AssertionError, match="shape"):
        error([np.ones(3)], [1.0])


def test_the_slide_of_distinct_tiles(tmp_path):
    tifffile.imwrite(source := tmp_path / "small.tif", files.picture(256, 256))
    mosaic = slides.distinct(source, tmp_path / "a.tif", 1100)
    assert ours.read(mosaic, "cpu", summed=True).difference == 0
    assert len({*map(files.digest, files.cut(mosaic.pattern, (256, 256)))}) == 2 * 5


@pytest.mark.slow
def test_compare(measure, source, tmp_path):
    small, options = tmp_path / "small.svs", {"level": 35, "reversible": False}
    pixels = files.picture(300, 200)
    tifffile.imwrite(small, pixels, tile=(64, 64), compression=33005, compressionargs=options)
    rows = ["cpu-read", "cpu-jpeg2000", "cpu-gaussian"]
    found = measure(
        "compare", source, "--size", 600, "--jpeg2000", small, "--rows", *rows, python=MODULE
    )
    assert found["jpeg2000", "Edge"].value == 300
    assert found["CPU: read", "gpuarrays"].difference == 0
    assert found["CPU: read JPEG 2000", "gpuarrays"].difference == 0
    assert 0 < found["CPU: Gaussian, sigma 4, RGB, then sum", "gpuarrays"].difference < 1e-3
    assert {("CPU: read", "cuCIM"), ("CPU: read", "libvips")} <= found.keys()
    (run,) = json.loads((tmp_path / "run.json").read_text())["runs"]
    assert run["command"] == (
        "python -m benchmarks compare small.tif --scratch FOLDER --size 600 --jpeg2000 small.svs "
        f"--rows {' '.join(rows)}"
    )
    assert run["machine"]["GPU"] == "none"
    assert run["versions"]["gpuarrays"] == ga.__version__


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compare --rows jpeg2000", "need --jpeg2000"),
        ("compare --rows tissue gaussian-tissue", "need --tissue"),
        ("cluster --parts model", "needs the batches"),
        ("soak --passes 7", "at least 8"),
    ],
)
def test_options_that_cannot_work(measure, words, message):
    with pytest.raises(SystemExit, match=message):
        measure(*words.split())


def test_stages(kernels, measure, source, mosaics, monkeypatch):
    def clock(run):
        start = time.perf_counter()
        return run(), time.perf_counter() - start

    if kernels.xp is np:
        monkeypatch.setattr(stages, "why_no_gpu", lambda: None)
        monkeypatch.setattr(stages, "with_events", clock)
    monkeypatch.setattr(limits, "fetch_rate", lambda path: 1e6)
    monkeypatch.setattr(limits, "device_rate", lambda: 1e9)
    monkeypatch.setattr(stages, "Job", partial(stages.Job, repeats=1))
    found = measure("stages", source, "--size", 600, "--rows", "gaussian")
    spent = {row: figure.value for (row, column), figure in found.items() if column == "gaussian"}
    launched = sum(ms for name, ms in spent.items() if name.startswith(("`", stages.SUM)))
    assert spent[stages.KERNELS] == pytest.approx(launched, rel=0.01)  # Each has three digits.
    assert min(launched, spent[stages.FETCH], spent[stages.PYTHON]) > 0
    assert any(name.startswith("`") for name in spent)
    stored = mosaics["scanner"].path.stat().st_size
    assert found[stages.FETCH, "Floor of gaussian"].value == float(f"{stored / 1e3:.3g}")


def test_patches(measure):
    """With no source, it generates one."""
    found = measure("patches", "--size", 600, "--batch", 8, "--readers", "cpu")
    assert found["`patches`, CPU", "Rate"].value > 0
    assert found["`patches`, CPU", "Rate"].difference == 0


def test_readers(measure, source):
    found = measure("readers", source, "--size", 600, "--readers", "cpu")
    assert [found["gpuarrays, CPU", name].difference for name in ("scanner", "ycbcr")] == [0, 0]
    assert_fills_the_page("readers", found, "In a new process")


def test_encode(measure, source, kernels, monkeypatch):
    monkeypatch.setattr(encode, "Process", InThisProcess)
    monkeypatch.setattr(encode, "require_gpu", lambda: None)
    monkeypatch.setattr(encode, "to_device", lambda pixels, device: kernels.xp.asarray(pixels))
    words = ["encode", source, "--size", 128, "--tiles", 64, "--encoders", "gpu"]
    found = measure(*words, "libjpeg", "libjpeg-standard")
    rows = [encode.ENCODERS[key][0] for key in ("gpu", "libjpeg", "libjpeg-standard")]
    sizes, errors = ([found[row, column].value for row in rows] for column in ("Size", "PSNR"))
    assert sizes[0] == sizes[1] < sizes[2]
    assert 20 < errors[0] == errors[1] == errors[2] < 60

    right = encode.encode
    monkeypatch.setattr(encode, "encode", lambda pixels, tile, quality: right(pixels, tile, 89))
    assert measure(*words, status=1)[rows[0], "Rate"].failed


@pytest.fixture(scope="module")
def fluorescence(source, tmp_path_factory):
    """An image in each encoding, whose last tiles are partly outside it."""
    folder = tmp_path_factory.mktemp("multiplex")
    pattern = multiplex.simulate(source, folder / "pattern.npy")
    names = {"zlib": "a.ome.tif", "zstd": "b.ome.tif", "blosc": "c.ome.zarr"}
    return {c: multiplex.write(pattern, folder / name, 300, c) for c, name in names.items()}


@pytest.mark.slow
def test_encodings(measure, source, tmp_path):
    words = ["encodings", source, "--size", 512, "--multiplex-size", 600]
    words += ["--keep", tmp_path / "kept", "--readers"]
    found = measure(*words, "cpu", "tifffile", "tensorstore")
    exact = Counter(column for (_, column), figure in found.items() if figure.difference == 0)
    assert exact == {"CPU": 10, "tifffile": 8, "TensorStore": 1}
    assert [found[row, "CPU"].unit for row in ("zstd", "multiplex-zstd")] == ["GPix/s", "GB/s"]
    times = {path: path.stat().st_mtime_ns for path in (tmp_path / "kept").iterdir()}
    assert len(measure(*words, "--slides", "deflate", "multiplex-zlib", "multiplex-blosc")) == 3
    assert times == {path: path.stat().st_mtime_ns for path in (tmp_path / "kept").iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "peer"), [("zlib", arrays.with_tifffile), ("blosc", arrays.with_tensorstore)]
)
def test_one_wrong_pixel_of_a_multiplex_image_is_noticed(fluorescence, tmp_path, codec, peer):
    image = fluorescence[codec]
    pattern = image.pattern.copy()
    pattern[5, 299, 7] += 3
    pattern[2, 0, 0] -= 3  # So the sum is right.
    np.save(tmp_path / "wrong.npy", pattern)
    both = image, replace(image, pattern_file=tmp_path / "wrong.npy")
    assert [ours.read(each, "cpu", summed=True).difference for each in both] == [0, 3]
    assert [peer(each).difference for each in both] == [0, 3]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["zlib", "zstd", "blosc"])
def test_the_decoders_alone(kernels, fluorescence, monkeypatch, codec):
    batch = batches.read(fluorescence[codec])
    batch = batches.Batch.of(batch.codec, batch.streams[:2], copies=2)
    monkeypatch.setattr(batches, "read", lambda image: batch)
    monkeypatch.setattr(batches, "REPEATS", 1)
    if kernels.xp is np:
        monkeypatch.setattr(batches, "require_gpu", lambda: None)
        monkeypatch.setattr(batches, "module_for", lambda device: np)
    else:
        pytest.importorskip("nvidia.libnvcomp")
        assert nvcomp.decode(fluorescence[codec]).difference == 0
    assert batches.kernels(fluorescence[codec]).difference == 0
    batch.plain[1, -1] ^= 1
    assert batches.kernels(fluorescence[codec]).difference == 1


@pytest.mark.parametrize("codec", ["deflate", "zstd", "lzw"])
def test_a_batch_holds_all_the_tiles_of_a_slide(source, tmp_path, codec):
    mosaic = slides.lossless(source, tmp_path / "a.tif", 1024, codec)
    batch = batches.read(mosaic)
    assert (batch.codec, len(batch.streams), batch.copies) == (codec, 8, 2)
    assert batch.copies * batch.plain.sum() == mosaic.total()


def test_volume(measure, monkeypatch):
    def seconds(read, header, total):
        """Only a GPU can take the timed reads."""
        if read is volume.pinned:
            raise ImportError("no CuPy")
        assert ga.open(header, device="cpu")[0].sum().compute() == total
        return 2 * volume.EDGE**2 / 1e9, volume.EDGE**2 / 1e9

    monkeypatch.setattr(volume, "isolated", lambda _, *arguments: seconds(*arguments))
    found = measure("volume", "--gigabytes", 0.02)
    assert [found["gpuarrays, auto", column].value for column in ("Cold", "Warm")] == [3, 6]
    assert found["One pinned buffer", "Cold"].note == "not run"


@pytest.mark.slow
def test_analysis(measure, source):
    found = measure(
        "analysis", source, "--size", 600, "--no-peers", "--job", "ycbcr", python=INLINE
    )
    assert found["rgb2hed, Gaussian, threshold, count", "Relative error"].value == 0
    assert found["ycbcr", "Relative error of the power"].value < 1e-3
    assert found["ycbcr", "Largest error in the Zarr"].value < 1e-3


@pytest.mark.parametrize(
    ("error", "peak", "status"), [(0, 4e9, 0), (0, 4.001e9, 1), (1e-5, 0, 1), (np.nan, 0, 1)]
)
def test_analysis_fails_on_an_error_or_a_broken_budget(
    measure, source, monkeypatch, error, peak, status
):
    monkeypatch.setattr(analysis, "isolated", lambda *_: analysis.Outcome(1, error, peak))
    words = ["--size", 256, "--no-peers", "--operations", "gaussian"]
    measure("analysis", source, *words, status=status)


@pytest.mark.slow
def test_cells(measure, sample, tmp_path):
    tissue = ga.open(sample, device="cpu").read_region((2400, 1600), (1024, 1024))
    tifffile.imwrite(path := tmp_path / "tissue.tif", tissue)
    found = measure("cells", "--tissue", path, "--size", 1024, python=INLINE)
    counts = [figure.value for (_, column), figure in found.items() if column == "Objects"]
    assert len(counts) == 4
    assert counts[1] == counts[2] == counts[3] > 100


@pytest.mark.slow
def test_operations(measure, source, monkeypatch):
    monkeypatch.setattr(operations, "Process", InThisProcess)
    monkeypatch.setattr(timing, "_MOST_REPEATS", 1)
    found = measure("operations", "--tissue", source, "--size", 300, "--no-peers")
    assert [row for row, _ in found] == [*operations.TITLES.values()]
    limits = {each.title: each.tolerance for each in TRANSFORMS.values()}
    for (row, _), figure in found.items():
        assert figure.value > 0
        assert figure.difference <= limits.get(row, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("key", TRANSFORMS)
def test_a_transform_that_is_a_pixel_off_fails_its_check(mosaics, key):
    operation, mosaic = TRANSFORMS[key], mosaics["tissue"].corner(300)
    if operation.total:
        found = ga.to_numpy(operation.from_file(mosaic)).compute()
        with pytest.raises(AssertionError, match="the sum"):
            operation.check_total(mosaic, 0.99 * found.sum())
    else:
        found = operation.ours(operation.prepare(mosaic.expected(range(300), range(300))))
    wrong = [found[0] + 1] if key == "register" else np.roll(found, 1, 1)
    assert operation.difference(mosaic, found) <= operation.tolerance
    assert operation.difference(mosaic, wrong) > operation.tolerance


def test_an_operation_that_fails_or_is_wrong_loses_no_other(measure, source, monkeypatch):
    monkeypatch.setattr(operations, "Process", InThisProcess)
    monkeypatch.setitem(OPERATIONS, "mean", replace(OPERATIONS["mean"], apply=None))
    monkeypatch.setitem(
        OPERATIONS, "std", replace(OPERATIONS["std"], apply=OPERATIONS["max"].apply)
    )
    words = ["--size", 64, "--no-peers", "--rows", "mean", "std", "max"]
    found = measure("operations", source, *words, status=1).values()
    assert [(bool(each.value), each.failed) for each in found] == [(0, 1), (1, 1), (1, 0)]


def test_a_peer_is_given_its_fastest_exact_way(mosaics, monkeypatch):
    class Resident(np.ndarray):
        device, get = SimpleNamespace(synchronize=lambda: None), np.ndarray.copy

    def timed(way, plane):
        rate, function = way
        return rate, function(plane).view(Resident)

    def best(*ways):
        return resident.filtered(lambda _: ways, operation, mosaic)

    operation, mosaic = OPERATIONS["median-5"], mosaics["tissue"].corner(200)
    monkeypatch.setattr(resident, "_upload", lambda part: part.pattern[:200, :200])
    monkeypatch.setattr(resident, "_timed", timed)
    monkeypatch.setattr(resident, "TRIAL_EDGE", 150)
    right = operation.bound(scipy.ndimage)
    assert best((1, right), (9, np.copy), (2, right)) == timing.Result(2, 0)
    assert best((0.01, right)) == timing.Result(0.01, 0, "150 px")
    assert best((9, np.copy)).difference > 0


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("key", ["max", "open-binary", "to-numpy"])
def test_cupy_as_a_peer(mosaics, key):
    assert operations.peers_of(key)["CuPy"](mosaics["tissue"]).difference == 0


@pytest.mark.slow
def test_convert(measure, source, tmp_path):
    words = ["--size", 2048, "--ways", "cpu", "--peers", "--disk", tmp_path]
    found = measure("convert", source, *words)
    assert sum(figure.value > 0 for (row, _), figure in found.items() if row == "gpuarrays") == 5
    assert_fills_the_page("convert", found, "To a disk")


@pytest.mark.slow
def test_write(measure, source):
    ways = ["smoothed", "copy", "zarr", "ozx"]
    found = measure("write", source, "--size", 1024, "--ways", *ways, "--peers", "tifffile")
    sizes = [figure.value for (_, column), figure in found.items() if column == "Size"]
    assert len(sizes) == 5
    assert 0 < sizes[0] < sizes[2] / 2


@pytest.mark.slow
def test_cluster(measure, source):
    words = ["--size", 768, "--gpus", 2, "--parts", "one", "batches", "spilling", "model"]
    found = measure("cluster", source, *words, python=INLINE)
    assert found["20 slides, summed", "Rate"].value > 0
    assert found["Summing it then", "Measured"].value > 0
    assert sum(figure.value > 0 for (row, _), figure in found.items() if row == "2, modelled") == 4


@pytest.mark.slow
def test_security(measure, source):
    found = measure("security", source, "--size", 600, "--rounds", 1, python=INLINE)
    assert_fills_the_page("security", found, "Security")


@pytest.mark.slow
def test_soak(measure, source):
    found = measure("soak", source, "--size", 600, "--passes", 8, "--threads", 4, python=INLINE)
    assert found["Host, resident", "At the end"].value > 0


@pytest.mark.slow
def test_the_soak_detects_a_wrong_and_a_changed_result():
    def faults(*tasks):
        return [(figure.row, figure.note) for figure in soak.soak(tasks, [], 8, 2) if figure.failed]

    calls = itertools.count()
    steady = soak.Task("steady", partial(np.ones, 3), np.all)
    wrong = soak.Task("wrong", partial(np.zeros, 3), np.all)
    drifting = soak.Task("drifting", lambda: np.array([next(calls) < 5]), np.all)
    assert faults(steady) == []
    assert faults(steady, wrong) == [("wrong", "in pass 1, it differs from the reference")]
    assert faults(steady, drifting) == [("drifting", "in pass 6, it differs from pass 1")]


@pytest.mark.slow
def test_the_soak_detects_a_leak(device):
    held = []

    def leak():
        held.append(device.xp.ones(32 * soak.MB, np.uint8))
        return held[-1][:8]

    figures = soak.soak([soak.Task("leak", leak, np.all)], soak.gauges_of(device.device), 8, 2)
    gauge = "Host, resident" if device.device == "cpu" else "GPU, in CuPy's arrays"
    assert (gauge, "Growth") in [(f.row, f.column) for f in figures if f.failed]
