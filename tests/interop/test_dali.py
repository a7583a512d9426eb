"""Slides through real DALI pipelines."""

import copyreg
import gc
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import color, transform

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, CorruptTileError
from gpuarrays.interop.dali import PatchSource, RegionSource
from tests.support import ROOT, files
from tests.support.dali_pipelines import (
    epoch,
    fn,
    mixed,
    on_host,
    pipeline,
    place_of,
    shuffled,
)

ALL = ("pixels", "locations", "slides", "indices")
EXECUTORS = {
    "dynamic": {},
    "static": {"exec_dynamic": False},
    "serial": {"exec_async": False, "exec_pipelined": False},
}
each_executor = pytest.mark.parametrize("executor", EXECUTORS.values(), ids=EXECUTORS)


@pytest.fixture(scope="module")
def pyramids(tmp_path_factory):
    """The levels of two JPEG slides, as tifffile decodes them, by path."""
    found = {}
    for seed in range(2):
        path = tmp_path_factory.mktemp("dali") / "slide.tif"
        pixels = files.picture(768, 1024, seed=seed)
        with tifffile.TiffWriter(path) as tiff:
            for step in (1, 2):
                options = {"tile": (64, 64), "compression": "jpeg", "metadata": None}
                tiff.write(pixels[::step, ::step], subfiletype=step - 1, **options)
        found[str(path)] = [tifffile.imread(path, key=level) for level in range(2)]
    return found


@pytest.fixture
def slides(device, pyramids):
    return [device.open(path) for path in pyramids]


@pytest.fixture
def on_cpu(pyramids):
    return [ga.open(path, device="cpu") for path in pyramids]


@pytest.fixture
def on_gpu(pyramids):
    return [ga.open(path, device="cuda") for path in pyramids]


@pytest.fixture
def expect(pyramids):
    def cut(slide, location, size, level=0):
        (x, y), (width, height) = np.array(location) >> level, np.broadcast_to(size, 2)
        return pyramids[slide.path][level][y : y + height, x : x + width]

    return cut


@pytest.fixture
def stall():
    """A function that keeps CuPy's current stream busy for some millions of cycles."""
    import cupy

    source = """extern "C" __global__ void stall(long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;) {}
    }"""
    kernel = cupy.RawKernel(source, "stall")
    kernel.compile()
    return lambda millions: kernel((1,), (1,), (np.int64(millions * 10**6),))


@pytest.fixture(scope="session")
def streams():
    """They outlive the pipelines, which keep only their handles."""
    import cupy

    return [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]


def calling(function, place, **options):
    return partial(fn.python_function, function=function, device=place, **options)


def assert_same(samples, expected, tolerance=0):
    for sample, wanted in zip(samples, expected, strict=True):
        np.testing.assert_allclose(sample, wanted, rtol=0, atol=tolerance, strict=True)


@each_executor
def test_sizes_levels_and_slides_share_a_batch(slides, expect, executor):
    regions = mixed(slides, 10)
    source = RegionSource(regions, 4, outputs=ALL)
    pipe = pipeline(source, place_of(slides[0]), settings=executor, num_outputs=4, layout=["HWC"])
    for _ in range(2):
        pixels, locations, owners, indices, lengths = epoch(pipe)
        assert_same(pixels, [expect(*region) for region in regions])
        assert np.array_equal(locations, [region[1] for region in regions])
        assert (owners, indices, lengths) == ([0, 1] * 5, [*range(10)], [4, 4, 2])
    assert len(source) == 3


def test_uniform_and_mixed_batches_alternate(slides, expect):
    regions = [(slides[0], (n, 3 * n), 50) for n in range(4)] + mixed(slides, 4)
    regions += [(slides[1], (7, 9), (1, 1))]
    pixels, _ = epoch(pipeline(RegionSource(iter(regions), 4), place_of(slides[0])))
    assert_same(pixels, [expect(*region) for region in regions])


def test_regions_over_the_edge_are_padded(slides, pyramids):
    slide = slides[0]
    regions = [(slide, (-10, -20), (40, 50)), (slide, (1000, 750), (60, 33))]
    regions += [(slide, (-400, 0), 40, -1)]
    pixels, _ = epoch(pipeline(RegionSource(regions, 4), place_of(slide)))
    padded = np.pad(pyramids[slide.path][0], [(50, 50), (50, 50), (0, 0)], constant_values=255)
    white = np.full((40, 40, 3), 255, np.uint8)
    assert_same(pixels, [padded[30:80, 40:80], padded[800:833, 1050:1110], white])


def test_channels_may_come_first(device, tmp_path):
    planes = np.random.default_rng(0).integers(0, 1 << 16, (5, 90, 120), np.uint16)
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, tile=(32, 32), metadata={"axes": "CYX"})
    slide = device.open(tmp_path / "a.ome.tif")
    source = RegionSource([(slide, (3, 5), (40, 20)), (slide, (50, 60), (33, 29))], 4)
    pixels, _ = epoch(pipeline(source, place_of(slide), layout="CHW"))
    assert_same(pixels, [planes[:, 5:25, 3:43], planes[:, 60:89, 50:83]])


def test_like_regions_take_one_read(on_cpu, expect, monkeypatch):
    made, read = [], ga.Slide.read_patches

    def note(slide, locations, size, level):
        made.append((on_cpu.index(slide), level, len(locations), *size))
        return read(slide, locations, size, level)

    monkeypatch.setattr(ga.Slide, "read_patches", note)
    a, b = on_cpu
    regions = [(a, (0, 0), (100, 70)), (b, (0, 0), 100), (a, (8, 8), 300), (a, (2, 4), (65, 128))]
    regions += [(a, (0, 0), 100, 1), (a, (50, 50), 90, 1)]
    assert_same(RegionSource(regions, 6)(0), [expect(*region) for region in regions])
    wanted = [(0, 0, 1, 300, 300), (0, 0, 2, 100, 128), (0, 1, 2, 100, 100), (1, 0, 1, 100, 100)]
    assert sorted(made) == wanted


def test_each_epoch_has_its_own_seeded_shuffle(slides, expect):
    regions = mixed(slides, 14)
    pipe, orders = shuffled(regions), []
    for _ in range(2):
        pixels, indices, _ = epoch(pipe)
        assert sorted(indices) == [*range(14)]
        assert_same(pixels, [expect(*regions[index]) for index in indices])
        orders.append(indices)
    assert orders[0] != orders[1]
    assert epoch(shuffled(regions))[1] == orders[0] != epoch(shuffled(regions, seed=1))[1]


def test_a_shuffled_batch_can_keep_to_one_slide(on_cpu):
    _, indices, _ = epoch(shuffled(mixed(on_cpu, 16), slides_per_batch=1))
    owners = np.reshape(indices, (4, 4)) % 2
    assert (owners == owners[:, :1]).all()


@pytest.mark.parametrize(("drop_last", "kept"), [(False, 19), (True, 16)])
def test_ranks_share_the_regions(on_cpu, drop_last, kept):
    share = partial(shuffled, mixed(on_cpu, 19), world_size=2, drop_last=drop_last)
    indices = [int(index) for rank in range(2) for index in epoch(share(rank=rank))[1]]
    assert len(indices) == len(set(indices)) == kept


def test_a_checkpoint_resumes_within_an_epoch(on_cpu):
    regions, settings = mixed(on_cpu, 14), {"enable_checkpointing": True}
    first = shuffled(regions, settings)
    epoch(first)
    first.run()
    second = shuffled(regions, settings | {"checkpoint": first.checkpoint()})
    rest = epoch(first)[1]
    assert len(rest) == 10
    assert epoch(second)[1] == rest


WORKERS = {"py_num_workers": 2, "py_start_method": "spawn"}
ONE_WORKER = WORKERS | {"py_num_workers": 1}


def test_regions_in_parallel_workers(on_cpu, expect):
    regions = mixed(on_cpu, 14)
    parallel, serial = shuffled(regions, WORKERS, parallel=True), shuffled(regions)
    for _ in range(2):
        pixels, indices, _ = epoch(parallel)
        assert indices == epoch(serial)[1]
        assert_same(pixels, [expect(*regions[index]) for index in indices])


FORKED = """
import sys
import gpuarrays as ga
from tests.support.dali_pipelines import epoch, mixed, shuffled

regions = mixed([ga.open(sys.argv[1], device="cpu")], 10)
regions[0][0].read_patches([(0, 0)], 256)  # The parent has threads and open files.
pipe = shuffled(regions, {"py_num_workers": 2, "py_start_method": "fork"}, parallel=True)
print(epoch(pipe)[-1], epoch(pipe)[-1])
"""


def test_regions_in_forked_workers(pyramids):
    command = [sys.executable, "-c", FORKED, *pyramids]  # DALI forks only before CUDA starts.
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=100)
    assert printed.splitlines()[-1] == "[4, 4, 2] [4, 4, 2]"


@pytest.mark.gpu
def test_parallel_workers_refuse_slides_on_the_gpu(on_gpu):
    source = RegionSource(mixed(on_gpu, 4), 4)
    with pytest.raises(Exception, match="parallel=True needs slides"):
        pipeline(source, "cpu", settings=ONE_WORKER, parallel=True).run()


def test_pickling_changes_only_in_dalis_workers(on_cpu):
    before = copyreg.dispatch_table.copy()
    RegionSource(mixed(on_cpu, 1), 4)(0)
    assert before.items() <= copyreg.dispatch_table.items()


def test_a_source_pickles_small(on_cpu, expect):
    regions = mixed(on_cpu, 100)
    data = pickle.dumps(RegionSource(regions, 4))
    assert len(data) < 10_000
    assert_same(pickle.loads(data)(1), [expect(*region) for region in regions[4:8]])


def loader_of(slides, count=7, size=48):
    locations = np.random.default_rng(0).integers(0, 500, (len(slides), count, 2))
    return ga.patches(slides, size, 4, locations=locations, shuffle=True)


def order_of(loader, number):
    loader.set_epoch(number)
    return [index for batch in loader for index in batch.indices]


def assert_loader_feeds_dali(slides, expect, **options):
    loader = loader_of(slides)
    source = PatchSource(loader, outputs=ALL)
    loader.set_epoch(5)
    pipe = pipeline(source, place_of(slides[0]), num_outputs=4, cycle="raise", **options)
    for number in (5, 6, 7):
        pixels, locations, owners, indices, lengths = epoch(pipe)
        assert indices == order_of(loader_of(slides), number)
        assert np.array_equal(locations, loader.locations[indices])
        pairs = zip(owners, locations, strict=True)
        assert_same(pixels, [expect(slides[owner], corner, 48) for owner, corner in pairs])
        assert lengths == [4, 4, 4, 2]
    assert len(source) == 4


@each_executor
def test_the_loader_is_a_source(slides, expect, executor):
    assert_loader_feeds_dali(slides, expect, settings=executor)


def test_the_loader_in_a_parallel_worker(on_cpu, expect):
    assert_loader_feeds_dali(on_cpu, expect, settings=ONE_WORKER, parallel=True)


def test_the_loader_cycles_without_end(on_cpu):
    pipe = pipeline(PatchSource(loader_of(on_cpu), outputs="indices"), "cpu", cycle="quiet")
    indices = [index for _ in range(8) for index in on_host(pipe.run())[0]]
    assert indices == order_of(loader_of(on_cpu), 0) + order_of(loader_of(on_cpu), 1)


def test_dalis_pytorch_iterator_gets_a_short_last_batch(on_cpu, expect):
    pytest.importorskip("torch")
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    regions = [(on_cpu[0], (n, n), 32) for n in range(6)]
    iterator = DALIGenericIterator(
        pipeline(RegionSource(regions, 4), "cpu"), ["x"], auto_reset=True
    )
    for _ in range(2):
        samples = [sample for (batch,) in iterator for sample in batch["x"].numpy().copy()]
        assert_same(samples, [expect(*region) for region in regions])


def haematoxylin(rgb):
    return ga.color.rgb2hed(rgb, dtype="float32")[..., :1]


def true_haematoxylin(rgb):
    return color.rgb2hed(rgb)[..., :1].astype(np.float32)


@each_executor
def test_haematoxylin_resized_to_128(slides, expect, executor):
    regions, place = mixed(slides, 6), place_of(slides[0])

    def then(rgb):
        stain = calling(haematoxylin, place, output_layouts="HWC")(rgb)
        return fn.resize(stain, size=(128, 128), antialias=False)

    images, _ = epoch(pipeline(RegionSource(regions, 4), place, then, executor))
    resize = partial(transform.resize, output_shape=(128, 128), mode="edge", anti_aliasing=False)
    assert_same(images, [resize(true_haematoxylin(expect(*region))) for region in regions], 1e-4)


def floats(rgb):
    return rgb.astype("float32")


STAINING = ga.color.Macenko(((0.65, 0.70, 0.29), (0.07, 0.99, 0.11)), (1.5, 1.0))
SRGB = imagecodecs.cms_profile("srgb")
WEIGHTS = np.arange(6.0).reshape(2, 3, 1) / 15
FILTERS = {
    "gaussian": lambda nd, x: nd.gaussian_filter(floats(x), 2, axes=(0, 1)),
    "sobel": lambda nd, x: nd.sobel(floats(x)[..., 1], 0),
    "convolve": lambda nd, x: nd.convolve(floats(x), WEIGHTS),
    "median": lambda nd, x: nd.median_filter(x, 3, axes=(0, 1)),
    "dilation": lambda nd, x: nd.grey_dilation(x[::-1, :, 0], (5, 3)).T,
    "opening": lambda nd, x: nd.binary_opening(x[..., 0] > 128),
    "label": lambda nd, x: nd.label(x[..., 0] > 128)[0],
}
OPERATIONS = {
    **{name: (partial(f, ga.ndimage), partial(f, ndimage), 1e-3) for name, f in FILTERS.items()},
    "hed": (ga.color.rgb2hed, color.rgb2hed, 1e-9),
    "gray": (ga.color.rgb2gray, color.rgb2gray, 1e-9),
    "lab": (ga.color.rgb2lab, color.rgb2lab, 1e-6),
    "icc": (partial(ga.color.apply_icc, profile=SRGB), lambda rgb: rgb, 1),
    "macenko": (STAINING.normalize, STAINING.normalize, 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_in_a_python_function(slides, expect, name):
    ours, reference, tolerance = OPERATIONS[name]
    regions, place = mixed(slides, 6), place_of(slides[0])
    results, _ = epoch(pipeline(RegionSource(regions, 4), place, calling(ours, place)))
    assert_same(results, [reference(expect(*region)) for region in regions], tolerance)


def test_a_python_function_of_whole_batches(device, slides, expect):
    regions, place, kinds = mixed(slides, 6), place_of(slides[0]), set()

    def extract(batch):
        kinds.update(map(type, batch))
        return [haematoxylin(rgb) for rgb in batch]

    then = calling(extract, place, batch_processing=True)
    stains, _ = epoch(pipeline(RegionSource(regions, 4), place, then))
    assert_same(stains, [true_haematoxylin(expect(*region)) for region in regions], 1e-5)
    assert kinds == {device.xp.ndarray}


def test_the_manual(device, sample, monkeypatch):
    monkeypatch.setattr(ga, "open", lambda _, real=ga.open: real(sample, device=device.device))
    text, names = (ROOT / "docs/dali.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, names)
    images, indices = on_host([names["images"], names["indices"]])
    assert indices == [0, 1, 2]
    for image, (_, (x, y), size, level) in zip(images, names["regions"], strict=True):
        (width, height), x, y = np.broadcast_to(size, 2), x // 4**level, y // 4**level
        rgb = tifffile.imread(sample, key=level)[y : y + height, x : x + width]
        wanted = Image.fromarray(true_haematoxylin(rgb)[..., 0]).resize((128, 128), Image.BILINEAR)
        assert image.shape == (128, 128, 1)
        # At the border DALI repeats pixels, where Pillow weighs the others anew.
        assert_same([image[1:-1, 1:-1, 0]], [np.array(wanted)[1:-1, 1:-1]], 2e-3)
        assert image.std() > 0.01
    assert names["seen"] == 2 * len(names["loader"].locations) > 0


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (((0, 0),), r"region 1: expected \(slide"),
        (((0, 0), 8, 0, 0), r"region 1: expected \(slide"),
        (((0.5, 0), 8), "region 1: location must be two integers"),
        (((0, 0), (8, 0)), "region 1: size must be at least 1"),
        (((0, 0), 8, 2), "region 1: .* no level 2"),
        (((0, 0), 8, 0.5), "region 1: level must be an integer"),
    ],
)
def test_a_bad_region_is_named(on_cpu, region, message):
    with pytest.raises(ArgumentError, match=message):
        RegionSource([(on_cpu[0], (0, 0), 8), (on_cpu[0], *region)], 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regions": []}, "no regions"),
        ({"regions": None}, "regions must be"),
        ({"regions": [((0, 0), (8, 8), 0)]}, "region 0: expected"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 1}, "rank must be less"),
        ({"outputs": "labels"}, "outputs"),
        ({"outputs": ("pixels", "labels")}, "outputs"),
        ({"outputs": ()}, "outputs"),
    ],
)
def test_bad_arguments(on_cpu, options, message):
    with pytest.raises(ArgumentError, match=message):
        RegionSource(**{"regions": mixed(on_cpu, 2), "batch_size": 4} | options)


def test_a_slide_is_not_a_loader(on_cpu):
    with pytest.raises(ArgumentError, match=r"slide\.patches"):
        PatchSource(on_cpu[0])


def test_unlike_slides_are_refused(on_cpu, tmp_path):
    tifffile.imwrite(tmp_path / "deep.tif", np.zeros((32, 32, 3), np.uint16), photometric="rgb")
    deep = ga.open(tmp_path / "deep.tif", device="cpu")
    with pytest.raises(ArgumentError, match=r"deep\.tif gives yxc uint16"):
        RegionSource([(slide, (0, 0), 8) for slide in (on_cpu[0], deep)], 4)


@pytest.mark.parametrize(("options", "remedy"), [({}, "batch_info"), ({"batch": False}, "batch")])
def test_a_wrong_call_of_external_source_is_explained(on_cpu, options, remedy):
    with pytest.raises(ArgumentError, match=f"pass {remedy}=True"):
        pipeline(RegionSource(mixed(on_cpu, 4), 4, shuffle=True), "cpu", **options).run()


def test_a_damaged_tile_reaches_the_caller(device, tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", change=lambda tiles: tiles.__setitem__(0, b"no"))
    slide = device.open(path)
    with pytest.raises(CorruptTileError, match="tile 0"):
        pipeline(RegionSource([(slide, (0, 0), 8)], 4), place_of(slide)).run()


def test_an_error_in_a_parallel_worker_reaches_the_caller(tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", change=lambda tiles: tiles.__setitem__(0, b"no"))
    source = RegionSource([(ga.open(path, device="cpu"), (0, 0), 8)], 4)
    with pytest.raises(Exception, match=r"CorruptTileError: .*tile 0"):
        pipeline(source, "cpu", settings=ONE_WORKER, parallel=True).run()


def test_the_sources_import_no_dali():
    code = "import sys, gpuarrays as ga; ga.interop.dali; sys.exit('nvidia.dali' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("opened", "place", "device_id"), [("cpu", "gpu", 0), ("cuda", "cpu", 0), ("cuda", "cpu", None)]
)
def test_a_slide_feeds_the_other_device(pyramids, expect, opened, place, device_id):
    slides = [ga.open(path, device=opened) for path in pyramids]
    regions = mixed(slides, 4) + [(slides[0], (n, n), 32) for n in range(3)]
    pixels, _ = epoch(pipeline(RegionSource(regions, 4), place, settings={"device_id": device_id}))
    assert_same(pixels, [expect(*region) for region in regions])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(32, 32), (33, 57)])
def test_dali_can_work_on_our_own_memory(on_gpu, sizes):
    source = RegionSource([(on_gpu[0], (0, 0), size) for size in sizes], 4)
    given, seen = [], []

    def note(step):
        batch = source(step)
        given.extend(sample.data.ptr for sample in batch)
        return batch

    def look(rgb):
        seen.append(rgb.data.ptr)
        return rgb

    epoch(pipeline(note, "gpu", calling(look, "gpu"), no_copy=True))
    assert len(given) == 2
    assert seen == given


@pytest.fixture(params=["regions", "patches"])
def busy(request, on_gpu, expect):
    """A pipeline's maker, and its samples. All batches could take each other's memory."""
    corners = np.random.default_rng(0).integers(0, 500, (32, 2))
    sizes = [64 + 8 * (n % 2) * (request.param == "regions") for n in range(32)]
    regions = [(on_gpu[0], corner, size) for corner, size in zip(corners, sizes, strict=True)]
    if request.param == "regions":
        make = partial(pipeline, RegionSource(regions, 4), "gpu")
    else:
        source = PatchSource(on_gpu[0].patches(64, 4, locations=corners))
        make = partial(pipeline, source, "gpu", cycle="raise")
    return make, [expect(*region) for region in regions]


DEEP = {"prefetch_queue_depth": 6}


@pytest.mark.gpu
@pytest.mark.parametrize("most_pending", [0, 1 << 28])
def test_a_late_copy_on_another_stream_finds_its_pixels(
    busy, stall, streams, most_pending, monkeypatch
):
    monkeypatch.setattr("gpuarrays.interop.deferred_free._MOST_PENDING", most_pending)
    (make, expected), stream = busy, streams[0]
    pipe = make(settings=DEEP, cuda_stream=stream)
    for _ in range(3):
        with stream:
            stall(500)
        assert_same(epoch(pipe)[0], expected)


@pytest.mark.gpu
def test_a_late_operator_finds_uncopied_pixels(busy, stall):
    def late(batch):
        stall(50)
        return [rgb.copy() for rgb in batch]

    make, expected = busy
    pipe = make(calling(late, "gpu", batch_processing=True), DEEP, no_copy=True)
    for _ in range(3):
        assert_same(epoch(pipe)[0], expected)


@pytest.mark.gpu
def test_the_caller_may_change_streams_between_batches(busy, stall, streams):
    (make, expected), samples = busy, []
    pipe = make()
    for step in range(8):
        with streams[step % 3]:
            stall(30)
            samples += on_host(pipe.run())[0]
    assert_same(samples, expected)


@pytest.mark.gpu
def test_memory_is_freed_in_the_end(busy):
    import cupy

    pipe, used = busy[0](), []
    for _ in range(4):
        epoch(pipe)
        gc.collect()
        used.append(cupy.get_default_memory_pool().used_bytes())
    assert used[-1] - used[0] < sum(sample.nbytes for sample in busy[1])


@each_executor
def test_operations_keep_to_dalis_stream_in_several_pipelines(slides, expect, executor, request):
    place = place_of(slides[0])
    stall = request.getfixturevalue("stall") if place == "gpu" else lambda millions: None

    def late(rgb):
        stall(5)  # Work on any other stream would overtake the copy, and find nothing there.
        return ga.ndimage.gaussian_filter(haematoxylin(rgb.copy()), 2, axes=(0, 1))

    def check(seed):
        regions = mixed(slides, 24, seed)
        results, _ = epoch(
            pipeline(RegionSource(regions, 4), place, calling(late, place), executor)
        )
        stains = [true_haematoxylin(expect(*region)) for region in regions]
        assert_same(results, [ndimage.gaussian_filter(s, 2, axes=(0, 1)) for s in stains], 1e-5)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(3)))
