"""NumPy's files and `from_raw`, and with them the levels that all volumes share."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, FormatError, MissingFileError, TransportError
from gpuarrays.model import Region
from gpuarrays.slide.slide import pyramid_of
from tests.support.files import fresh
from tests.support.volumes import assert_same, fuzz, values

DTYPES = ["?", "i1", "u1", "<i2", ">u2", ">i4", "<u8", ">f2", "<f4", ">f8", "<c8", ">c16"]
SHAPES = [(9, 11), (9, 11, 3), (3, 9, 11), (5, 1, 1), (2, 9, 11, 4), (2, 3, 4, 5, 6)]


def save(folder, array, version=None):
    with (path := fresh(folder, "")).open("wb") as file:
        np.lib.format.write_array(file, array, version)
    return path


def dump(folder, array, before=b""):
    (path := fresh(folder, ".raw")).write_bytes(before + array.tobytes())
    return path


@pytest.fixture
def small_strips(monkeypatch):
    for name, size in {"_STRIP_BYTES": 32, "_LONGEST_ROW": 64, "_LONGEST_READ": 128}.items():
        monkeypatch.setattr(f"gpuarrays.formats.volumes.level.{name}", size)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_in_either_byte_order(reader, tmp_path, dtype):
    array = values((3, 9, 11), dtype)
    assert_same(reader.host(reader.open(save(tmp_path, array))[0]), array)
    x = ga.from_raw(dump(tmp_path, array, b"odd"), array.shape, dtype, 3, device=reader.device)
    assert_same(reader.host(x), array)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", SHAPES)
def test_either_order(reader, tmp_path, shape, order):
    array = np.asarray(values(shape, ">i2"), order=order)
    slide = reader.open(save(tmp_path, array), chunks=4)
    assert_same(reader.host(slide[0]), array)
    assert_same(reader.host(slide[0][1:, ..., -2:]), array[1:, ..., -2:])


@pytest.mark.parametrize(
    ("shape", "axes"), [((9, 11), "yx"), ((9, 11, 3), "yxc"), ((3, 9, 11), "qyx")]
)
def test_axes_are_guessed_as_for_zarr(tmp_path, shape, axes):
    slide = ga.open(save(tmp_path, values(shape)), device="cpu")
    assert (slide.axes, slide.mpp, len(slide)) == (axes, None, 1)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version(tmp_path, version):
    array = values((9, 11))
    assert_same(ga.open(save(tmp_path, array, version), device="cpu")[0].compute(), array)


def test_a_line_opens_as_one_row(tmp_path):
    array = values((50,))
    assert_same(ga.open(save(tmp_path, array), device="cpu")[0].compute(), array[None])


def test_pixels_that_spell_the_mark_of_dicom(tmp_path):
    array = np.frombuffer(b"DICM" * 6, np.uint8).reshape(4, 6)
    path = save(tmp_path, array)
    assert path.read_bytes()[128:132] == b"DICM"
    assert_same(ga.open(path, device="cpu")[0].compute(), array)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((2, 2), object), "Python objects"),
        (np.zeros((2, 2), "u1,f4"), "records"),
        (np.zeros((2, 2), "U3"), "not numbers"),
        (np.zeros((2, 2), "M8[s]"), "not numbers"),
        (np.zeros((2, 0)), "no pixels"),
        (np.zeros(()), "no pixels"),
    ],
)
def test_arrays_that_are_no_image(tmp_path, array, cause):
    with pytest.raises(FormatError, match=f"{(path := save(tmp_path, array)).name}.*{cause}"):
        ga.open(path)


def test_a_numpy_file_cut_anywhere(tmp_path):
    whole = save(tmp_path, values((3, 4))).read_bytes()
    for length in range(len(whole)):
        (path := fresh(tmp_path)).write_bytes(whole[:length])
        with pytest.raises(FormatError, match=path.name + ".*too short" * (length >= 128)):
            ga.open(path)


def test_fuzzed_numpy_headers(tmp_path):
    fuzz(tmp_path, save(tmp_path, np.asfortranarray(values((3, 4, 5)))).read_bytes(), 128, 300)


@pytest.mark.usefixtures("small_strips")
@pytest.mark.parametrize("shape", [(101,), (7, 37), (2, 9, 5), (6, 23, 3)])
def test_strips_and_pieces_of_long_rows(reader, tmp_path, shape):
    array = values(shape, ">u2")
    x = ga.from_raw(dump(tmp_path, array), shape, ">u2", device=reader.device, chunks="100 B")
    assert x.npartitions > 1
    assert_same(reader.host(x), array)
    assert_same(reader.host(x[1:, ...][..., 3:]), array[1:][..., 3:])


@pytest.mark.usefixtures("small_strips")
@pytest.mark.parametrize("most_tiles", [0, 1000])
@given(shape=arrays.array_shapes(min_dims=2, max_dims=5, max_side=9), data=st.data())
def test_any_box_with_and_without_a_table(tmp_path, monkeypatch, most_tiles, shape, data):
    monkeypatch.setattr("gpuarrays.formats.volumes.level._MOST_SMALL_TILES", most_tiles)
    array = np.asarray(values(shape, ">i4"), order=data.draw(st.sampled_from("CF")))
    key = tuple(data.draw(st.slices(length)) for length in shape)
    assert_same(pyramid_of(ga.open(save(tmp_path, array), device="cpu")).source(0)[key], array[key])


@pytest.mark.parametrize("chunks", [30, (30,), ((30, 30, 30, 10),)])
def test_a_line_reads_only_its_slice(tmp_path, reads, chunks):
    array = values((100,))
    x = ga.from_raw(dump(tmp_path, array), 100, array.dtype, device="cpu", chunks=chunks)
    assert x.chunks == ((30, 30, 30, 10),)
    assert_same(x[40:45].compute(), array[40:45])
    assert [region.size for _, region in reads] == [5]


def test_a_line_takes_part_in_operations(reader, tmp_path):
    array = values((100,), ">f4")
    x = ga.from_raw(dump(tmp_path, array), [100], ">f4", device=reader.device, chunks=30)
    assert_same(reader.host(ga.ndimage.maximum_filter(x, 3)), ndimage.maximum_filter(array, 3))
    assert reader.host(ga.stats.mean(x)) == pytest.approx(array.mean(dtype=float))


def test_raw_arrays_pickle_filter_and_keep_apart(tmp_path):
    array = values((40, 50), "<u2")
    path = dump(tmp_path, array, b"ab")
    x, early, swapped = (
        ga.from_raw(path, (40, 50), dtype, offset, device="cpu", chunks=16)
        for dtype, offset in (("<u2", 2), ("<u2", 0), (">u2", 2))
    )
    assert len({x.name, early.name, swapped.name}) == 3
    assert_same(pickle.loads(pickle.dumps(x)).compute(), array)
    assert_same(swapped.compute(), array.byteswap())
    assert_same(ga.ndimage.maximum_filter(x, 3).compute(), ndimage.maximum_filter(array, 3))
    ga.to_zarr(x, tmp_path / "copy.zarr")
    assert_same(ga.open(tmp_path / "copy.zarr", device="cpu")[0].compute(), array)


@pytest.mark.parametrize(
    "shape",
    [
        (10**11,),
        (400_000, 250_000),
        (4000, 5000, 5000),
        (10, 40, 9000, 9000, 3),
        (10**7, 4, 4),
        (10**9, 10, 10),
    ],
)
def test_huge_files_open_in_little_memory_with_contiguous_blocks(tmp_path, shape):
    with (path := tmp_path / "sparse.raw").open("wb") as file:
        file.seek(math.prod(shape) - 1)
        file.write(b"\7")
    tracemalloc.start()
    try:
        x = ga.from_raw(path, shape, "u1", device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert x[(-1,) * len(shape)].compute() == 7
    for block in Region.grid(x.chunks).values():
        if {5000, 9000} & {*shape}:  # A volume's blocks are deep, and contiguous in each plane.
            z = len(shape) - 3 - (shape[-1] == 3)
            assert len(block.spans[z]) > 32
            block = block.replace(z, block.spans[z][:1])
        first, last = (
            np.ravel_multi_index([span[end] for span in block], shape) for end in (0, -1)
        )
        assert last - first + 1 == block.size


@pytest.mark.parametrize(
    "change",
    [
        *({"shape": shape} for shape in ((), (0, 4), (-1, 4), (2.0, 4), "24", None, (1,) * 33)),
        *({"dtype": dtype} for dtype in (None, "nonsense", object, "U2", "u1,u1", "(2,)u1", 3)),
        *({"offset": offset} for offset in (-1, 1.5, "0", None)),
        {"device": "tpu"},
        {"transport": "pigeon"},
        {"chunks": 0},
        {"storage_options": {"anon": True}},
    ],
    ids=repr,
)
def test_bad_arguments(tmp_path, change):
    arguments = {"shape": (2, 4), "dtype": "u1", "device": "cpu"} | change
    with pytest.raises(ArgumentError, match=next(iter(change))):
        ga.from_raw(dump(tmp_path, values((100,))), **arguments)


def test_files_that_cannot_hold_the_array(tmp_path):
    path = dump(tmp_path, values((10,), "u1"))
    with pytest.raises(FormatError, match=f"{path.name}.*has 10 bytes, and 8 .* at offset 3"):
        ga.from_raw(path, (2, 2), "u2", 3)
    with pytest.raises(FormatError, match="too short"):
        ga.from_raw(path, (10**20, 10**20), "u2")
    with pytest.raises(FormatError, match="is a folder"):
        ga.from_raw(tmp_path, 1, "u1")
    with pytest.raises(MissingFileError, match="absent"):
        ga.from_raw(tmp_path / "absent", 1, "u1")
    with pytest.raises(TransportError, match="device is 'cpu'"):
        ga.from_raw(path, 1, "u1", device="cpu", transport="gds")


def test_a_malformed_npy_header(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros((2, 3)))
    path.write_bytes(path.read_bytes().replace(b"'shape'", b"'sizes'"))
    with pytest.raises(FormatError, match=r"a\.npy cannot be read: its header is malformed"):
        ga.open(path)
