"""Fallbacks to the CPU provider, CUDA streams, and real workers."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import DeviceMemoryError, FallbackError, FallbackWarning, ModelError
from gpuarrays.interop.onnx import providers
from tests.support import clusters
from tests.support.onnx_models import (
    EXACT,
    HAS_CUDA,
    Model,
    any_provider,
    close,
    convolution,
    correlated,
    encoded,
    encoder,
    level,
    map_dense,
    map_windows,
    needs_cuda_provider,
    ort,
    pixels,
    save,
    unary,
)


@pytest.fixture
def cuda_provider(monkeypatch):
    """Arrays seem to be on a GPU. Takes what a session does when it is asked for CUDA."""
    make = ort.InferenceSession

    def install(behave):
        def session(path, settings, wanted, **options):
            assert options == {"enable_fallback": False}
            made = make(path, settings, [providers.CPU], **options)
            if wanted != [providers.CPU]:
                behave(made, wanted[0][1])
            return made

        monkeypatch.setattr("gpuarrays.interop.onnx.stage.gpu_of", lambda array: 0)
        monkeypatch.setattr(ort, "get_available_providers", lambda: [providers.CUDA, providers.CPU])
        monkeypatch.setattr(providers, "_load_cuda_libraries", lambda ort: None)
        monkeypatch.setattr(ort, "InferenceSession", session)

    return install


def flattening(folder):
    body = "s = Shape(x) n = Gather(s, last) to = Mul(n, times) y = Reshape(x, to)"
    weights = {"last": [0, 2], "times": [1, 4]}
    return save(folder / "a.onnx", "(float[N, 4, B] x) => (float[N, K] y)", body, weights)


def failing(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize(
    ("behave", "reason"), [(lambda *_: None, "did not load"), (failing("old driver"), "old driver")]
)
def test_a_provider_that_does_not_load_is_reported_each_time(
    tmp_path, cuda_provider, behave, reason
):
    cuda_provider(behave)
    model, images = Model(encoder(tmp_path)), pixels(2, 8, 8, 3)
    for _ in range(2):
        with pytest.warns(FallbackWarning, match=f"encoder.onnx runs on the CPU.*{reason}"):
            close(model(images), encoded(images))
    with dask.config.set({"gpuarrays.fallback.provider": "raise"}), pytest.raises(FallbackError):
        map_windows(model, images[0])
    with dask.config.set({"gpuarrays.fallback.provider": "allow"}):
        close(model(images), encoded(images))


def test_nodes_left_to_the_cpu_are_reported_but_not_those_on_shapes(tmp_path, cuda_provider):
    seen = []

    def claim_cuda(session, options):
        seen.append(options)
        session.get_providers = lambda: [providers.CUDA, providers.CPU]

    cuda_provider(claim_cuda)
    opened = providers.open_session(str(convolution(tmp_path)), 1, (("use_tf32", "0"),))
    assert "runs its Conv" in opened.fallback
    assert seen == [{"use_tf32": "0", "device_id": "1"}]
    assert "runs its Neg" in providers.open_session(str(unary(tmp_path, "Neg")), 0, ()).fallback
    assert providers.open_session(str(flattening(tmp_path)), 0, ()).fallback is None


def test_a_wrong_option_or_a_full_gpu_is_no_reason_to_fall_back(
    tmp_path, cuda_provider, monkeypatch
):
    model, freed = Model(encoder(tmp_path)), []
    cuda_provider(failing('Unknown provider option: "speed".'))
    with pytest.raises(ModelError, match="speed"):
        model(pixels(1, 8, 8, 3))
    pool = SimpleNamespace(free_all_blocks=lambda: freed.append(True))
    cupy = SimpleNamespace(get_default_memory_pool=lambda: pool)
    monkeypatch.setattr(providers, "load_cupy", lambda: cupy)
    cuda_provider(failing("Failed to allocate memory for requested buffer of size 9"))
    with pytest.raises(DeviceMemoryError, match="batch_size"):
        model(pixels(1, 8, 8, 3))
    assert freed == [True]


@pytest.mark.parametrize("gpu", clusters.GPUS)
def test_cupy_arrays_with_a_build_that_has_no_cuda(tmp_path, gpu):
    script = """
        import sys, warnings
        import cupy, numpy, onnxruntime
        import gpuarrays as ga

        onnxruntime.get_available_providers = lambda: ["CPUExecutionProvider"]
        with warnings.catch_warnings(record=True) as caught:
            found = ga.interop.onnx.Model(sys.argv[1])(cupy.asarray(numpy.ones((1, 2))))
        print(type(found) is cupy.ndarray, found.get().tolist(), *(each.message for each in caught))
    """
    path = unary(tmp_path, "Neg", "float[N, 2]")
    printed = clusters.attempt_script(script, clusters.environment(gpu, tmp_path), path)
    assert printed.stdout.startswith("True [[-1.0, -1.0]]"), printed.stderr
    assert "replace it with onnxruntime-gpu" in printed.stdout


def test_a_client_needs_no_gpu_and_for_declared_shapes_no_runtime(tmp_path, sample):
    script = """
        import sys
        import gpuarrays as ga

        x, onnx = ga.open(sys.argv[1], device="cuda")[0][:64, :80], ga.interop.onnx
        print(onnx.map_windows(onnx.Model(sys.argv[2]), x).shape)
        print({"onnxruntime", "cupy"} & set(sys.modules))
        print(onnx.map_dense(onnx.Model(sys.argv[3]), x, 16).shape)
    """
    paths = sample, encoder(tmp_path), convolution(tmp_path)
    printed = clusters.attempt_script(script, clusters.environment("none", tmp_path), *paths)
    assert printed.stdout.splitlines() == ["(8, 10, 5)", "set()", "(64, 80, 2)"], printed.stderr


@any_provider
def test_real_workers_load_one_session_each(device, tmp_path):
    def count_sessions():
        import onnxruntime

        make = onnxruntime.InferenceSession
        onnxruntime.made = made = []
        onnxruntime.InferenceSession = lambda *a, **k: made.append(make(*a, **k)) or made[-1]

    def report():
        import onnxruntime

        return [session.get_providers()[0] for session in onnxruntime.made]

    image, model = pixels(96, 128, 3), Model(convolution(tmp_path), batch_size=2, **EXACT)
    options = {"n_workers": 1, "threads_per_worker": 3, "dashboard_address": None}
    with ga.cluster(device=device.device, **options) as client:
        client.run(count_sessions)
        x = level(device, tmp_path, image, 32)
        for form in (x, x.persist()):
            close(device.host(map_dense(model, form, 18, overlap=2)), correlated(image))
        expected = providers.CUDA if device.device == "cuda" and HAS_CUDA else providers.CPU
        assert [*client.run(report).values()] == [[expected]]


def test_a_workers_fallback_reaches_the_client(tmp_path, sample):
    def pretend():
        import onnxruntime

        from gpuarrays.interop.onnx import stage

        onnxruntime.get_available_providers = lambda: ["CPUExecutionProvider"]
        stage.gpu_of = lambda array: 0

    model = Model(encoder(tmp_path))
    with ga.cluster(device="cpu", n_workers=1, dashboard_address=None) as client:
        client.run(pretend)
        with pytest.warns(FallbackWarning, match="no CUDA provider") as caught:  # noqa: PT031
            map_windows(model, ga.open(sample, device="cpu")[0])[0, 0].compute()
            clusters.until(lambda: len(caught))
        with dask.config.set({"gpuarrays.fallback.provider": "raise"}):
            lazy = map_windows(model, ga.open(sample)[0])  # Which tells the workers the settings.
            with pytest.raises(FallbackError, match="worker"):
                lazy[0, 1].compute()


def delay():
    """Keeps the current stream busy for some tens of milliseconds."""
    import cupy

    source = """extern "C" __global__ void delay() {
      for (long long start = clock64(); clock64() - start < 40000000;) {}
    }"""
    cupy.RawKernel(source, "delay")((1,), (1,), ())


def slow_model(folder, columns):
    """The identity, by products that take milliseconds."""
    body = " ".join(f"t{n + 1} = MatMul(t{n}, w)" for n in range(12))
    signature = f"(float[N, 2048] t0) => (float[N, {columns}] t12)"
    path = save(folder / "slow.onnx", signature, body, {"w": np.eye(2048, dtype="f4")})
    return Model(path, batch_size=2048, **EXACT)


@pytest.mark.gpu
@needs_cuda_provider
@pytest.mark.parametrize("columns", ["2048", "K"])
@pytest.mark.parametrize("own_streams", [False, True])
def test_streams_are_ordered_both_ways_under_load(tmp_path, columns, own_streams):
    import cupy

    model = slow_model(tmp_path, columns)

    def work(number):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else cupy.cuda.Stream.null:
            batch, scratch = cupy.zeros((2048, 2048), "f4"), cupy.empty((2048, 2048), "f4")
            delay()
            batch.fill(number)
            scratch.fill(-1)
            del scratch  # The output may get this memory while the fill is still queued.
            result = model(batch)
        with cupy.cuda.Stream(non_blocking=True):
            return result, [float(result.min()), float(result.max())]

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(work, range(1, 17)))
    for number, (result, at_once) in enumerate(outcomes, 1):
        assert at_once == [float(result.min()), float(result.max())] == [number, number]


@pytest.mark.gpu
@needs_cuda_provider
@pytest.mark.parametrize("size", ["16, 16", "H, W"])
def test_a_chain_makes_no_host_copy(tmp_path, monkeypatch, size):
    import cupy

    path = convolution(tmp_path, shape=f"N, 3, {size}", out=f"N, 2, {size}")
    first = Model(path, scale=1 / 255, **EXACT)
    chain = first.then(Model(unary(tmp_path, "Relu", "float[N, 2, H, W]")))
    image, places, run = pixels(70, 90, 3), [], ort.InferenceSession.run_with_iobinding

    def note(session, binding):
        run(session, binding)
        places.extend(value.device_name().lower() for value in binding.get_outputs())

    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", note)
    map_dense(chain, cupy.asarray(image), 16, overlap=2)  # Tries the shapes on the CPU.
    places.clear()
    monkeypatch.setattr("gpuarrays.runtime.arrays.to_host", failing("a host copy"))
    monkeypatch.setattr(ort.OrtValue, "numpy", failing("a host copy"))
    found = map_dense(chain, cupy.asarray(image), 16, overlap=2)
    assert set(places) == {"cuda"}
    close(found.get(), np.maximum(correlated(image / 255), 0))


@pytest.mark.gpu
@needs_cuda_provider
def test_the_default_precision(tmp_path):
    import cupy

    image = pixels(200, 200, 3)
    found = map_dense(
        Model(convolution(tmp_path), scale=1 / 255), cupy.asarray(image), 66, overlap=2
    )
    assert_allclose(found.get(), correlated(image / 255), atol=0.02)


@pytest.mark.gpu
@needs_cuda_provider
def test_an_operator_with_no_cuda_kernel_is_reported(tmp_path):
    import cupy

    model = Model(unary(tmp_path, "Det", "float[N, 2, 2]", "float[N]"))
    with pytest.warns(FallbackWarning, match="Det"):
        found = model(cupy.asarray([[[2, 0], [0, 3]], [[1, 2], [3, 4]]]))
    assert_allclose(found.get(), [6, -2], rtol=1e-5)


@pytest.mark.gpu
@needs_cuda_provider
def test_arithmetic_on_shapes_is_no_fallback(tmp_path):
    import cupy

    values = pixels(3, 4, 5)
    found = Model(flattening(tmp_path))(cupy.asarray(values))
    assert_array_equal(found.get(), values.reshape(3, 20))


@pytest.mark.gpu
@needs_cuda_provider
def test_the_cuda_providers_own_errors(tmp_path):
    import cupy

    path, batch = convolution(tmp_path), cupy.zeros((4, 2048, 2048, 3), "u1")
    with pytest.raises(ModelError, match="speed"):
        Model(path, provider_options={"speed": 11})(batch)
    with pytest.raises(DeviceMemoryError, match="batch_size"):
        Model(path, provider_options={"gpu_mem_limit": 8 << 20})(batch)
