"""A turned or flipped volume keeps its place in OME-Zarr 0.6, by pynrrd and by ngff-zarr."""

import logging

import nrrd
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.slide.slide import pyramid_of
from tests.support import zarrs
from tests.support.volumes import point_of

ngff_zarr = pytest.importorskip("ngff_zarr")

SHAPE, STEPS, ORIGIN = (8, 24, 32), np.array([0.5, 0.75, 2]), [-12.5, 40, 7]
TURNS = {
    "upright": np.eye(3),
    "flipped": np.diag([-1, -1, 1]),
    "coronal": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "oblique": Rotation.from_euler("xyz", [20, -10, 130], degrees=True).as_matrix(),
    "tilted": np.array([[1, 0, 0], [0, 0.96, -0.28], [0, 0, 1]]),
    "diagonal": np.array([[0.8, 0.6, 0], [0.8, -0.6, 0], [0, 0, 1]]),
}
"""A row for each of x, y and z, as NRRD and MetaImage list them."""
KEEPS, LOST = "which OME-Zarr with format='0.6' keeps", "no longer suit"
INDEX = 1, 2, 3


def write_nrrd(path, turn="oblique", pixels=None, **fields):
    """Its three channels hold each voxel's own x, y and z, so that means place themselves."""
    directions = TURNS[turn] * STEPS[:, None]
    header = {"space": "left-posterior-superior", "space units": ["mm"] * 3, "space origin": ORIGIN}
    if pixels is None:
        pixels = np.indices(SHAPE[::-1]).T @ directions + ORIGIN
        directions = np.vstack([np.full(3, np.nan), directions])
        header["kinds"] = ["vector", "domain", "domain", "domain"]
    header = {
        k: v
        for k, v in (header | {"space directions": directions} | fields).items()
        if v is not None
    }
    nrrd.write(str(path), pixels, header, index_order="C")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def volume(tmp_path):
    return ga.open(write_nrrd(tmp_path / "a.nrrd"), device="cpu")


@pytest.fixture
def said(caplog, out):
    def convert(image, to=out, **options):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "gpuarrays"):
            ga.to_zarr(image, to, **{"format": "0.6", "overwrite": True} | options)
        return caplog.text

    return convert


def by_ngff_zarr(path, index, level=0):
    """A voxel's values, and its x, y and z through the transform that ngff-zarr hands to ITK."""
    found = ngff_zarr.from_ome_zarr(path, validate=True)
    image = found.images[level]
    at = dict(zip("zyx", index, strict=True))
    point = np.array([image.translation[a] + at[a] * image.scale[a] for a in "xyz"])
    for transform in found.metadata.coordinateTransformations or ():
        (affine,) = ngff_zarr.ngff_transform_to_itk_transform(transform, image.dims)
        point = np.reshape(affine.parameters[:9], (3, 3)) @ point + affine.parameters[9:]
    return image.data[(..., *index)].compute(), point


def check(path, levels=1, scale=1000):
    slide = ga.open(path, device="cpu")
    assert len(slide) == levels
    for level in range(levels):
        values, point = by_ngff_zarr(path, INDEX, level)
        assert_allclose(point, values * scale, atol=1e-6 * scale)
        assert_allclose(point_of(slide, INDEX, level)[::-1], point)


@pytest.mark.parametrize("turn", TURNS)
def test_a_voxel_lies_where_pynrrd_says_at_every_level(tmp_path, out, said, turn):
    path = write_nrrd(tmp_path / "a.nrrd", turn)
    header, slide = nrrd.read_header(str(path)), ga.open(path, device="cpu")
    expected = INDEX[::-1] @ header["space directions"][1:] + header["space origin"]
    assert_allclose(point_of(slide, INDEX)[::-1], expected * 1000)
    assert not said(slide, levels=3)
    assert_allclose(by_ngff_zarr(out, INDEX)[1], expected * 1000)
    check(out, 3)
    assert not said(ga.open(out, device="cpu"), again := tmp_path / "again.zarr", levels=3)
    assert zarrs.read(again)[0] == zarrs.read(out)[0]


@pytest.mark.parametrize(
    ("turn", "side", "terms"),
    [
        ("flipped", "LPI", ["left-to-right", "posterior-to-anterior", "inferior-to-superior"]),
        ("coronal", "RSA", ["right-to-left", "superior-to-inferior", "anterior-to-posterior"]),
        ("oblique", "???", None),
        ("flipped", "RAI", None),
    ],
)
def test_metaimage(tmp_path, out, said, turn, side, terms):
    pixels = np.indices(SHAPE[::-1]).T @ (TURNS[turn] * STEPS[:, None]) + ORIGIN
    lists = {"DimSize": SHAPE[::-1], "ElementSpacing": STEPS, "Offset": ORIGIN}
    lists |= {"TransformMatrix": TURNS[turn].ravel()}
    fields = {"NDims": 3, **{name: " ".join(map(str, each)) for name, each in lists.items()}}
    fields |= {"AnatomicalOrientation": side, "ElementNumberOfChannels": 3}
    fields |= {"ElementType": "MET_DOUBLE", "ElementDataFile": "LOCAL"}
    text = "".join(f"{name} = {value}\n" for name, value in fields.items())
    (path := tmp_path / "a.mha").write_bytes(text.encode() + pixels.tobytes())
    assert not said(ga.open(path, device="cpu"), levels=2, properties=True)
    check(out, 2)
    found = ngff_zarr.from_ome_zarr(out).images[0].axes_orientations
    assert (found and [found[axis].value for axis in "xyz"]) == terms


@pytest.mark.parametrize(("space", "signs"), [("RAS", [-1, -1, 1]), ("LAS", [1, -1, 1])])
@pytest.mark.parametrize("turn", ["upright", "flipped", "coronal"])
def test_ngff_zarr_tells_left_from_right(tmp_path, out, said, space, signs, turn):
    said(ga.open(write_nrrd(tmp_path / "a.nrrd", turn, space=space), device="cpu"))
    image = ngff_zarr.ngff_image_to_itk_image(ngff_zarr.from_ome_zarr(out).images[0])
    assert_allclose(np.transpose(image.direction), TURNS[turn] * signs)


@pytest.mark.parametrize("format", ["0.5", "0.4", "array"])
def test_other_formats_name_it(tmp_path, volume, said, format):
    assert f"the direction and position in space, {KEEPS}" in said(volume, format=format)
    upright = ga.open(write_nrrd(tmp_path / "b.nrrd", "upright"), device="cpu")
    assert f"the anatomical orientation, {KEEPS}" in said(upright, format=format)


@pytest.mark.parametrize("name", ["a.ome.zarr", "a.ome.tif"])
def test_the_command_gives_its_own_option(tmp_path, volume, name):
    assert "with --format 0.6 keeps" in zarrs.convert(volume.path, tmp_path / name).stderr


def test_other_grids_and_orders_keep_it(volume, out, said):
    halved = volume[0].compute().reshape(4, 2, 12, 2, 16, 2, 3).mean((1, 3, 5))
    for derived in (
        volume.with_pixels(halved),
        volume.with_pixels(halved.transpose(2, 3, 0, 1), axes="xczy"),
        volume.at(mpp=(1000, 1500, 4000)),
        ga.open(volume.path, device="cpu", axes="xczy"),
    ):
        assert not said(derived)
        check(out)
    assert not said(volume, axes="xzyc")
    check(out)


def test_dataarrays_keep_it(volume, out, said):
    pytest.importorskip("xarray")
    image = volume.to_xarray()
    crop = image.isel(z=slice(2, None), x=slice(3, None, 2)).transpose("x", "c", "y", "z")
    for each in (crop, ga.ndimage.zoom(image, (1.5, 1, 2, 1), order=1), volume.with_pixels(image)):
        assert not said(each)
        check(out)
    assert KEEPS in said(crop, format="0.5")
    for each in (image.max("z"), image.isel(z=2), image.drop_vars("x")):
        assert LOST in said(each)
        assert not pyramid_of(ga.open(out)).description.has_direction


def test_a_projection_loses_it_for_good(volume, out, said):
    flat = volume.with_pixels(volume[0].max(0), axes="yxc")
    for each in (flat, flat.with_pixels(flat[0][None], axes="zyxc")):
        assert LOST in said(each, mpp=(1, 1, 1) if "z" in each.axes else None)
        assert not pyramid_of(ga.open(out)).description.has_direction


def test_new_steps_keep_the_first_voxel_and_the_way_that_the_axes_run(volume, out, said):
    assert not said(volume, mpp=(1, 2, 3))
    expected = np.multiply(INDEX[::-1], (1, 2, 3)) @ TURNS["oblique"] + np.multiply(ORIGIN, 1000)
    assert_allclose(by_ngff_zarr(out, INDEX)[1], expected)


def test_a_volume_with_no_unit(tmp_path, out, said):
    path = write_nrrd(tmp_path / "a.nrrd", **{"space units": None})
    assert not said(ga.open(path, device="cpu"), levels=2)
    check(out, 2, scale=1)
    assert not said(ga.open(path, device="cpu", mpp=STEPS * 10))
    check(out, scale=10)
    for mpp in (5, (5, 5, 5)):
        assert LOST in said(ga.open(path, device="cpu", mpp=mpp))
        assert not pyramid_of(ga.open(out)).description.has_direction


def test_labels_lie_on_their_image(tmp_path, volume, out, said):
    mask = np.ones(SHAPE, "u1")
    said(volume, labels={"first": mask}, levels=2)
    assert not said(mask, out / "labels/later", format=None)
    own, other = (
        ga.open(write_nrrd(tmp_path / f"{turn}.nrrd", turn, mask), device="cpu")
        for turn in ("oblique", "flipped")
    )
    assert not said(own, out / "labels/own")
    assert LOST in said(other, out / "labels/other")
    for name in ("first", "later", "own"):
        for level in (0, 1):
            found = by_ngff_zarr(out / "labels" / name, INDEX, level)[1]
            assert_allclose(found, by_ngff_zarr(out, INDEX, level)[1])
    with pytest.raises(ArgumentError, match=r"its image's format \(0\.6\)"):
        ga.to_zarr(mask, out / "labels/old", format="0.5")


def test_a_turned_plane(tmp_path, out, said):
    header = {"space dimension": 2, "space directions": [[0, 2], [-3, 0]], "space origin": [5, 6]}
    nrrd.write(str(path := tmp_path / "a.nrrd"), np.ones((4, 6), "u1"), header)
    for axes in ("yx", "tyx"):
        assert not said(ga.open(path, device="cpu", axes=axes))
        assert_allclose(point_of(ga.open(out), (1, 2)), [10, 2])
    header |= {"space dimension": 3, "space origin": [5, 6, 7]}
    nrrd.write(str(path), np.ones((4, 6), "u1"), header | {"space directions": np.eye(3)[1:]})
    assert "do not suit the axes" in said(ga.open(path, device="cpu"))
