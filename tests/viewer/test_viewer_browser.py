"""`view` in JupyterLab: the canvas is held to what NumPy makes of the same values."""

import numpy as np
import pytest
import tifffile

from tests.support import browser, omes

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.timeout(1200)]

WIDTH, HEIGHT = browser.WIDTH, 400
GREEN = np.array([0x00, 0xE6, 0x76])
MARKUP = '<img src="x" onerror="window.ran=1"><b>DAPI</b>'

_random = np.random.default_rng(0)
RGB = _random.integers(0, 256, (4 * HEIGHT, 4 * WIDTH, 3), "u1")
STACK = _random.integers(0, 60_000, (3, 6, HEIGHT, WIDTH), "u2")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with tifffile.TiffWriter(folder / "slide.tif") as tiff:
        size = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
        tiff.write(RGB, tile=(256, 256), metadata=None, **size)
        tiff.write(RGB[::4, ::4], tile=(256, 256), metadata=None, subfiletype=1)
    escaped = MARKUP.replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;")
    names = "".join(omes.element("Channel", Name=name) for name in [escaped, *"bcdef"])
    sizes = {"SizeX": WIDTH, "SizeY": HEIGHT, "SizeC": 6, "SizeZ": 3}
    text = omes.document(omes.image(f"{names}<TiffData/>", **sizes))
    omes.write(folder / "stack.ome.tif", text, STACK.reshape(-1, HEIGHT, WIDTH))
    with browser.lab(folder) as lab:
        lab.run(f"""
            import functools, threading
            import dask.array as da, numpy as np
            import gpuarrays as ga
            slide, show = ga.open("slide.tif"), functools.partial(ga.view, height={HEIGHT})
            rgb = ga.to_numpy(slide[0]).compute()
        """)
        yield lab


@pytest.fixture
def lab(running):
    yield running
    assert running.outside == []
    assert running.errors == []


def part(array, x, y):
    return array[y : y + HEIGHT, x : x + WIDTH]


def tinted(pixels, mask, opacity):
    return np.where(mask[..., None], (1 - opacity) * pixels + opacity * GREEN, pixels)


@pytest.mark.slow
def test_panning_zooming_and_reading_out(lab):
    lab.show("view = show(slide)")
    lab.expect(RGB[::4, ::4])
    lab.text("scale", "200 µm")
    assert lab.view.locator(".gpuarrays-scale div").bounding_box()["width"] == 100

    # Level 1 is on screen, and lacks this pixel.
    lab.point(100.5, 50.5)
    lab.text("values", "RGB")
    x, y = (int(word.strip(",")) for word in lab.say("values").split()[1:4:2])
    assert (x // 4, y // 4) == (100, 50)
    assert x % 4
    lab.text("values", f"x {x}, y {y} · RGB {', '.join(map(str, RGB[y, x]))}")

    lab.view.get_by_title("Zoom in").click(click_count=2)
    lab.expect(part(RGB, 1200, 600))
    lab.text("scale", "50 µm")
    lab.point(400, 200)
    lab.page.mouse.down()
    lab.point(100, 170)
    lab.page.mouse.up()
    lab.expect(part(RGB, 1500, 630))
    lab.page.keyboard.press("ArrowLeft")
    lab.expect(part(RGB, 1300, 630))
    lab.until(lambda: lab.run(value="view.region") == [1300, 630, WIDTH, HEIGHT])

    lab.view.evaluate("view => view.style.setProperty('width', '1002px', 'important')")
    lab.expect(RGB[630:1030, 1200:2200])
    lab.view.evaluate("view => view.style.removeProperty('width')")
    lab.expect(part(RGB, 1300, 630))

    lab.point(200, 100)
    lab.page.mouse.wheel(0, -240)
    lab.expect(RGB[680:880, 1400:1800].repeat(2, 0).repeat(2, 1))
    lab.until(lambda: lab.run(value="view.region") == [1400, 680, 400, 200])
    lab.run(f"view.region = 0, 0, {2 * WIDTH}, {2 * HEIGHT}")
    lab.expect(part(RGB.reshape(2 * HEIGHT, 2, 2 * WIDTH, 2, 3).mean((1, 3)), 0, 0), 0.5)


def test_tuning_an_overlay_keeps_the_place(lab):
    lab.show(f"view = show(slide, region=(700, 500, {WIDTH}, {HEIGHT}))")
    pixels = part(RGB, 700, 500)
    lab.expect(pixels)
    for threshold in (100, 200):
        lab.run(f"view.overlay = [level[..., 0] > {threshold} for level in slide]")
        lab.expect(tinted(pixels, pixels[..., 0] > threshold, 0.5), 2)
    lab.view.get_by_label("opacity").fill("1")
    lab.expect(tinted(pixels, pixels[..., 0] > 200, 1))
    lab.until(lambda: lab.run(value="view.opacity") == 1)

    lab.run("view.overlay = slide[1][..., 1] > 128")
    coarse = (RGB[::4, ::4, 1] > 128).repeat(4, 0).repeat(4, 1)
    lab.expect(tinted(pixels, part(coarse, 700, 500), 1))

    # A value for each window of 224, of which the last row and column stick out.
    lab.run("""
        heat = np.full((8, 15), np.nan, "f4")
        heat[3, 4], heat[3, 5] = 0.1, 0.7
        view.overlay = heat
    """)
    wanted = RGB.copy()
    wanted[672:896, 896:1120], wanted[672:896, 1120:1344] = (20, 20, 110), (250, 230, 60)
    lab.expect(part(wanted, 700, 500))
    lab.point(500, 250)
    lab.text("values", "overlay 0.7")

    lab.run("view.overlay = np.where(heat > 0, 2**60 + 1, 0) + (heat > 0.5)")
    lab.text("values", f"overlay {2**60 + 2}")
    lab.settle()
    found = lab.pixels()[..., :3]
    assert (found[:172] == pixels[:172]).all()
    assert len(np.unique(found[172:396, 196:644].reshape(-1, 3), axis=0)) == 2
    lab.run("view.overlay = None")
    lab.expect(pixels)


@pytest.mark.slow
def test_channels_contrast_and_planes(lab):
    lab.show("view = show(ga.open('stack.ome.tif'))")
    lab.settle()
    low, high = (lab.view.get_by_role("spinbutton", name=f"b {end}") for end in ("low", "high"))
    found = [float(end.input_value()) for end in (low, high)]
    np.testing.assert_allclose(found, np.percentile(STACK[1, 1], (0.1, 99.9)), atol=100)

    lab.text("channels", MARKUP)
    lab.point(30, 20)
    lab.text("values", f"{MARKUP}: {STACK[1, 0, 20, 30]}, b: {STACK[1, 1, 20, 30]}")
    assert lab.view.locator("img, b").count() == 0

    lab.view.get_by_role("checkbox", name="f", exact=True).check()
    lab.point(30, 20)
    lab.text("values", f"c: {STACK[1, 2, 20, 30]}, f: {STACK[1, 5, 20, 30]}")
    for number in (0, 2, 5):
        lab.view.get_by_role("checkbox").nth(number).uncheck()
    low.fill("10000")
    high.fill("30000")
    lab.view.get_by_label("b colour").fill("#ff8000")
    for z in (1, 2):
        lab.view.get_by_label("z", exact=True).fill(str(z))
        share = ((STACK[z, 1] - 10_000.0) / 20_000).clip(0, 1)
        lab.expect(share[..., None] * [255, 128, 0], 1)


def test_an_expensive_view_is_computed_only_when_asked_for(lab):
    lab.show("""
        calls = []
        def above(block):
            calls.append(block.shape)
            return block > 128
        mask = da.from_array(rgb[..., 0], 400).map_blocks(above, meta=np.empty((0, 0), bool))
        view = show(slide, overlay=mask, opacity=1, limit="8 MB")
    """)
    lab.text("notice", "The overlay is not computed")
    lab.expect(RGB[::4, ::4])
    assert lab.run(value="calls") == []

    lab.run(f"view.region = 0, 0, {WIDTH}, {HEIGHT}")
    lab.expect(part(tinted(RGB, RGB[..., 0] > 128, 1), 0, 0))
    assert lab.run(value="len(calls)") < 32
    assert lab.view.locator(".gpuarrays-notice").count() == 0

    lab.view.get_by_title("Show everything").click()
    lab.view.get_by_text("Compute this view").click()
    lab.expect(tinted(RGB[::4, ::4], RGB[2::4, 2::4, 0] > 128, 1))
    assert lab.view.locator(".gpuarrays-notice").count() == 0


def test_a_slow_tile_blocks_no_cell_and_its_error_is_shown(lab):
    lab.show(f"""
        entered, gate, faults = threading.Event(), threading.Event(), [{MARKUP!r}]
        def slow(block):
            entered.set()
            gate.wait()
            if faults:
                raise ValueError(faults[0])
            return block
        whole = da.from_array(rgb[:{HEIGHT}, :{WIDTH}], -1)
        view = show(whole.map_blocks(slow, meta=whole._meta))
    """)
    try:
        lab.until(lambda: lab.run(value="entered.is_set()"))
        lab.text("status", "computing 2 tiles · the whole image: about")
    finally:
        lab.run("gate.set()")
    lab.text("failure", f"ValueError: {MARKUP}")
    assert lab.view.locator("img, b").count() == 0
    lab.run("faults.clear()")
    lab.view.get_by_text("Try again").click()
    lab.expect(part(RGB, 0, 0))

    lab.run("view.close()")
    lab.view.wait_for(state="detached")
    threads = "[t.name for t in threading.enumerate() if t.name.startswith('gpuarrays-view')]"
    lab.until(lambda: lab.run(value=threads) == [])


def test_labels_are_freed_with_the_output_and_come_back_with_it(lab):
    lab.show("""
        labels = ga.ndimage.label(ga.open("slide.tif", chunks=1024)[0][..., 0] > 250)[0]
        view = show(slide, overlay=labels)
    """)
    lab.settle()
    before, kept = lab.pixels(), "sum(len(x.cache.arrays) for x in view._server._layers.values())"
    assert lab.run(value=kept) == 1
    lab.command("notebook:clear-all-cell-outputs")
    lab.until(lambda: lab.run(value=kept) == 0)
    lab.display()
    lab.expect(before[..., :3])
    assert lab.run(value=kept) == 1


def test_the_browser_keeps_a_bounded_number_of_tiles(lab):
    lab.show("view = show(rgb[:8, :8])")
    script = lab.run(value="view._esm") + "\nexport { Store };"
    kept = lab.page.evaluate(
        """async (script) => {
          const address = URL.createObjectURL(new Blob([script], {type: "text/javascript"}));
          const store = new (await import(address)).Store();
          const [count, first] = [300, "0/1//0/0/0"];
          await new Promise((done) => {
            const hear = ({serial}) => serial === count - 1 && done();
            store.screens.add({shows: (key) => key === first, hear});
            const data = new DataView(new ArrayBuffer(512 * 512));
            for (let serial = 0; serial < count; serial++) {
              const tiles = [[0, 1, [], [0], serial, 0]];
              const reply = {type: "tile", dtype: "uint8", shape: [512, 512], serial, tiles};
              store.receive(reply, [data]);
            }
          });
          return [...store.tiles.values()].map((tile) => tile.column);
        }""",
        script,
    )
    assert 100 < len(kept) <= 256 * 2**20 / (5 * 512**2)
    assert kept == [0, *range(301 - len(kept), 300)]
