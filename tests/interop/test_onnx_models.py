"""`Model` on batches."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import dask.array as da
import numpy as np
import pytest
from dask.base import tokenize
from numpy.testing import assert_array_equal

from gpuarrays.errors import ArgumentError, FileChangedError, MissingFileError, ModelError
from tests.support.onnx_models import (
    EXACT,
    HAS_CUDA,
    NO_CUDA,
    WEIGHTS,
    Model,
    any_provider,
    close,
    convolution,
    encoded,
    encoder,
    ort,
    pixels,
    save,
    unary,
)

pytestmark = any_provider


@pytest.fixture
def bound(monkeypatch):
    """The name, device, shape and address of all that is bound. Outputs may have no buffer."""
    calls = []
    for method in ("bind_input", "bind_output"):

        def note(binding, name, *where, bind=getattr(ort.IOBinding, method)):  # noqa: B008
            calls.append((name, where[0], *(where[3:] or (None, None))))
            bind(binding, name, *where)

        monkeypatch.setattr(ort.IOBinding, method, note)
    return calls


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


@pytest.mark.parametrize("batch", ["N", "1", "4"])
@pytest.mark.parametrize("batch_size", [None, 3, 8])
def test_any_batch_suits_a_fixed_or_an_open_batch_axis(device, tmp_path, batch, batch_size):
    path = encoder(tmp_path, f"{batch}, 3, 8, 8", f"{batch}, 5")
    model = Model(path, batch_size=batch_size, **EXACT)
    for count in (0, 1, 4, 11):
        images = pixels(count, 8, 8, 3)
        close(device.host(model(device.xp.asarray(images))), encoded(images))


@pytest.mark.parametrize(
    ("shape", "axes", "layout"),
    [
        ("N, 3, 8, 6", "2, 3", None),
        ("N, 8, 6, 3", "1, 2", None),
        ("N, 3, H, W", "2, 3", None),
        ("N, H, W, 3", "1, 2", None),
        ("N, C, H, W", "2, 3", "nchw"),
        ("N, H, W, C", "1, 2", "nhwc"),
    ],
)
def test_layouts_and_normalisation(device, tmp_path, shape, axes, layout):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    path = encoder(tmp_path, shape, axes=axes)
    model = Model(path, scale=1 / 255, mean=mean, std=std, layout=layout, **EXACT)
    images = pixels(5, 8, 6, 3)
    expected = encoded((images / 255 - mean) / std)
    close(device.host(model(device.xp.asarray(images))), expected)
    planar = device.xp.asarray(images.transpose(0, 3, 1, 2).astype("f4", order="C"))
    close(device.host(model(planar, channel_axis=1)), expected)
    assert_array_equal(device.host(planar), images.transpose(0, 3, 1, 2), "the input was changed")


@pytest.mark.parametrize(("shape", "axes"), [("N, C, 8, 8", "2, 3"), ("N, 8, 8, C", "1, 2")])
def test_a_square_tells_the_layout(device, tmp_path, shape, axes):
    model, images = Model(encoder(tmp_path, shape, axes=axes), **EXACT), pixels(2, 8, 8, 3)
    close(device.host(model(device.xp.asarray(images))), encoded(images))


def test_maps_have_their_channels_where_the_batch_has(device, tmp_path):
    model, images = Model(path := convolution(tmp_path), **EXACT), pixels(3, 7, 9, 3)
    planar = images.transpose(0, 3, 1, 2).astype("f4")
    (plain,) = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"x": planar}
    )
    close(device.host(model(device.xp.asarray(planar), channel_axis=1)), plain)
    found = model(device.xp.asarray(images))
    assert found.flags.c_contiguous
    close(device.host(found), plain.transpose(0, 2, 3, 1))


def test_an_output_with_another_layout(device, tmp_path):
    signature = "(float[N, H, W, 3] x) => (float[N, 3, H, W] y)"
    path = save(tmp_path / "a.onnx", signature, "y = Transpose <perm = [0, 3, 1, 2]> (x)")
    images = pixels(2, 4, 5, 3)
    found = Model(path, output_layout="nchw")(device.xp.asarray(images))
    assert_array_equal(device.host(found), images)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("float16", "f2"), ("double", "f8"), ("uint8", "u1"), ("int64", "i8")]
)
def test_dtypes(device, tmp_path, kind, dtype):
    model, images = Model(unary(tmp_path, kind=f"{kind}[N, 1, 5, 6]")), pixels(3, 5, 6)
    found = device.host(model(device.xp.asarray(images)))
    assert_array_equal(found, images[..., None].astype(dtype), strict=True)


def test_half_floats_are_normalised_before_they_are_rounded(device, tmp_path):
    model = Model(unary(tmp_path, kind="float16[N, 2]"), mean=65000, std=2)
    found = model(device.xp.asarray(np.array([[65535, 65001]], "u2")))
    assert_array_equal(device.host(found), [[267.5, 0.5]])


def test_views_that_are_strided_or_misaligned(device, tmp_path):
    model = Model(unary(tmp_path, "Neg", "float[N, K]"))
    values = device.xp.arange(70, dtype="f4").reshape(10, 7)
    for view in (values[1:], values[::-2], values[:, 1:4], values.T):
        assert_array_equal(device.host(model(view)), -device.host(view))


def test_the_choice_of_outputs(device, tmp_path):
    signature = "(float[N, 2] x) => (float[N, 2] a, float[N] b, int64[N] c)"
    body = """a = Neg(x) b = ReduceMax <axes = [1], keepdims = 0> (x)
              c = ArgMax <axis = 1, keepdims = 0> (x)"""
    path, values = save(tmp_path / "a.onnx", signature, body), device.xp.asarray([[1, 2], [4, 3]])
    assert_array_equal(device.host(Model(path, output="c")(values)), [1, 0], strict=True)
    joined = Model(path, output=["b", "a"])(values)
    assert_array_equal(device.host(joined), [[2, -1, -2], [4, -4, -3]])
    for output, message in [(None, "'a', 'b', 'c'"), ("d", "no output"), (["a", "c"], "one dtype")]:
        with pytest.raises(ArgumentError, match=message):
            Model(path, output=output)


def with_constants(folder):
    signature = "(float[3, K] w, float[N, 3] x, float t) => (float[N, K] y)"
    return save(folder / "head.onnx", signature, "p = MatMul(x, w) y = Div(p, t)")


def test_constants_are_bound_once(device, tmp_path, bound):
    path, values = with_constants(tmp_path), pixels(9, 3)
    given = device.xp.array(WEIGHTS)
    model = Model(path, constants={"w": given, "t": 2}, batch_size=2, **EXACT)
    other = Model(path, constants={"w": -WEIGHTS[:, :2], "t": 0.5}, **EXACT)
    given[...] = 0
    for each in (model, pickle.loads(pickle.dumps(model))):
        close(device.host(each(device.xp.asarray(values))), values @ WEIGHTS / 2)
        close(device.host(other(device.xp.asarray(values))), values @ WEIGHTS[:, :2] * -2)
    names = [name for name, *_ in bound]
    assert (names.count("w"), names.count("t"), names.count("x")) == (2, 2, 12)
    assert {where for _, where, *_ in bound} == {device.device if HAS_CUDA else "cpu"}


def test_constants_are_converted_only_where_their_values_survive(device, tmp_path):
    def adding(kind, value):
        signature = f"({kind}[N, 2] x, {kind}[K] c) => ({kind}[N, 2] y)"
        return Model(save(tmp_path / "a.onnx", signature, "y = Add(x, c)"), constants={"c": value})

    values = device.xp.ones((1, 2), "u1")
    assert device.host(adding("int64", 2.0)(values)).tolist() == [[3, 3]]
    assert device.host(adding("float16", [0.5, -np.inf])(values)).tolist() == [[1.5, -np.inf]]
    for kind, value in [("int64", 2.5), ("uint8", -1), ("int64", np.nan), ("float16", 1e5)]:
        with pytest.raises(ArgumentError, match="does not hold"):
            adding(kind, value)


def test_weights_that_are_listed_as_inputs_need_no_value(device, tmp_path):
    signature = "(float[N, 3] x, float[3, 5] w) => (float[N, 5] y)"
    path = save(tmp_path / "a.onnx", signature, "y = MatMul(x, w)", {"w": WEIGHTS})
    close(device.host(Model(path, **EXACT)(device.xp.eye(3))), WEIGHTS)
    close(device.host(Model(path, constants={"w": -WEIGHTS}, **EXACT)(device.xp.eye(3))), -WEIGHTS)


@pytest.mark.parametrize("kind", ["float[N, 4]", "float[N, K]"])
@pytest.mark.parametrize("operator", ["Identity", "Abs"])
def test_results_never_alias(device, tmp_path, operator, kind):
    model = Model(unary(tmp_path, operator, kind))
    batches = [device.xp.full((3, 4), n, "f4") for n in range(6)]
    results = [model(batch) for batch in batches]
    assert [device.host(result).tolist() for result in results] == [[[n] * 4] * 3 for n in range(6)]
    assert not any(device.xp.shares_memory(*pair) for pair in combinations(batches + results, 2))


def test_a_chain_binds_each_output_as_the_next_input(device, tmp_path, bound):
    if device.device == "cuda" and not HAS_CUDA:
        pytest.skip(NO_CUDA)
    first = Model(convolution(tmp_path, shape="N, 3, 8, 8", out="N, 2, 8, 8"), **EXACT)
    second = Model(unary(tmp_path, "Relu", "float[N, 2, 8, 8]"))
    batch = device.xp.asarray(pixels(4, 3, 8, 8).astype("f4"))
    found = first.then(second)(batch, channel_axis=1)
    given, made, passed, _ = bound
    assert given == ("x", device.device, (4, 3, 8, 8), address(batch))
    assert made[1:] == passed[1:] == (device.device, (4, 2, 8, 8), made[3])
    close(device.host(found), np.maximum(device.host(first(batch, channel_axis=1)), 0))


def test_each_model_of_a_chain_keeps_its_own_ways(device, tmp_path):
    negative = Model(unary(tmp_path, "Neg", "float16[3, H, W, 3]"))
    chain = negative.then(Model(encoder(tmp_path, "2, 3, 8, 8", "2, 5"), std=2, **EXACT))
    images = pixels(7, 8, 8, 3)
    close(device.host(chain(device.xp.asarray(images))), encoded(images / -2))
    assert repr(chain) == f"{negative!r}.then(Model({str(tmp_path / 'encoder.onnx')!r}))"


@pytest.mark.parametrize("out", ["N, 5", "N, K"])
def test_threads_share_one_session(device, tmp_path, monkeypatch, out):
    made, make = [], ort.InferenceSession
    monkeypatch.setattr(ort, "InferenceSession", lambda *a, **k: made.append(a) or make(*a, **k))
    path = encoder(tmp_path, out=out)

    def work(seed):
        images = pixels(1 + seed % 7, 8, 8, 3, seed=seed)
        model = Model(path, scale=1 + seed, batch_size=2, **EXACT)
        return model(device.xp.asarray(images)), encoded(images), 1 + seed

    with ThreadPoolExecutor(8) as pool:
        for found, expected, scale in list(pool.map(work, range(100))):
            close(device.host(found) / scale, expected)
    assert len(made) == 1


def test_the_loaders_batches(device, tmp_path, sample):
    model = Model(encoder(tmp_path), **EXACT)
    locations = [(900, 900), (2000, 1500), (1200, 700)]
    (batch,) = device.open(sample).patches(8, 4, locations=locations)
    close(device.host(model(batch)), encoded(device.host(batch.pixels)))


@pytest.mark.parametrize("external", [False, True])
def test_a_changed_file_is_never_served_stale(device, tmp_path, external):
    options = {"save_as_external_data": external, "location": "weights", "size_threshold": 0}
    old, images = Model(path := encoder(tmp_path, **options), **EXACT), pixels(2, 8, 8, 3)
    close(device.host(old(device.xp.asarray(images))), encoded(images))
    assert (
        tokenize(old) == tokenize(Model(path, **EXACT)) == tokenize(pickle.loads(pickle.dumps(old)))
    )
    changed = tmp_path / "weights" if external else path
    before = changed.stat()
    (other := tmp_path / "other").mkdir()
    encoder(other, weights=-WEIGHTS, **options)
    shutil.copyfile(other / changed.name, changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert changed.stat().st_size == before.st_size
    new = Model(path, **EXACT)
    assert tokenize(new) != tokenize(old)
    close(device.host(new(device.xp.asarray(images))), -encoded(images))
    with pytest.raises(FileChangedError, match=changed.name):
        old(device.xp.asarray(images))


def test_a_model_pickles_small_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    encoder(tmp_path, out="N, 100000", weights=np.ones((3, 100_000), "f4"))
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(Model("encoder.onnx"))
    monkeypatch.chdir(tmp_path.parent)
    (tmp_path / "encoder.onnx").touch()
    assert len(pickled) < 2000
    assert_array_equal(pickle.loads(pickled)(np.ones((1, 8, 8, 3))), np.full((1, 100_000), 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "chw"}, "layout"),
        ({"output_layout": "chw"}, "output_layout"),
        ({"batch_size": 0}, "batch_size"),
        ({"std": 0}, "positive"),
        ({"mean": np.nan}, "finite"),
        ({"mean": (1, 2), "std": (1, 2, 3)}, "mean has 2"),
        ({"constants": {"z": 1}}, "no input 'z'"),
        ({"constants": {"x": 1}}, "exactly one"),
        ({"constants": [1]}, "mapping"),
        ({"provider_options": {"enable_cuda_graph": True}}, "replay"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ArgumentError, match=message):
        Model(encoder(tmp_path), **options)


def test_bad_batches_and_constants(tmp_path):
    path, images = encoder(tmp_path), pixels(2, 8, 8, 3)
    bytewise = Model(unary(tmp_path, kind="uint8[N, 3, H, W]"))
    for call, message in [
        (lambda: Model(path)(images[0]), "do not fit"),
        (lambda: Model(path)(images[:, 1:]), r"\(\?, 3, 8, 8\).*\(7, 8, 3\)"),
        (lambda: Model(path)(da.from_array(images)), "map_windows"),
        (lambda: Model(path, mean=0.5, std=0.2)(images), "scale=1/255"),
        (lambda: Model(path, mean=(9, 9))(images), "2 values for 3 channels"),
        (lambda: Model(path).then(path), "expected a"),
        (lambda: Model(path.read_bytes()), "Save the model"),
        (lambda: bytewise(images / 255), "takes uint8"),
        (lambda: Model(unary(tmp_path, "Abs", "float[N, C, H, W]")), "layout="),
        (lambda: Model(with_constants(tmp_path), constants={"t": 1}), r"\['w', 'x'\]"),
        (lambda: Model(with_constants(tmp_path), constants={"t": 1, "w": WEIGHTS.T}), "shape"),
        (lambda: Model(with_constants(tmp_path), constants={"t": 1j, "w": WEIGHTS}), "not hold"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()


def test_bad_models(device, tmp_path):
    values = device.xp.ones((3, 2), "f4")
    with pytest.raises(MissingFileError):
        Model(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match=r"cannot load.*Unheard"):
        Model(unary(tmp_path, "Unheard", "float[N, 2]"))(values)
    with pytest.raises(ModelError, match="first axis"):
        Model(unary(tmp_path, "Transpose", "float[N, K]", "float[K, N]"))(values)
    with pytest.raises(ModelError, match="not a tensor"):
        Model(unary(tmp_path, kind="string[N]"))
    model = Model(encoder(tmp_path, "N, C, H, W"), layout="nchw", **EXACT)
    with pytest.raises(ModelError, match="cannot run"):
        model(device.xp.ones((1, 4, 4, 2)))
    close(device.host(model(device.xp.ones((1, 4, 4, 3)))), encoded(np.ones((1, 4, 4, 3))))


def test_external_data_stays_in_the_models_folder(tmp_path):
    path = encoder(tmp_path, save_as_external_data=True, location="weights", size_threshold=0)
    (inner := tmp_path / "inner").mkdir()
    (inner / "a.onnx").write_bytes(path.read_bytes().replace(b"weights", b"../abcd"))
    with pytest.raises(ModelError, match="outside its folder"):
        Model(inner / "a.onnx")
    with pytest.raises(MissingFileError, match="weights"):
        Model(shutil.copy(path, inner))


def test_damaged_files_raise_our_errors(tmp_path):
    good, rng, refused = encoder(tmp_path).read_bytes(), np.random.default_rng(0), 0
    for n in range(400):
        data = np.frombuffer(good, "u1").copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        (path := tmp_path / "damaged.onnx").write_bytes(data[: n if n < 100 else None].tobytes())
        try:
            Model(path)
        except (ModelError, ArgumentError):
            refused += 1
    assert refused > 100
