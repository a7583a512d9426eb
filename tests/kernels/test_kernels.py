"""What CUDA and OpenCL kernels both do. One source serves both, through macros."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, FallbackError, KernelError
from gpuarrays.kernels import CudaKernel, Length, OpenCLKernel, ReadOnly, WriteOnly
from tests.support import clusters, drivers, files
from tests.support.user_kernels import (
    AXPY,
    AXPY_TAKES,
    CORRELATE,
    CORRELATE_TAKES,
    DISAGREEMENTS,
    HALO,
    IMAGE,
    LANGUAGES,
    PLACES,
    PLACES_TAKES,
    WEIGHTS,
)


def correlated(image, **boundary):
    return ndimage.correlate(image.astype("f4"), WEIGHTS[..., None], **boundary)


def on(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * (name != "pocl")) for name in names]


@pytest.fixture(params=on(*LANGUAGES))
def language(request):
    chosen = LANGUAGES[request.param]
    if chosen.kind is OpenCLKernel:
        drivers.need(request, chosen.choice["platform"])
    return chosen


def test_a_launch(language):
    x, y = language.array(np.arange(1001, dtype="f4")), language.array(np.ones(1001, "f4"))
    language.axpy().launch(x, y, 2)
    np.testing.assert_array_equal(language.host(y), 1 + 2 * np.arange(1001))
    np.testing.assert_array_equal(language.host(x), np.arange(1001))
    language.axpy().launch(x[:0], y[:0], 2)
    language.axpy().launch(x[:10], y[500:510], -2, size=1024)
    np.testing.assert_array_equal(language.host(y)[499:511], [999, *[1001] * 10, 1021])


def test_scalars_and_macros_keep_their_values(language):
    source = """KERNEL void k(GLOBAL double* out, signed char a, unsigned long b, double c) {
      const WIDE half_of_b = b / 2;
      out[0] = a, out[1] = half_of_b, out[2] = c, out[3] = TENTH, out[4] = SINGLE;
      out[5] = 1-NEGATIVE, out[6] = ON + OFF + BARE, out[7] = sizeof(TEXT);
    }"""
    macros = {"WIDE": "unsigned long", "TENTH": 0.1, "SINGLE": np.float32(0.1), "NEGATIVE": -2}
    macros |= {"ON": True, "OFF": False, "BARE": None, "TEXT": '"a -D b"'}
    takes = {"out": WriteOnly("f8"), "a": "i1", "b": "u8", "c": "f8"}
    out = language.array(np.zeros(8))
    language(source, "k", takes, macros, size=1, group=1).launch(out, -128, 2**63, 1 / 3)
    expected = [-128, 2**62, 1 / 3, 0.1, float(np.float32(0.1)), 3, 2, 7]
    assert language.host(out).tolist() == expected


def test_host_arrays_travel_only_as_declared(language):
    source = """KERNEL void k(GLOBAL const int* kept, GLOBAL int* fresh) {
      fresh[0] += kept[0];
      ((GLOBAL int*)kept)[1] = 9;
    }"""
    kept, fresh = np.array([5, 6], "i4"), np.array([70, 80], "i4")
    takes = {"kept": ReadOnly("i4"), "fresh": WriteOnly("i4")}
    language(source, "k", takes, size=1, group=1).launch(kept, fresh)
    assert (kept.tolist(), fresh.tolist()) == ([5, 6], [5, 0])


@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap"])
def test_a_halo_gives_scipys_values_for_any_chunks(language, mode):
    kernel, expected = language.correlate(), correlated(IMAGE, mode=mode, cval=7)
    lazy = [language.lazy(IMAGE, chunks) for chunks in [(9, 20, 3), ((1, 0, 1, 22), 32, 2)]]
    for image in [language.array(IMAGE), *lazy]:
        result = kernel.map_overlap(image, mode=mode, cval=7, **HALO)
        assert result.dtype == "f4"
        assert getattr(result, "chunks", None) == getattr(image, "chunks", None)
        np.testing.assert_array_equal(language.host(result), expected)


def test_a_block_of_a_slide_is_one_task(language, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    image = ga.open(path, device=language.device, chunks=128)[0]
    result = language.correlate().map_overlap(image, **HALO)
    assert len(result.dask) == result.npartitions > 1
    np.testing.assert_array_equal(language.host(result), correlated(pixels))
    part = ga.ndimage.maximum_filter(result[30:90, 5:70, 1], 3)
    assert len(part.dask) == part.npartitions
    expected = ndimage.maximum_filter(correlated(pixels)[30:90, 5:70, 1], 3)
    np.testing.assert_array_equal(language.host(part), expected)


def test_a_result_with_other_channels(language):
    source = """KERNEL void k(GLOBAL const unsigned char* rgb, GLOBAL short* out, int n) {
      for (int i = 0; i < OUT; ++i)
        if (ID(0) < n / 3) out[OUT * ID(0) + i] = i + rgb[3 * ID(0)] - rgb[3 * ID(0) + 2];
    }"""
    takes = {"rgb": ReadOnly("u1"), "out": WriteOnly("i2"), "n": Length("rgb")}
    for channels in (1, 5):
        kernel = language(source, "k", takes, {"OUT": channels}, size="n", group=32)
        expected = IMAGE[..., :1].astype("i2") - IMAGE[..., 2:] + np.arange(channels)
        for image in (language.array(IMAGE), language.lazy(IMAGE, (10, 20, 1))):
            result = kernel.map_overlap(image, depth={0: 1}, channels=channels)
            assert result.shape == expected.shape
            np.testing.assert_array_equal(language.host(result), expected)


def test_channels_of_a_slide_can_be_sliced(language, tmp_path):
    source = """KERNEL void k(GLOBAL const unsigned char* rgb, GLOBAL int* out, int n) {
      if (ID(0) < n) out[ID(0)] = rgb[ID(0) / 4 * 3 + 1] * (1 + ID(0) % 4);
    }"""
    takes = {"rgb": ReadOnly("u1"), "out": WriteOnly("i4"), "n": Length("out")}
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    image = ga.open(path, device=language.device, chunks=128)[0]
    result = language(source, "k", takes, size="n", group=32).map_overlap(
        image, depth=0, channels=4
    )
    np.testing.assert_array_equal(language.host(result[..., 3]), 4 * pixels[..., 1].astype(int))


def test_several_images(language, tmp_path):
    source = """KERNEL void k(GLOBAL const unsigned char* a, GLOBAL const float* b,
                              GLOBAL float* out, int n, int w) {
      if (ID(0) >= w && ID(0) + w < n) out[ID(0)] = a[ID(0) - w] - b[ID(0) + w];
    }"""
    takes = {"a": ReadOnly("u1"), "b": ReadOnly("f4"), "out": WriteOnly("f4")}
    takes |= {"n": Length("a"), "w": Length("a", 1)}
    kernel = language(source, "k", takes, size="n", group=32)
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    slide = ga.open(path, device=language.device, chunks=128)[0]
    a, b = pixels[..., 0], pixels[..., 1].astype("f4")
    for pair in [
        (slide[..., 0], slide[..., 1].astype("f4")),
        (language.lazy(a, 100), da.from_array(b, 77)),
        (language.array(a), b),
    ]:
        result = kernel.map_overlap(*pair, depth=(1, 0), mode="wrap")
        np.testing.assert_array_equal(language.host(result), np.roll(a, 1, 0) - np.roll(b, -1, 0))


def test_persisted_blocks_are_never_changed(language):
    source = """KERNEL void k(GLOBAL const float* x, GLOBAL float* y, int n, float a) {
      if (ID(0) < n) y[ID(0)] += a * x[ID(0)], ((GLOBAL float*)x)[ID(0)] = -1;
    }"""
    kernel, values = language(source, "k", AXPY_TAKES, size="n"), np.arange(64, dtype="f4")
    for held in (language.lazy(values, 16).persist(), language.array(values)):
        result = kernel.map_overlap(held, held, depth=0, constants={"a": 2})
        for _ in range(2):
            np.testing.assert_array_equal(language.host(result), 3 * values)
        np.testing.assert_array_equal(language.host(held), values)


def test_an_empty_image(language):
    for image in (language.array(IMAGE[:0]), language.lazy(IMAGE[:0], 8)):
        assert language.host(language.correlate().map_overlap(image, **HALO)).shape == (0, 32, 3)


def test_a_detour_can_be_forbidden(language):
    result = language.correlate().map_overlap(language.lazy(IMAGE, 16), **HALO)
    with dask.config.set({"gpuarrays.fallback.device": "raise"}):
        if (language.kind is CudaKernel) == (language.device == "cuda"):
            np.testing.assert_array_equal(language.host(result), correlated(IMAGE))
        else:
            with pytest.raises(FallbackError, match="copies each"):
                result.compute()


@pytest.mark.parametrize("shape", [(3, 5, 1999), (3, 1999, 5), (1999, 3, 5)])
def test_slices_see_the_whole_launch(language, shape):
    kernel = language(PLACES, "k", PLACES_TAKES, size=("w", "h", "d"), group=(2, 2, 2))
    out, calls = language.array(np.zeros((*shape, 7), "i4")), []
    kernel.launch(out, time_limit=1, progress=lambda *call: calls.append(call))
    groups = [-(-length // 2) for length in shape[::-1]]
    expected = np.broadcast_arrays(*np.indices(shape)[::-1] // 2, *groups, 2 * groups[0])
    np.testing.assert_array_equal(language.host(out), np.stack(expected, -1))
    done, totals = zip(*calls, strict=True)
    assert len(calls) > 2
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]} == {np.prod(shape)}


def test_a_launch_with_more_rows_than_a_cuda_grid(language):
    kernel = language(PLACES, "k", PLACES_TAKES, size=("w", "h", "d"), group=(1, 1, 1))
    out = language.array(np.zeros((1, 70000, 1, 7), "i4"))
    kernel.launch(out)
    np.testing.assert_array_equal(language.host(out)[0, :, 0, 1], np.arange(70000))


def test_progress_can_end_a_launch(language):
    def stop(done, total):
        raise InterruptedError(done < total)

    x, y = (language.array(np.ones(1 << 20, "f4")) for _ in "xy")
    with pytest.raises(InterruptedError, match="True"):
        language.axpy().launch(x, y, 1, progress=stop)
    assert language.host(y)[-1] == 1
    language.axpy().launch(x, y, 1, time_limit=1)
    assert language.host(y)[-1] == 2


@pytest.mark.parametrize("time_limit", [None, 1])
def test_threads_share_one_build_and_keep_their_arguments(language, time_limit, monkeypatch):
    library = pytest.importorskip("cupy" if language.kind is CudaKernel else "pyopencl")
    name = "RawModule" if language.kind is CudaKernel else "Program"
    builds, original = [], getattr(library, name)

    def slowly(*args, **kwargs):
        builds.append(time.sleep(0.1))
        return original(*args, **kwargs)

    monkeypatch.setattr(library, name, slowly)
    source = f"{AXPY} // Built by no other test: {language.device} {time_limit}"
    # A source that names get_group_id and its kin would be built again for each size.
    macros = {key: language.macros[key] for key in ("KERNEL", "GLOBAL", "ID(d)")}
    kernel = language.kind(source, "axpy", AXPY_TAKES, size="n", macros=macros, **language.choice)
    pickled = pickle.dumps(kernel)

    def work(number):
        x, y = (language.array(np.ones(256 * (900 + number), "f4")) for _ in "xy")
        for _ in range(5):
            pickle.loads(pickled).launch(x, y, number, time_limit=time_limit)
        return np.unique(language.host(y)).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(24))) == [[1 + 5 * number] for number in range(24)]
    assert len(builds) == 1


def test_the_build_log_names_the_file_and_the_line(language, tmp_path):
    (tmp_path / "good.h").write_text("#pragma once\n#define ONE 1\n")
    (tmp_path / "bad.c").write_text('#include "good.h"\n\nKERNEL void k() { nonsense = ONE; }')
    with pytest.raises(KernelError, match=r"bad\.c.3\b.*nonsense") as caught:
        language(tmp_path / "bad.c", "k", {}, size=1).launch()
    assert caught.value.__context__ is None
    with pytest.raises(KernelError, match="absent does not build"):
        language(AXPY, "absent", AXPY_TAKES).report()


def test_the_source_must_agree_with_the_declarations(language):
    for change, message in DISAGREEMENTS:
        with pytest.raises(KernelError, match=message):
            language(AXPY, "axpy", AXPY_TAKES | change).report()


def test_a_group_that_is_too_large(language):
    x, y = (language.array(np.ones(4, "f4")) for _ in "xy")
    with pytest.raises(KernelError, match=r"group=\(65536,\) has more than"):
        language(AXPY, "axpy", AXPY_TAKES, size="n", group=65536).launch(x, y, 1)


def test_arrays_are_checked_where_they_are(language):
    x = language.array(np.ones(8, "f4"))
    with pytest.raises(ArgumentError, match="x must be C-contiguous"):
        language.axpy().launch(x[::2], x[:4].copy(), 1)
    with pytest.raises(ArgumentError, match="x and y share memory"):
        language.axpy().launch(x[:4], x[3:7], 1)
    language.axpy().launch(x[:4], x[4:], 1)
    assert language.host(x).tolist() == [1] * 4 + [2] * 4


def test_reports(language):
    report = language.axpy().report()
    assert report.name == "axpy"
    assert report.device in language.kind.devices()
    assert report.device.kind == ("cpu" if language is LANGUAGES["pocl"] else "gpu")
    assert 1 <= report.group_multiple <= report.max_group <= report.device.max_group
    assert report.device.memory_bytes > report.device.shared_bytes > report.shared_bytes
    assert bool(report.registers) == (language.kind is CudaKernel)


@pytest.mark.parametrize("language", on("pocl", "cuda", "nvidia-opencl-cupy"), indirect=True)
def test_a_worker_needs_no_source_file(language, tmp_path):
    (tmp_path / "all.c").write_text('#include "body.h"')
    (tmp_path / "body.h").write_text(CORRELATE)
    kernel = language(
        tmp_path / "all.c", "correlate", CORRELATE_TAKES, size=("w", "h"), group=(8, 4)
    )
    broken = language(CORRELATE + "nonsense", "correlate", CORRELATE_TAKES, size=("w", "h"))
    for name in ("all.c", "body.h"):
        (tmp_path / name).unlink()
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    image = ga.open(path, device=language.device, chunks=128)[0]
    env = clusters.environment(language.device, tmp_path)
    with clusters.scheduler() as client, clusters.dask_workers(client, env, "--nthreads=4"):
        result = client.compute(ga.to_numpy(kernel.map_overlap(image, **HALO))).result(120)
        np.testing.assert_array_equal(result, correlated(pixels))
        with pytest.raises(KernelError, match=r"(?s)worker .* does not build.*nonsense"):
            client.compute(broken.map_overlap(image, **HALO)).result(120)


@pytest.mark.gpu
@pytest.mark.parametrize("time_limit", [None, 1])
def test_cuda_follows_the_current_stream_and_ends_complete(time_limit):
    import cupy

    kernel = LANGUAGES["cuda"].axpy()

    def work(number):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x, y = (cupy.zeros(1 << 24, "f4") for _ in "xy")
            for _ in range(100):
                x += 1
            kernel.launch(x, y, number, time_limit=time_limit)
            assert stream.done
        return float(y.min()), float(y.max())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [(100 * n, 100 * n) for n in range(8)]


@pytest.mark.gpu
def test_cuda_uses_cupy_arrays_in_place_and_takes_templates():
    import cupy

    source = "template <class T> __global__ void where(T* out) { *out = (T)out; }"
    out = cupy.zeros(1, "u8")
    CudaKernel(source, "where<unsigned long>", {"out": WriteOnly("u8")}, size=1).launch(out)
    assert int(out[0]) == out.data.ptr
