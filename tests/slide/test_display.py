"""A slide in a notebook."""

import base64
import io
import re
import threading
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.transform import resize_local_mean

import gpuarrays as ga
from gpuarrays.model import Region
from gpuarrays.slide.preview import picture, plan
from tests.support import clusters, files, ndpis

FOLDERS = ["cog", "dicom", "metaimage", "ndpi", "nrrd", "ome-tiff", "ome-zarr", "svs", "tiff"]


class Shown(HTMLParser):
    def __init__(self, slide):
        super().__init__()
        self.tags, self.pieces, self.picture = [], [], None
        self.feed(slide._repr_html_())
        self.text = " ".join(text for _, text in self.pieces)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            self.picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))).astype(int)

    def handle_data(self, text):
        self.pieces.append((self.tags[-1], text))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Or what is shown would depend on the machine's load."""
    monkeypatch.setattr(picture, "SECONDS", 120)


@pytest.fixture
def reads(reads, monkeypatch):
    """With each patch as a read."""
    read_patches = ga.reader.read_patches

    def note(file, level, corners, out, *others):
        reads.extend((level.name, Region.whole(patch.shape)) for patch in out)
        read_patches(file, level, corners, out, *others)

    monkeypatch.setattr("gpuarrays.reader.read_patches", note)
    return reads


@pytest.fixture
def time_for(monkeypatch):
    """Lets some reads through. The rest hang, and time is up once every thread has met one."""
    ended, read = threading.Event(), ga.reader.read

    def allow(count):
        turns, stuck = iter(range(count)), threading.Barrier(3)

        def slowly(*arguments):
            if next(turns, None) is not None:
                return read(*arguments)
            stuck.wait(120)
            ended.wait()
            raise OSError

        def clock():
            yield 0
            stuck.wait(120)
            while True:
                yield picture.SECONDS

        monkeypatch.setattr("gpuarrays.reader.read", slowly)
        monkeypatch.setattr(picture, "time", SimpleNamespace(monotonic=clock().__next__))
        monkeypatch.setattr(picture, "_THREADS", 2)
        monkeypatch.setattr(picture, "_BATCH_BYTES", 1)

    yield allow
    ended.set()


def differences(picture, pixels):
    expected = resize_local_mean(pixels, picture.shape[:2], preserve_range=True, channel_axis=-1)
    return abs(picture[..., :3] - expected)


def ramps(height, width):
    y, x = np.mgrid[:height, :width]
    return np.dstack([255 * y / height, 255 * x / width, 0 * x + 99]).astype("u1")


def test_the_picture_and_the_facts(sample, reads):
    slide = ga.open(sample, device="cpu")
    shown = Shown(slide)
    assert {name for name, _ in reads} == {"level 2"}
    assert differences(shown.picture, slide[2].compute()).max() == 0
    facts = ["6,144 \xd7 4,096 pixels, 3.07 \xd7 2.05 mm", "0.5 \xd7 0.5 \xb5m", "(1024, 1536, 3)"]
    for fact in [*facts, str(sample), "green", "host preads, decoded on the CPU"]:
        assert fact in shown.text


def test_ipython_shows_it(sample):
    formatters = pytest.importorskip("IPython.core.formatters")
    bundle, _ = formatters.DisplayFormatter().format(slide := ga.open(sample))
    assert bundle == {"text/plain": repr(slide), "text/html": slide._repr_html_()}


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_public_slide_has_a_picture(public_data, folder, reads):
    for path, _ in files.public_files(public_data, folder):
        slide = ga.open(path, device="cpu")
        picture = Shown(slide).picture
        assert picture[..., 3].all(), path
        if slide.axes == "yxc" and slide[0].dtype == "u1":
            level = [level for level in slide if level.shape[0] >= len(picture)][-1]
            assert differences(picture, level.compute()[..., :3]).mean() < 8, path
    assert not {"label", "macro"} & {name for name, _ in reads}


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "?", "c8"])
def test_every_dtype_spans_black_to_white(tmp_path, dtype):
    values = np.full((40, 900), 100)
    values[:, :300] = 0
    np.save(tmp_path / "a.npy", values.astype(dtype))
    picture = Shown(ga.open(tmp_path / "a.npy")).picture
    assert picture.shape == (17, 384, 4)
    assert (picture[:, :127, :3] == 0).all()
    assert (picture[:, 129:] == 255).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, -3, 7, np.nan, np.inf])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 2)])
def test_flat_and_thin_images(tmp_path, value, shape):
    np.save(tmp_path / "a.npy", np.full(shape, value, "f4"))
    picture = Shown(ga.open(tmp_path / "a.npy")).picture
    assert picture.shape[:2] == tuple(384 if n > 2 else 1 for n in shape)


def test_a_stack_shows_its_middle_plane_and_first_channels(tmp_path, reads):
    pixels = np.zeros((2, 9, 5, 32, 32), "u2")
    pixels[0, 1, 2, :16] = 900
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels, metadata={"axes": "TCZYX"})
    shown = Shown(ga.open(tmp_path / "a.ome.tif"))
    assert "t = 0; the first 3 channels; z = 2" in shown.text
    assert (shown.picture[:16, :, :3] == (0, 255, 0)).all()
    assert not shown.picture[16:, :, :3].any()
    assert sum(region.size for _, region in reads) == 3 * 32 * 32


def test_text_from_the_file_stays_text(tmp_path):
    names = ["<script>x</script>", '"><b>&amp;', "$a^2$ \u202e", "w" * 9000]
    path = tmp_path / "<i>$b$\x1b.ome.tif"
    metadata = {"axes": "CYX", "Channel": {"Name": ["$0", "$1", "$2", "$3"]}}
    text = tifffile.OmeXml()
    text.addimage("u1", (4, 8, 8), (4, 1, 1, 8, 8, 1), **metadata)
    text = text.tostring()
    for n, name in enumerate(names):
        text = text.replace(f"${n}", "".join(f"&#{ord(c)};" for c in name))
    options = {"description": text, "metadata": None, "photometric": "minisblack"}
    tifffile.imwrite(path, np.zeros((4, 8, 8), "u1"), **options)
    shown = Shown(ga.open(path))
    code = [text for tag, text in shown.pieces if tag == "code"]
    assert {*names[:2], r"$a^2$ \u202e", rf"{tmp_path}/<i>$b$\x1b.ome.tif"} <= {*code}
    assert not {"script", "i"} & {*shown.tags}
    assert len(shown.text) < 2000


@pytest.mark.parametrize("layout", [{"tile": (32, 32)}, {"rowsperstrip": 4, "compression": "zlib"}])
def test_a_large_level_is_sampled(tmp_path, monkeypatch, reads, layout):
    monkeypatch.setattr(plan, "_MOST_BYTES", 2 << 20)
    monkeypatch.setattr(plan, "_ROW_BYTES", 100_000)
    tifffile.imwrite(tmp_path / "a.tif", pixels := ramps(1500, 2100), **layout)
    shown = Shown(ga.open(tmp_path / "a.tif"))
    assert f"sampled at {len(reads)} places" in shown.text
    assert sum(region.size for _, region in reads) <= 2 << 20
    assert differences(shown.picture, pixels).max() < 12


@pytest.mark.parametrize("layout", [{"tile": (48, 80)}, {"rowsperstrip": 7}])
@pytest.mark.parametrize("planar", [False, True])
def test_a_middling_level_is_read_whole(tmp_path, monkeypatch, layout, planar):
    monkeypatch.setattr(plan, "_QUICK_BYTES", 1 << 20)
    pixels = ramps(1301, 1777)
    stored = np.moveaxis(pixels, -1, 0) if planar else pixels
    options = {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"}
    tifffile.imwrite(tmp_path / "a.tif", stored, **options, **layout)
    assert differences(Shown(ga.open(tmp_path / "a.tif")).picture, pixels).max() < 2


def test_a_huge_level_is_hardly_read(tmp_path, reads):
    stream = files.encode(np.full((512, 512, 3), (200, 100, 150), "u1"))
    tags = {324: [8] * 391 * 196, 325: [len(stream)] * 391 * 196}
    path = files.write_tiff(
        tmp_path / "a.tif", [stream], (100_000, 200_000, 3), (512, 512), tags=tags
    )
    picture = Shown(ga.open(path)).picture
    assert picture.shape == (192, 384, 4)
    assert abs(picture - (200, 100, 150, 255)).max() <= 2
    assert sum(region.size for _, region in reads) <= 256 << 20


def test_huge_tiles_give_a_reason_and_no_read(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(plan, "_MOST_BYTES", 1 << 20)
    tifffile.imwrite(tmp_path / "a.tif", ramps(1024, 1024), tile=(512, 512), compression="zlib")
    shown = Shown(ga.open(tmp_path / "a.tif"))
    assert re.search("No picture.*level 0 is stored in pieces of", shown.text)
    assert "(1024, 1024, 3)" in shown.text
    assert not reads


@pytest.mark.parametrize("quick", [0, 100])
def test_a_read_that_hangs_is_not_waited_for(tmp_path, monkeypatch, time_for, quick):
    monkeypatch.setattr(plan, "_PIECE_EDGE", 32)
    tifffile.imwrite(tmp_path / "a.tif", pixels := ramps(640, 640), tile=(32, 32))
    slide = ga.open(tmp_path / "a.tif")
    time_for(quick)
    shown = Shown(slide)
    if quick:
        assert "25% could be read" in shown.text
        assert differences(shown.picture, pixels).mean() < 8
    else:
        assert re.search("No picture.*too little of level 0", shown.text)


def test_a_few_strips_of_an_ndpi_make_a_picture(tmp_path, monkeypatch, time_for):
    monkeypatch.setattr(plan, "_MOST_BYTES", 2 << 20)
    pixels = ramps(1024, 1024)
    slide = ga.open(ndpis.write(tmp_path / "a.ndpi", [ndpis.scan(pixels, mcus=32)]))
    time_for(12)
    shown = Shown(slide)
    assert "sampled at 12 places" in shown.text
    assert differences(shown.picture, pixels).mean() < 8


def test_damaged_tiles_are_counted_and_left_blank(tmp_path):
    def damage(streams):
        streams[0] = streams[7] = b"not a JPEG"

    path, pixels = files.jpeg_tiff(tmp_path / "a.tif", change=damage)
    shown = Shown(slide := ga.open(path))
    assert "2 damaged tiles" in shown.text
    assert (shown.picture[:64, :64] == 255).all()
    assert (shown.picture[128:, :, :3] == pixels[128:]).all()
    with pytest.raises(ga.errors.CorruptTileError):
        slide.read_region((0, 0), (8, 8))


def test_a_file_that_has_gone(tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif")
    slide = ga.open(path)
    path.unlink()
    assert re.search(r"No picture.*\(200, 300, 3\)", Shown(slide).text)


def test_at_a_url(tmp_path, web):
    _, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    shown = Shown(ga.open(f"{web.url}/a.tif?token=hidden", device="cpu"))
    assert (shown.picture[..., :3] == pixels).all()
    assert "range requests, decoded on the CPU" in shown.text
    assert "hidden" not in shown.text


def test_a_client_with_no_gpu_needs_no_worker(sample, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with clusters.scheduler() as client, client.as_current():
        shown = Shown(ga.open(sample, device="cuda", transport="gds"))
    assert shown.picture is not None
    assert "cuda, on the cluster's workers" in shown.text
    assert "GPUDirect Storage, decoded on the GPU" in shown.text


@pytest.mark.parametrize("gpu", clusters.GPUS)
def test_cuda_is_not_started(sample, tmp_path, gpu):
    script = """
        import sys, gpuarrays as ga
        from gpuarrays.slide.preview import picture
        picture.SECONDS = 120
        page = ga.open(sys.argv[1])._repr_html_()
        print("<img" in page, "decoded on the GPU" in page, "kvikio" in sys.modules)
        import cupy
        try:
            print(cupy.cuda.driver.ctxGetCurrent())
        except RuntimeError:  # The driver is not even initialised.
            print(0)
    """
    printed = clusters.run_script(script, clusters.environment(gpu, tmp_path), sample)
    assert printed == "True True False\n0\n"
