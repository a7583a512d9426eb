"""`mpp`, `axes` and `channel_names` in `open`, and what a slide says of its calibration."""

import json
import pickle

import dask
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.errors import ArgumentError
from tests.support.files import fresh, jpeg_tiff, patches_of, picture, pyramid
from tests.support.zarrs import SMALL, convert, interrupt, read


def values(*shape, dtype="u2"):
    return np.random.default_rng(0).integers(0, 250, shape).astype(dtype)


def pages(folder, pixels):
    """A TIFF that says nothing of its leading axes."""
    tifffile.imwrite(path := fresh(folder), pixels, photometric="minisblack", tile=(16, 16))
    return path


def ome_zarr(path, pixels, axes, scale, translation=None, units=None):
    """Written by zarr-python alone."""
    group = zarr.open_group(path, mode="w")
    group.create_array("0", data=pixels, chunks=(*(1,) * (pixels.ndim - 2), 16, 16))
    steps = [{"type": "scale", "scale": scale}]
    steps += [{"type": "translation", "translation": translation}] * bool(translation)
    named = [{"name": a} | ({"unit": units[a]} if a in (units or {}) else {}) for a in axes]
    datasets = [{"path": "0", "coordinateTransformations": steps}]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": named, "datasets": datasets}]}
    return path


class TestAxes:
    @pytest.mark.parametrize("codec", ["zstd", "copy"])
    def test_a_scanners_code_runs_on_its_conversion(self, reader, tmp_path, codec):
        path, _ = jpeg_tiff(tmp_path / "scan.tif")
        scan = reader.open(path, mpp=0.5)
        ga.to_zarr(ga.open(path, device="cpu", mpp=0.5), tmp_path / "a.zarr", codec=codec)
        copy = reader.open(tmp_path / "a.zarr", axes="yxc")

        def work(slide):
            yield slide[0]
            yield slide[0][10:150, 20:290, 1]
            yield slide[0].map_blocks(lambda block: block[..., ::-1])
            yield ga.color.rgb2gray(slide[0])
            yield slide.read_region((-5, 150), (100, 70))
            yield slide.read_patches([(3, 4), (280, 190)], 32)
            yield slide.read_patches([(3, 4)], 20, mpp=0.8)
            yield slide.thumbnail(50)
            yield next(iter(slide.patches(64, tissue=0))).pixels

        assert (copy.axes, copy.mpp, copy.channel_names) == ("yxc", scan.mpp, scan.channel_names)
        for ours, theirs in zip(work(copy), work(scan), strict=True):
            assert_array_equal(reader.host(ours), reader.host(theirs), strict=True)
        assert copy[0].blocks[0, 0].compute().flags.c_contiguous
        assert reader.open(tmp_path / "a.zarr", axes="yxc", chunks=64)[0].chunks[2] == (3,)

    @pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
    @pytest.mark.parametrize("channels", [2, 3, 4, 5])
    def test_planes_of_any_size_are_interleaved(self, reader, tmp_path, dtype, channels):
        pixels = values(2, channels, 47, 101, dtype=dtype)
        slide = reader.open(ome_zarr(tmp_path / "a.zarr", pixels, "tcyx", [1] * 4), axes="tyxc")
        wanted = np.moveaxis(pixels, 1, -1)
        assert_array_equal(reader.host(slide[0]), wanted, strict=True)
        assert_array_equal(reader.host(slide[0][:, :, :96]), wanted[:, :, :96])  # Aligned planes
        assert_array_equal(reader.host(slide[0][:, 3:4, 5:8]), wanted[:, 3:4, 5:8])
        patches = reader.host(slide.read_patches([(2, 1), (0, 0)], 45))
        assert_array_equal(patches, [wanted[:, 1:46, 2:47], wanted[:, :45, :45]])

    @given(order=st.permutations("tczyx"), dropped=st.booleans(), data=st.data())
    def test_any_order_gives_the_transposed_pixels(self, reader, tmp_path, order, dropped, data):
        pixels, axes = values(2, 3, 1, 21, 35), "".join(order).replace("z" * dropped or "-", "")
        path = ome_zarr(fresh(tmp_path, ".zarr"), pixels, "tczyx", [1] * 5)
        wanted = np.einsum(f"tczyx->{axes}", pixels)
        slide = reader.open(path, axes=axes, chunks=16)
        key = tuple(slice(data.draw(st.integers(0, n - 1)), None) for n in wanted.shape)
        assert_array_equal(reader.host(slide[0][key]), wanted[key], strict=True)
        patch = np.einsum(f"tczyx->{axes}", patches_of(pixels, [(30, -2)], (9, 7), 0, 3)[0])
        assert_array_equal(reader.host(slide.read_patches([(30, -2)], (9, 7)))[0], patch)

    @pytest.mark.parametrize(
        ("shape", "axes", "arranged"),
        [
            ((5, 20, 30), "zyx", lambda a: a),
            ((5, 20, 30), "yxc", lambda a: a.transpose(1, 2, 0)),
            ((5, 20, 30), "xyq", lambda a: a.T),
            ((2, 5, 20, 30), "tcyx", lambda a: a),
            ((2, 5, 20, 30), "tyxc", lambda a: a.transpose(0, 2, 3, 1)),
            ((20, 30), "tczyx", lambda a: a[None, None, None]),
        ],
    )
    def test_unknown_axes_are_named_in_turn(self, reader, tmp_path, shape, axes, arranged):
        slide = reader.open(pages(tmp_path, pixels := values(*shape)), axes=axes)
        assert slide.axes == axes
        assert_array_equal(reader.host(pickle.loads(pickle.dumps(slide))[0]), arranged(pixels))

    @pytest.mark.parametrize(("shape", "axes"), [((20, 30, 5), "yxc"), ((20, 30, 3), "zyx")])
    @pytest.mark.parametrize("suffix", [".npy", ".zarr"])
    def test_a_file_that_names_none_keeps_its_order(self, reader, tmp_path, shape, axes, suffix):
        path, pixels = fresh(tmp_path, suffix), values(*shape)
        np.save(path, pixels) if suffix == ".npy" else zarr.create_array(path, data=pixels)
        slide, y = reader.open(path, axes=axes), axes.index("y")
        assert_array_equal(reader.host(slide[0]), pixels)
        found = reader.host(slide.read_patches([(1, 2)], (2, 4)))
        assert_array_equal(found, patches_of(pixels, [(1, 2)], (2, 4), 0, y))

    def test_an_axis_of_a_modulo_annotation_can_be_moved(self, tmp_path):
        pixels, path = values(2, 3, 20, 30), tmp_path / "a.ome.tif"
        tifffile.imwrite(path, pixels, photometric="minisblack", metadata={"axes": "ZAYX"})
        assert_array_equal(ga.open(path, axes="azyx", device="cpu")[0], pixels.swapaxes(0, 1))

    def test_a_level_that_another_library_reads(self, reader, tmp_path):
        pixels, path = values(3, 20, 30), tmp_path / "a.zarr"
        filters = [zarr.codecs.numcodecs.Delta(dtype="<u2")]
        zarr.create_array(path, data=pixels, dimension_names=[*"cyx"], filters=filters)
        with dask.config.set({"gpuarrays.fallback.codec": "allow"}):
            slide = reader.open(path, axes="yxc")
            assert_array_equal(reader.host(slide[0]), pixels.transpose(1, 2, 0))
            found = reader.host(slide.read_patches([(1, 2)], 4))
        assert_array_equal(found[0], pixels.transpose(1, 2, 0)[2:6, 1:5])

    @pytest.mark.parametrize(
        ("axes", "message"),
        [
            ("yx", "c is missing"),
            ("zyx", "c is missing"),
            ("yyx", "its own letter"),
            ("cy", "y and x among them"),
            ("YXC", "its own letter"),
            (3, "its own letter"),
        ],
    )
    def test_axes_that_do_not_suit_are_refused(self, tmp_path, axes, message):
        path = ome_zarr(tmp_path / "a.zarr", values(3, 8, 8), "cyx", [1] * 3)
        with pytest.raises(ArgumentError, match=message):
            ga.open(path, axes=axes, device="cpu")

    @pytest.mark.parametrize("axes", ["yx", "czyx"])
    def test_an_unknown_axis_takes_one_name(self, tmp_path, axes):
        with pytest.raises(ArgumentError, match="one new letter for each"):
            ga.open(pages(tmp_path, values(5, 8, 8)), axes=axes, device="cpu")

    def test_two_orders_of_one_file_are_two_arrays(self, tmp_path):
        path = pages(tmp_path, pixels := values(8, 8, 8))
        a, b = (ga.open(path, axes=axes, device="cpu")[0] for axes in ("zyx", "yxz"))
        assert_array_equal(a - b, pixels - pixels.transpose(1, 2, 0))

    def test_labels_follow_their_image(self, tmp_path):
        labels = values(40, 60, dtype="u4")
        image = picture(40, 60)
        ga.to_zarr(image, tmp_path / "a.zarr", axes="yxc", mpp=2, labels={"cells": labels})
        slide = ga.open(tmp_path / "a.zarr", axes="xyc", mpp=0.5, device="cpu")
        assert (slide.labels["cells"].axes, slide.labels["cells"].mpp) == ("xyc", (0.5, 0.5))
        ga.to_zarr(slide, tmp_path / "b.zarr")
        back = ga.open(tmp_path / "b.zarr", device="cpu").labels["cells"]
        assert back.mpp == (0.5, 0.5)
        assert_array_equal(back[0].squeeze(), labels)

    def test_tiles_are_copied_in_any_order_but_with_all_their_axes(self, tmp_path):
        path, pixels = jpeg_tiff(tmp_path / "scan.tif")
        ga.to_zarr(ga.open(path, axes="cxy", device="cpu"), tmp_path / "a.zarr", codec="copy")
        assert_array_equal(read(tmp_path / "a.zarr")[1][0], pixels.transpose(2, 0, 1))
        with pytest.raises(ArgumentError, match="holds 'yxc', which would become 'czyx'"):
            ga.to_zarr(ga.open(path, axes="zyxc", device="cpu"), tmp_path / "b.zarr", codec="copy")

    def test_the_preview_has_a_picture(self, tmp_path):
        ga.to_zarr(picture(40, 60), tmp_path / "a.zarr", axes="yxc")
        assert "<img" in ga.open(tmp_path / "a.zarr", axes="tyxc", device="cpu")._repr_html_()


class TestCalibration:
    def test_steps_and_origins_are_in_micrometres_and_seconds(self, tmp_path):
        units = {"t": "millisecond", "z": "nanometer", "y": "micrometer", "x": "millimeter"}
        numbers = [250, 1, 300, 0.5, 0.002], [1000, 0, -600, 7, 1]
        path = ome_zarr(tmp_path / "a.zarr", values(2, 2, 2, 8, 8), "tczyx", *numbers, units)
        slide = ga.open(path, device="cpu")
        assert slide.spacing == pytest.approx({"t": 0.25, "c": None, "z": 0.3, "y": 0.5, "x": 2})
        assert slide.origin == pytest.approx({"t": 1, "c": None, "z": -0.6, "y": 7, "x": 1000})
        shown = json.loads(CliRunner().invoke(app, ["info", "--json", str(path)]).stdout)
        assert (shown["spacing"]["t"], shown["origin"]["y"]) == (0.25, 7)

    def test_a_step_with_no_unit_is_unknown(self, tmp_path):
        path = ome_zarr(tmp_path / "a.zarr", values(2, 8, 8), "tyx", [3, 2, 2], [1, 4, 4])
        slide = ga.open(path, device="cpu")
        assert {*slide.spacing.values(), *slide.origin.values()} == {None}
        assert ga.open(path, mpp=0.5, device="cpu").origin == {"t": None, "y": 1, "x": 1}

    def test_a_corrected_step_keeps_the_origin(self, tmp_path):
        units = dict.fromkeys("zyx", "micrometer")
        path = ome_zarr(tmp_path / "a.zarr", values(2, 8, 8), "zyx", [3, 2, 2], [1, 4, 5], units)
        slide = ga.open(path, mpp=(0.25, 0.5), device="cpu")
        assert slide.spacing == {"z": 3, "y": 0.5, "x": 0.25}
        assert slide.origin == {"z": 1, "y": 4, "x": 5}
        assert ga.open(path, device="cpu").mpp == (2, 2)
        ga.to_zarr(ga.open(path, device="cpu"), tmp_path / "b.zarr", mpp=1)
        assert ga.open(tmp_path / "b.zarr", device="cpu").origin == slide.origin

    @pytest.mark.parametrize("mpp", [0, -1, np.nan, np.inf, "a", (1,), (1, 1, 1), (1, 1, 1, 1)])
    def test_a_bad_mpp_is_refused(self, tmp_path, mpp):
        with pytest.raises(ArgumentError, match="mpp"):
            ga.open(pages(tmp_path, values(8, 8)), mpp=mpp, device="cpu")


class TestChannels:
    def test_a_channel_is_read_alone(self, reader, reads, tmp_path):
        path, names = pages(tmp_path, pixels := values(6, 20, 30)), [*"ABCDEF"]
        slide = reader.open(path, axes="cyx", channel_names=names)
        assert slide.channel_names == tuple(names)
        assert_array_equal(reader.host(slide.channel("C")), pixels[2], strict=True)
        assert [region.shape for _, region in reads] == [(1, 20, 30)]
        assert_array_equal(reader.host(slide.channel(-1)), pixels[5])

    def test_a_channel_of_a_coarser_level(self, tmp_path):
        levels = [picture(128, 128), picture(64, 64, seed=1)]
        slide = ga.open(pyramid(tmp_path / "a.tif", levels, 0.5), device="cpu")
        assert_array_equal(slide.channel("green", level=1), levels[1][..., 1])

    def test_an_only_channel_may_have_a_name(self, tmp_path):
        path = pages(tmp_path, pixels := values(8, 8))
        slide = ga.open(path, channel_names="DAPI", device="cpu")
        assert slide.channel_names == ("DAPI",)
        assert_array_equal(slide.channel("DAPI"), pixels)

    @pytest.mark.parametrize(
        ("name", "message"),
        [("dapi", "it has 'DAPI', 'B', 'B'"), (3, "no channel 3"), ("B", r"\[1, 2\] are all")],
    )
    def test_a_channel_that_is_not_one_is_refused(self, tmp_path, name, message):
        options = {"axes": "cyx", "channel_names": ["DAPI", "B", "B"], "device": "cpu"}
        with pytest.raises(ArgumentError, match=message):
            ga.open(pages(tmp_path, values(3, 8, 8)), **options).channel(name)

    @pytest.mark.parametrize(("names", "message"), [([*"AB"], "with axes="), ([1], "strings")])
    def test_names_that_do_not_suit_are_refused(self, tmp_path, names, message):
        with pytest.raises(ArgumentError, match=message):
            ga.open(pages(tmp_path, values(2, 8, 8)), channel_names=names, device="cpu")

    def test_new_names_keep_the_colours(self, tmp_path):
        channels = [{"name": "A", "color": "FF00FF"}, {"name": "B", "color": "00FFFF"}]
        ga.to_zarr(values(2, 8, 8), tmp_path / "a.zarr", axes="cyx", channels=channels)
        slide = ga.open(tmp_path / "a.zarr", channel_names=["CD3", "CD8"], device="cpu")
        ga.to_zarr(slide, tmp_path / "b.zarr")
        written = read(tmp_path / "b.zarr")[0]["omero"]["channels"]
        assert [(c["label"], c["color"]) for c in written] == [("CD3", "FF00FF"), ("CD8", "00FFFF")]


class TestConvert:
    FLAGS = ("--mpp", "0.5,0.25,2", "--axes", "zcyx", "--channel-names", 'DAPI, "CD3, CD8"')

    def test_the_flags_reach_every_series(self, tmp_path):
        with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
            for shape in ((3, 2, 20, 30), (5, 2, 17, 11)):
                tiff.write(values(*shape), photometric="minisblack")
        result = convert(tmp_path / "a.tif", tmp_path / "a.zarr", *self.FLAGS, "--device", "cpu")
        assert result.exit_code == 0, result.output
        assert "meaning of axis" not in result.output
        for series, depth in enumerate((3, 5)):
            slide = ga.open(tmp_path / "a.zarr", series=series, device="cpu")
            assert (slide.axes, slide[0].shape[:2]) == ("czyx", (2, depth))
            assert slide.spacing == {"c": None, "z": 2, "y": 0.25, "x": 0.5}
            assert slide.channel_names == ("DAPI", "CD3, CD8")

    def test_one_mpp_is_not_given_to_a_scan_and_to_its_overview(self, tmp_path):
        with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
            for step in (0.5, 8):
                tiff.write(values(20, 30), metadata={"PhysicalSizeX": step, "PhysicalSizeY": step})
        result = convert(path, tmp_path / "a.zarr", "--mpp", "0.4", "--device", "cpu")
        assert result.exit_code == 1
        assert "differ in pixel size" in result.output
        assert convert(path, tmp_path / "a.zarr", "--mpp", "0.4", "--series", "0").exit_code == 0

    def test_a_conversion_is_not_resumed_with_other_axes(self, tmp_path):
        path, out = pages(tmp_path, pixels := values(64, 64, 64)), tmp_path / "a.zarr"
        first, second = (ga.open(path, axes=axes, device="cpu") for axes in ("zyx", "yxz"))
        interrupt(first, out, axes="zyx", **SMALL)
        ga.to_zarr(second, out, axes="zyx", overwrite=True, **SMALL)
        assert_array_equal(read(out)[1][0], pixels.transpose(1, 2, 0))

    def test_a_bad_flag_is_reported_once(self, tmp_path):
        with pytest.raises(ArgumentError, match="mpp must be"):
            convert(pages(tmp_path, values(8, 8)), tmp_path / "out", "--mpp", "fine")
