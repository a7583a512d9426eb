"""Reading OME-Zarr 0.6: its transforms, its drafts' spellings, and scenes."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import FormatError
from gpuarrays.slide.slide import pyramid_of
from tests.support import zarrs
from tests.support.volumes import point_of

PIXELS = np.arange(4 * 6 * 8, dtype="u2").reshape(4, 6, 8)
INDEX = np.array([1, 2, 5])
OWN = INDEX * [4, 3, 2] + [10, 20, 30]
TURN = np.array([[1, 0, 0], [0, 0.6, -0.8], [0, 0.8, 0.6]])
AFFINE = np.array([[0, -1, 0.25, 7], [2, 0, 0, 8], [0, 0, -1, 9]])
OTHERS = "its transforms into other coordinate systems"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def step(kind, value):
    return {"type": kind, kind: np.asarray(value).tolist()}


def sequence(*steps):
    return {"type": "sequence", "transformations": list(steps)}


def system(name, axes="zyx", unit="micrometer"):
    kinds = {"t": {"type": "time", "unit": "second"}, "c": {"type": "channel"}}
    space = {"type": "space"} | ({"unit": unit} if unit else {})
    return {"name": name, "axes": [{"name": axis} | kinds.get(axis, space) for axis in axes]}


PLACED = sequence(step("scale", [4, 3, 2]), step("translation", [10, 20, 30]))
FORWARD = {"input": {"name": "own"}, "output": {"name": "world"}}


def write(path, *outer, level=PLACED, own=None, world=None, version="0.6", pixels=PIXELS):
    group = zarr.create_group(path)
    group.create_array("s0", data=pixels)
    ends = {"input": {"path": "s0"}, "output": {"name": "own"}}
    multiscale = {
        "coordinateSystems": [world or system("world"), own or system("own")],
        "datasets": [{"path": "s0", "coordinateTransformations": [ends | level]}],
        "coordinateTransformations": [FORWARD | each for each in outer],
    }
    group.attrs["ome"] = {"version": version, "multiscales": [multiscale]}
    return path


def opened(path, *unread, **options):
    slide = ga.open(path, device="cpu", **options)
    assert pyramid_of(slide).layout.unread == unread
    return slide


def test_a_public_draft(public_data):
    """The sample has only its metadata."""
    slide = opened(public_data / "samples/ngff06_scale.zarr")
    assert slide.spacing == {"z": 4, "y": 3, "x": 2}
    assert (slide.axes, slide[0].shape) == ("zyx", (27, 226, 186))


def parts(first, second, ends=("inputAxes", "outputAxes"), *, nested=True):
    steps = step("scale", [2, 3]), step("translation", [5])
    listed = [
        dict(zip(ends, axes, strict=True)) | ({"transformation": each} if nested else each)
        for axes, each in zip((first, second), steps, strict=True)
    ]
    return {"type": "byDimension", "transformations": listed}


BY_NUMBER, BY_NAME = [([2, 0], [0, 1]), ([1], [2])], [(["x", "z"], ["z", "y"]), (["y"], ["x"])]
BY_PARTS = [2 * OWN[2], 3 * OWN[0], OWN[1] + 5]


@pytest.mark.parametrize(
    ("transform", "point"),
    [
        ({"type": "identity"}, OWN),
        (step("scale", [1, -1, 2]), OWN * [1, -1, 2]),
        (step("translation", [1, 2, 3]), np.add(OWN, [1, 2, 3])),
        (step("rotation", TURN), TURN @ OWN),
        (step("affine", AFFINE), AFFINE @ [*OWN, 1]),
        (step("affine", AFFINE) | {"input": "own", "output": "world"}, AFFINE @ [*OWN, 1]),
        (step("rotation", TURN) | {"input": "world", "output": "own"}, TURN.T @ OWN),
        (
            sequence(step("translation", [1, 2, 3]), step("rotation", TURN)),
            TURN @ np.add(OWN, [1, 2, 3]),
        ),
        (step("mapAxis", [2, 0, 1]), OWN[[2, 0, 1]]),
        ({"type": "mapAxis", "mapAxis": {"x": "y", "y": "z", "z": "x"}}, OWN[[2, 0, 1]]),
        ({"type": "bijection", "forward": step("rotation", TURN), "inverse": {}}, TURN @ OWN),
        (parts(*BY_NUMBER), BY_PARTS),
        (parts(*BY_NUMBER, ("input_axes", "output_axes")), BY_PARTS),
        (parts(*BY_NAME, ("input_axes", "output_axes"), nested=False), BY_PARTS),
        (parts(*BY_NAME, ("input", "output"), nested=False), BY_PARTS),
    ],
)
def test_a_transform_places_the_voxels_and_leaves_their_size(tmp_path, out, transform, point):
    slide = opened(write(tmp_path / "a.zarr", transform))
    assert (slide.spacing, slide.origin) == ({"z": 4, "y": 3, "x": 2}, {"z": 10, "y": 20, "x": 30})
    assert_allclose(point_of(slide, INDEX), point)
    ga.to_zarr(slide, out, format="0.6")
    assert_allclose(point_of(opened(out), INDEX), point)


@pytest.mark.parametrize(
    ("level", "point", "steps"),
    [
        ({"type": "identity"}, INDEX, [1, 1, 1]),
        (
            step("scale", [4, -3, 2]) | {"input": "s0", "output": "own"},
            INDEX * [4, -3, 2],
            [4, 3, 2],
        ),
        (step("affine", AFFINE), AFFINE @ [*INDEX, 1], [2, 1, np.hypot(1, 0.25)]),
    ],
)
def test_the_drafts_turn_a_level_itself(tmp_path, level, point, steps):
    slide = opened(
        write(tmp_path / "a.zarr", step("rotation", TURN), level=level, version="0.6.dev2")
    )
    assert_allclose(point_of(slide, INDEX), TURN @ point)
    assert [*slide.spacing.values()] == pytest.approx(steps)


def test_a_space_with_other_axes_and_units(tmp_path):
    world = system("world", "xyz", "millimeter")
    slide = opened(write(tmp_path / "a.zarr", step("affine", AFFINE / 1000), world=world))
    assert_allclose(point_of(slide, INDEX), (AFFINE @ [*OWN, 1])[::-1])


def test_indices_and_times_take_their_measure_from_the_other_system(tmp_path):
    systems = {"own": system("own", "tyx", None), "world": system("world", "tyx")}
    slide = opened(write(tmp_path / "a.zarr", step("scale", [0.5, 2, 3]), **systems))
    assert (slide.spacing, slide.origin) == ({"t": 2, "y": 6, "x": 6}, {"t": 5, "y": 40, "x": 90})
    assert not pyramid_of(slide).description.has_direction


def test_parameters_in_an_array(tmp_path, out):
    path = write(tmp_path / "a.zarr", {"type": "affine", "path": "coordinateTransformations/a"})
    with pytest.raises(FormatError, match="no array 'coordinateTransformations/a'"):
        ga.open(path)
    group = zarr.open_group(path)
    group.create_array("coordinateTransformations/a", shape=(10**6, 10**6), dtype="f8")
    with pytest.raises(FormatError, match="N x 4 numbers"):
        ga.open(path)
    group.create_array("coordinateTransformations/a", data=AFFINE, overwrite=True)
    assert_allclose(point_of(opened(path), INDEX), AFFINE @ [*OWN, 1])
    assert "left out" not in zarrs.convert(path, out, "--format", "0.6").stderr


@pytest.mark.parametrize(
    ("transform", "world"),
    [
        ({"type": "displacements", "path": "field"}, None),
        (sequence(step("rotation", TURN), {"type": "coordinates", "path": "field"}), None),
        (step("scale", [1, 0, 1]), None),
        (step("affine", AFFINE[:2]), system("world", "yx")),
        (step("scale", [1 / 4, 1 / 3, 1 / 2]), system("world", unit=None)),
        (step("translation", [1, 2, 3]) | {"input": {"path": "labels/a", "name": "own"}}, None),
    ],
)
def test_what_cannot_be_carried_is_named(tmp_path, transform, world):
    slide = opened(write(tmp_path / "a.zarr", transform, world=world), OTHERS)
    assert_allclose(point_of(slide, INDEX), OWN)


def test_only_the_first_usable_transform_is_carried(tmp_path):
    to_label = {"type": "identity", "output": {"path": "labels/a", "name": "own"}}
    opened(write(tmp_path / "a.zarr", to_label, step("rotation", TURN)))
    listed = {"type": "displacements"}, step("rotation", TURN), step("affine", AFFINE)
    assert_allclose(
        point_of(opened(write(tmp_path / "b.zarr", *listed), OTHERS), INDEX), TURN @ OWN
    )


def test_time_that_mixes_with_space_is_named(tmp_path):
    systems = {"own": system("own", "tyx"), "world": system("world", "tyx")}
    opened(write(tmp_path / "a.zarr", step("affine", AFFINE), **systems), OTHERS)
    path = write(tmp_path / "b.zarr", level=step("affine", AFFINE), **systems)
    slide = opened(path, "its flipped or mixed axes, and so its position")
    assert not any(slide.origin.values())


def test_a_warped_level_has_no_pixel_size(tmp_path):
    path = write(tmp_path / "a.zarr", level={"type": "coordinates", "path": "field"})
    assert opened(path, "its pixel size and position, which are no affine transform").mpp is None


@pytest.mark.parametrize("is_outer", [False, True])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (step("scale", [1, 2]), "have 3 numbers"),
        (step("scale", ["1", "2", "3"]), "have 3 numbers"),
        ({"type": "translation"}, "have 3 numbers"),
        (step("translation", [1, np.nan, 2]), "give 3 finite"),
        (sequence(*[step("scale", [1e90] * 3)] * 4), "give 3 finite"),
        (step("rotation", AFFINE), "have 3 x 3 numbers"),
        ({"type": "affine", "affine": [[1, 0, 0, 0], [1]]}, "have N x 4 numbers"),
        (step("affine", np.eye(4)), "give 3 finite"),
        (step("mapAxis", [0, 0, 1]), "different axes"),
        (step("mapAxis", [0, 1, -1]), "different axes"),
        (parts(([2, 0], [0, 1]), ([1], [1])), "give 3 finite"),
        (parts(([2, 0], [0]), ([1], [1])), "give 1 coordinates"),
        ({"type": "sequence"}, "its fields"),
        ({"scale": [1, 2, 3]}, "have a type"),
        (step("scale", [1, 2, 3]) | {"output": {"name": "elsewhere"}}, "'elsewhere'"),
    ],
)
def test_a_malformed_transform_is_refused(tmp_path, transform, message, is_outer):
    path = tmp_path / "a.zarr"
    write(path, transform) if is_outer else write(path, level=transform)
    with pytest.raises(FormatError, match=rf"a\.zarr cannot be read: .*{message}"):
        ga.open(path)


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(FormatError, match=r"0\.9\.dev1; the newest that is read is 0\.6"):
        ga.open(write(tmp_path / "a.zarr", version="0.9.dev1"))


def test_the_images_of_a_scene_are_its_series(tmp_path, out):
    root = zarr.create_group(path := tmp_path / "a.zarr")
    links = [
        step("translation", [0, 0, n]) | FORWARD | {"input": {"path": name, "name": "own"}}
        for n, name in enumerate(["left", "right", "left"])
    ]
    root.attrs["ome"] = {"version": "0.6", "scene": {"coordinateTransformations": links}}
    write(path / "left"), write(path / "right", pixels=PIXELS + 1)
    slide = opened(path, "its place in the scene", series="right")
    assert slide.series_names == ("left", "right")
    assert "its place in the scene" in zarrs.convert(path, out).stderr
    assert_array_equal(ga.open(out, series=1, device="cpu")[0], PIXELS + 1)
