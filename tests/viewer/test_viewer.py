"""The kernel's side of `view`, through the messages that a browser sends and gets."""

import gc
import queue
import re
import subprocess
import sys
import threading
import weakref
import zlib

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
from distributed import Client, LocalCluster
from scipy import ndimage
from skimage.color import rgb2hed
from skimage.measure import block_reduce

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, MissingLibraryError
from gpuarrays.slide.grids import spanned
from gpuarrays.viewer.layer import TILE
from gpuarrays.viewer.tile_queue import JOBS
from tests.support import ROOT, clusters, files
from tests.support.clusters import until

pytest.importorskip("anywidget")

RGB = np.random.default_rng(0).integers(0, 256, (1300, 2100, 3), "u1")


class Screen:
    """Stands where the browser does."""

    def __init__(self, *arguments, **options):
        self.view, self.replies, self.seen = ga.view(*arguments, **options), queue.Queue(), None
        self.work = []
        self.view._send = lambda message, buffers=None: self._hear(message, buffers)

    def _hear(self, message, buffers):
        if message["method"] == "custom" and message["content"]["type"] == "work":
            self.work.append(message["content"])
        elif message["method"] == "custom":
            self.replies.put((message["content"], buffers))

    def ask(self, tiles, step=1, *, overlay=False, plane=(), channels=None, allow=False, edge=TILE):
        layer = self.view._overlay if overlay else self.view._image
        finest = layer["grids"][0]["pixel"][0]
        grid = [(g["pixel"][0] / finest, g["edge"]) for g in layer["grids"]].index((step, edge))
        channels = channels or range(len(layer["channels"]))
        wish = {"layer": layer["number"], "grid": grid, "plane": plane, "channels": channels}
        self.send([{**wish, "tiles": tiles, "allow": allow}])
        return self

    def send(self, wishes, gone=False):
        message = {"screen": "a", "seen": self.seen, "wishes": wishes, "gone": gone}
        self.view._handle_custom_msg(message, [])

    def answers(self):
        """By (column, row), the pixels, or else the reply."""
        until(lambda: not self.view._server.busy, 200)
        found = {}
        while not self.replies.empty():
            reply, buffers = self.replies.get()
            self.seen, answer = reply["serial"], reply
            if reply["type"] == "tile":
                data = zlib.decompress(buffers[0]) if reply["deflated"] else buffers[0]
                answer = np.frombuffer(data, reply["dtype"]).reshape(reply["shape"])
            for *_, column, row in reply["tiles"]:
                assert (column, row) not in found
                found[column, row] = answer
        return found

    def expect(self, wanted, step=1, tolerance=0, **options):
        """Asks for a whole grid."""
        wanted = np.atleast_3d(wanted)
        places = [*np.ndindex(-(-wanted.shape[1] // TILE), -(-wanted.shape[0] // TILE))]
        found = self.ask(places, step, **options).answers()
        for column, row in places:
            tile, expected = found[column, row], wanted[row * TILE :, column * TILE :][:TILE, :TILE]
            assert not isinstance(tile, dict), tile
            assert tile.shape == expected.shape
            np.testing.assert_allclose(tile, expected, rtol=0, atol=tolerance)


class Gate:
    """A lazy array whose blocks note that they have started, and then wait."""

    def __init__(self, chunks=TILE):
        self.started, self.open = [], threading.Event()
        blocks = da.zeros((TILE, 40 * TILE), chunks=chunks, dtype="u1")
        self.array = blocks.map_blocks(self.hold, name=f"gate-{id(self)}", meta=blocks._meta)

    def hold(self, block, block_id=None):
        self.started.append(block_id[1])
        assert self.open.wait(200)
        return block


def means(array, step):
    size = (step, step, 1)[: array.ndim]
    return block_reduce(array.astype(float), size, np.nanmean, cval=np.nan)


def middles(array, step):
    rows, columns = (np.minimum(np.arange(0, n, step) + step // 2, n - 1) for n in array.shape)
    return array[rows][:, columns]


def view_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("gpuarrays-view")]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("view") / "slide.tif"
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(RGB, tile=(256, 256), metadata=None)
        tiff.write(RGB[::4, ::4], tile=(256, 256), metadata=None, subfiletype=1)
    return path


def test_a_slide_at_every_zoom(device, path):
    screen = Screen(device.open(path))
    screen.expect(RGB)
    screen.expect(means(RGB, 2), 2, 0.5)
    screen.expect(RGB[::4, ::4], 4)
    screen.expect(means(RGB[::4, ::4], 2), 8, 0.5)
    assert screen.ask([(2099, 7)], edge=1).answers()[2099, 7].tolist() == [[RGB[7, 2099].tolist()]]


@pytest.mark.parametrize("form", ["source", "blocks", "eager"])
def test_a_result_and_its_mask(device, path, form):
    stain = ga.color.rgb2hed(device.open(path, chunks=(300, 700))[0])[..., 0]
    stain = {"source": lambda: stain, "blocks": stain.persist, "eager": stain.compute}[form]()
    values = device.host(stain)
    np.testing.assert_allclose(values, rgb2hed(RGB)[..., 0], atol=1e-5)
    screen = Screen(stain, overlay=stain > 0.05)
    for step in (1, 8):
        screen.expect(means(values, step), step, 1e-5)
        screen.expect(middles(values > 0.05, step), step, overlay=True)


@pytest.mark.parametrize("axes", ["tczyx", "zyxct", "xczty"])
@pytest.mark.parametrize("lazy", [False, True])
def test_any_order_of_axes(device, axes, lazy):
    values = np.random.default_rng(0).integers(0, 2**16, (2, 5, 3, 30, 600), "u2")
    array = device.xp.asarray(np.einsum(f"tczyx->{axes}", values).copy())
    array = da.from_array(array, [200 if a == "x" else 2 for a in axes]) if lazy else array
    screen = Screen(array, axes=axes, overlay=array.max(axes.index("c")) > 60_000)
    plane = [{"t": 1, "z": 2}[axis] for axis in axes if axis in "tz"]
    wanted = np.moveaxis(values[1, [0, 3, 4], 2], 0, -1)
    screen.expect(means(wanted, 2), 2, 0.5, plane=plane, channels=[0, 3, 4])
    screen.expect(values[1, :, 2].max(0) > 60_000, plane=plane, overlay=True)
    assert screen.view._overlay["follows"] == (0, 1)


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", "i4", "u8", "i8", "f2", "f4", ">f8"])
def test_values_arrive_exactly(dtype):
    kind = np.dtype(dtype).kind
    limits = {"b": None, "f": np.finfo}.get(kind, np.iinfo)
    ends = [0, 1] if kind == "b" else [limits(dtype).min, limits(dtype).max]
    values = np.array([ends, ends[::-1]], dtype)
    assert Screen(values).ask([(0, 0)]).answers()[0, 0][..., 0].tolist() == values.tolist()


def test_only_what_is_on_screen_is_read(path, reads):
    slide = ga.open(path, device="cpu")
    screen = Screen(slide, overlay=ga.ndimage.gaussian_filter(slide[0][..., 0], 2) > 100)
    assert reads == []
    screen.ask([(1, 1)], overlay=True).answers()
    assert [region.spans[:2] for _, region in reads] == [(range(504, 1032),) * 2]


def test_strips_and_blocks_are_computed_once_for_a_screen(tmp_path, reads):
    tifffile.imwrite(tmp_path / "strips.tif", RGB, rowsperstrip=16, compression="zlib")
    screen = Screen(ga.open(tmp_path / "strips.tif", device="cpu"))
    assert len(screen.ask([(0, 0), (1, 0), (2, 0)]).answers()) == 3
    assert len(reads) == 1
    gate = Gate(chunks=4 * TILE)
    gate.open.set()
    assert len(Screen(gate.array).ask([(2, 0), (3, 0), (4, 0)]).answers()) == 3
    assert sorted(gate.started) == [0, 1]


def test_a_coarse_overlay_has_tiles_that_fit_a_screen():
    heat = np.arange(60 * 100.0).reshape(60, 100)
    screen = Screen(da.zeros((60 * 224 - 100, 100 * 224 - 30)), overlay=heat)
    assert screen.view._overlay["grids"][1]["pixel"] == [224, 224]
    found = screen.ask([(3, 1)], overlay=True, edge=2).answers()
    np.testing.assert_array_equal(found[3, 1][..., 0], heat[2:4, 6:8])
    stated = ga.view(np.zeros((1000, 2000)), overlay=np.zeros((7, 17)), overlay_downsample=100)
    assert stated._overlay["grids"][1]["pixel"] == [100, 100]


@pytest.mark.parametrize(
    ("fine", "coarse", "wanted"),
    [
        ((46000, 32914), (2875, 2057), (16, 16)),
        ((46000, 32914), (206, 147), (224, 224)),
        ((1000, 500), (10, 5), (100, 100)),
        ((1001, 1001), (500, 500), (2, 2)),
        ((46000, 32914), (1024, 733), (46000 / 1024, 32914 / 733)),
    ],
)
def test_the_scale_of_a_coarser_grid(fine, coarse, wanted):
    assert spanned(fine, coarse) == wanted


def test_tiles_that_were_left_are_dropped(path, monkeypatch):
    started, gate, read = [], threading.Event(), ga.reader.read

    def held(file, level, region, *others):
        started.append((region.start[1] // TILE, region.start[0] // TILE))
        assert gate.wait(200)
        return read(file, level, region, *others)

    monkeypatch.setattr("gpuarrays.reader.read", held)
    screen, first = Screen(ga.open(path, device="cpu")), [*np.ndindex(4, 3)]
    screen.ask(first)
    until(lambda: started)
    kept = started[0]
    screen.ask([kept, (4, 0)])
    gate.set()
    assert {kept, (4, 0)} <= screen.answers().keys() <= {*first[:JOBS], (4, 0)}
    assert {*started} <= {*first[:JOBS], (4, 0)}
    assert started.count(kept) == 1


@pytest.mark.parametrize("end", ["pan", "replace", "close"])
def test_a_long_computation_is_given_up_and_its_threads_end(end, monkeypatch):
    monkeypatch.setattr("gpuarrays.viewer.tile_queue.CPU_COUNT", 2)
    gate = Gate()
    screen = Screen(np.zeros(gate.array.shape, "u1"), overlay=gate.array)
    screen.ask([(0, 0)], 64, overlay=True)
    until(lambda: gate.started)
    if end == "pan":
        screen.send([])
    elif end == "replace":
        screen.view.overlay = None
    else:
        screen.view.close()
    gate.open.set()
    assert screen.answers() == {}
    until(lambda: not view_threads())
    assert len(gate.started) <= 2


def test_a_tile_on_its_way_is_not_sent_again(monkeypatch):
    monkeypatch.setattr("gpuarrays.viewer.server._LOST_AFTER", 1e9)
    screen = Screen(RGB)
    assert [*screen.ask([(0, 0)]).answers()] == [(0, 0)]
    screen.seen = 0
    assert [*screen.ask([(0, 0), (1, 0)]).answers()] == [(1, 0)]
    assert [*screen.ask([(0, 0)]).answers()] == [(0, 0)]  # The browser has dropped it.


EXPENSIVE = {
    "no levels": (lambda x: ga.ndimage.gaussian_filter(x, 2, output="f4"), 8),
    "blocks": (lambda x: x.astype("f8").map_blocks(np.sqrt), 8),
    "our statistic": (lambda x: x > ga.stats.mean(x), 1),
    "a threshold": (lambda x: x > ga.stats.threshold_otsu(x), 1),
    "dask's statistic": (lambda x: x > x.astype("f8").mean(), 1),
    "labels": (lambda x: ga.ndimage.label(x > 250)[0], 1),
    "an FFT": (lambda x: abs(ga.fft.fft2(x)), 1),
}


@pytest.mark.parametrize("name", EXPENSIVE)
def test_the_whole_slide_is_computed_only_when_allowed(path, reads, name):
    operation, step = EXPENSIVE[name]
    slide = ga.open(path, device="cpu", chunks=512)
    screen = Screen(
        slide, overlay=operation(slide[0][..., 0]), limit="2 MB" if step == 1 else "20 MB"
    )
    assert screen.ask([(0, 0)], step, overlay=True).answers()[0, 0]["type"] == "refusal"
    if step == 1:
        assert screen.ask([(0, 0)], overlay=True, edge=1).answers()[0, 0]["type"] == "refusal"
    assert reads == []
    assert screen.ask([(0, 0)], step, overlay=True, allow=True).answers()[0, 0].ndim == 3
    again = screen.ask([(0, 0)], 4, overlay=True).answers()
    assert again[0, 0]["type"] == "refusal"
    if step > 1:
        assert screen.ask([(0, 0)], overlay=True).answers()[0, 0].shape == (TILE, TILE, 1)


@pytest.mark.parametrize("name", [name for name, (_, step) in EXPENSIVE.items() if step == 1])
def test_what_depends_on_the_whole_slide_is_announced_and_computed_once(device, path, reads, name):
    slide = device.open(path, chunks=512)
    result = EXPENSIVE[name][0](slide[0][..., 0])
    wanted, screen = device.host(result), Screen(slide, overlay=result)
    screen.ask([(0, 0)], overlay=True).answers()
    assert [work["whole"] for work in screen.work] == [True]
    reads.clear()
    screen.expect(wanted, tolerance=1e-6 * wanted.max(), overlay=True)
    assert (reads, len(screen.work)) == ([], 1)


def test_a_level_that_was_allowed_survives_a_pan_and_is_asked_about_once():
    gate = Gate(chunks=(TILE, 10 * TILE))
    screen = Screen(gate.array + gate.array.max(), limit=gate.array.nbytes)
    assert screen.ask([(0, 0)]).answers()[0, 0]["type"] == "refusal"
    screen.ask([(0, 0)], allow=True)
    until(lambda: gate.started)
    screen.ask([(30, 0)])
    until(lambda: len(screen.work) == 2)
    gate.open.set()
    assert screen.answers()[30, 0].shape == (TILE, TILE, 1)
    assert screen.ask([(15, 0)]).answers()[15, 0].shape == (TILE, TILE, 1)
    assert sorted(gate.started) == [0, 1, 2, 3]


def test_other_work_is_announced_and_not_kept(path):
    slide = ga.open(path, device="cpu", chunks=512)
    screen = Screen(slide, overlay=slide[0][..., 0].map_blocks(np.sqrt))
    screen.ask([(0, 0)]).answers()
    for step in (8, 1):
        screen.ask([(0, 0)], step, overlay=True).answers()
    assert [work["whole"] for work in screen.work] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("end", ["output", "replace", "close"])
def test_a_kept_level_is_freed(path, end):
    slide = ga.open(path, device="cpu", chunks=512)
    screen = Screen(slide, overlay=ga.ndimage.label(slide[0][..., 0] > 250)[0])
    found = screen.ask([(1, 1)], overlay=True).answers()[1, 1][..., 0]
    np.testing.assert_array_equal(found, ndimage.label(RGB[..., 0] > 250)[0][512:1024, 512:1024])
    kept = weakref.ref(screen.view._server._layers[screen.view._overlay["number"]].cache.arrays[0])
    if end == "output":
        screen.send([], gone=True)
    elif end == "replace":
        screen.view.overlay = None
    else:
        screen.view.close()
    until(lambda: gc.collect() >= 0 and kept() is None)


NEVER_DONE = {
    "a task": "ready = entered.is_set",
    "a cluster with no worker": """
cluster = LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **LOCAL)
client, ready, stuck = Client(cluster), lambda: cluster.scheduler.tasks, abs
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEVER_DONE)
def test_a_view_that_is_computing_lets_the_interpreter_exit(name):
    code = f"""
import threading, time, dask.array as da, gpuarrays as ga
from distributed import Client, LocalCluster
LOCAL, entered = {clusters.LOCAL!r}, threading.Event()
def stuck(block):
    entered.set()
    threading.Event().wait()
{NEVER_DONE[name]}
zeros = da.zeros((9, 9))
view = ga.view(zeros.map_blocks(stuck, meta=zeros._meta))
wish = dict(grid=1, plane=[], channels=[0], tiles=[[0, 0]], allow=False)
wish["layer"] = view._image["number"]
view._handle_custom_msg(dict(screen="a", seen=None, wishes=[wish]), [])
while not ready():
    time.sleep(0.05)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=200, check=False).returncode == 0


def test_a_pyramid_is_always_read_and_a_memory_map_is_not(path, tmp_path):
    Screen(ga.open(path, device="cpu"), limit=1).expect(RGB[::4, ::4], 4)
    mapped = np.memmap(tmp_path / "raw", "u1", "w+", shape=(4000, 4000))
    assert Screen(mapped, limit="1 MB").ask([(0, 0)], 8).answers()[0, 0]["type"] == "refusal"


def test_a_corrupt_tile_is_reported_and_its_neighbours_are_shown(tmp_path):
    tifffile.imwrite(path := tmp_path / "bad.tif", RGB, tile=(256, 256), compression="zlib")
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[0].dataoffsets[0]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(100))
    found = Screen(ga.open(path, device="cpu")).ask([(0, 0), (1, 0)]).answers()
    assert re.search("CorruptTileError.*bad.tif", found[0, 0]["text"])
    assert "Traceback" in found[0, 0]["trace"]
    np.testing.assert_array_equal(found[1, 0], RGB[:TILE, TILE : 2 * TILE])


def test_a_tile_that_does_not_exist_is_an_error():
    screen = Screen(RGB)
    assert "none of" in screen.ask([(9, 0)]).answers()[9, 0]["text"]
    assert "no plane" in screen.ask([(0, 0)], channels=[3]).answers()[0, 0]["text"]


def test_a_cluster_computes_the_tiles(device, path):
    options = {"n_workers": 1, "threads_per_worker": 2, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(**options, **clusters.LOCAL) as cluster, Client(cluster) as client:
        slide = device.open(path, chunks=512)
        screen = Screen(slide)
        screen.expect(means(RGB, 2), 2, 0.5)
        assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1] >= 6
        screen.view.overlay = (slide[0][..., 0] > 100).persist()
        screen.expect(middles(RGB[..., 0] > 100, 4), 4, overlay=True)
        screen.view.overlay = slide[0][..., 0].map_blocks(lambda _: 1 / 0, dtype=bool)
        assert "ZeroDivisionError" in screen.ask([(0, 0)], overlay=True).answers()[0, 0]["text"]
        screen.view.close()
        until(lambda: gc.collect() >= 0 and not cluster.scheduler.tasks)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("scan.svs", {}, "expected one dask"),
        (np.zeros(5), {}, "two dimensions"),
        (np.zeros((0, 5)), {}, "two dimensions"),
        (np.zeros((5, 5), complex), {}, "abs"),
        ([RGB[::2, ::2], RGB], {}, "finest level first"),
        ([RGB, RGB[..., 0]], {}, "same axes"),
        ([RGB[..., 0], RGB[..., 1]], {}, "stack channels"),
        ([*RGB[..., 0]], {}, r"two dimensions.{,99}\.\.\.\]$"),
        (RGB, {"axes": "yx"}, "axes must"),
        (RGB, {"mpp": 0}, "mpp must"),
        (RGB, {"opacity": 2}, "opacity must"),
        (RGB, {"height": 0}, "height must"),
        (RGB, {"limit": "lots"}, "limit must"),
        (RGB, {"region": (0, 0, 0, 5)}, "region must"),
        (RGB, {"region": (1, 2)}, "region must"),
        (RGB, {"overlay": RGB}, "pick a channel"),
        (RGB, {"overlay": RGB[..., 0].T}, "other proportions"),
        (RGB, {"overlay": RGB[..., 0], "overlay_downsample": 4}, "overlay_downsample=4"),
        (np.zeros((7, 9, 9)), {"overlay": np.zeros((6, 9, 9))}, "does not suit"),
    ],
)
def test_bad_arguments(image, options, message):
    with pytest.raises(ArgumentError, match=message):
        ga.view(image, **options)


def test_setting_an_overlay_computes_nothing_and_a_bad_one_changes_nothing():
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")):
        view = ga.view(RGB, overlay=da.ones(RGB.shape[:2]), region=(1, 2, 30, 40))
        view.overlay = mask = da.zeros(RGB.shape[:2], dtype=bool)
        with pytest.raises(ArgumentError):
            view.overlay = RGB
    assert view.overlay is mask
    assert view.region == (1, 2, 30, 40)


def test_without_anywidget(monkeypatch):
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(MissingLibraryError, match="notebook"):
        ga.view(RGB)


def test_with_no_front_end():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    code = """import dask.array as da, gpuarrays as ga, threading
view = ga.view(da.zeros((10**5, 10**5)))
display(view)
view.overlay = da.ones((100, 100))
assert not any("view" in thread.name for thread in threading.enumerate())"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(notebook, startup_timeout=200).execute()
    shown = [output.data["text/plain"] for output in notebook.cells[0].outputs if "data" in output]
    assert "View of 100000 x 100000" in shown[0]


def test_public_slides(public_data):
    paths = [path for path, _ in files.public_files(public_data, "ome-tiff")]
    for path in (path for path in paths if path.suffix in (".tif", ".tiff")):
        slide = ga.open(path, device="cpu")
        screen = Screen(slide)
        plane = [length - 1 for _, length in screen.view._image["stack"]]
        key = tuple(slice(TILE) if a in "yx" else slice(1) if a == "c" else -1 for a in slide.axes)
        found = screen.ask([(0, 0)], plane=plane, channels=[0]).answers()[0, 0]
        np.testing.assert_array_equal(found.squeeze(), slide[0][key].compute().squeeze())


def test_the_manual(sample, monkeypatch):
    monkeypatch.setattr(ga, "open", lambda _, real=ga.open: real(sample))
    text, names = (ROOT / "docs/viewing.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, names)
        if "def tune" in code:
            before = names["view"].overlay
            names["tune"](0.1)
            assert len(names["view"].overlay) == len(names["slide"])
            assert names["view"].overlay[0].name != before[0].name
    assert names["view"].region == (2000, 1500, 1000, 500)
