"""What importing costs, and that names which wait for their first use behave as any others."""

import ast
import importlib
import inspect
import os

import pytest

import gpuarrays as ga
from tests.support.clusters import run_script

NEVER = {"distributed", "matplotlib", "pandas", "pydicom", "xarray", "zarr"}
ARRAYS = {"cupy", "dask.array", "scipy"}
"""dask.array imports the other two."""
FILES = {"fsspec", "imagecodecs", "numpy", "tifffile"}
LATER = {
    "fsspec",
    "gpuarrays.ndimage.line",
    "gpuarrays.slide.preview.display",
    "rich",
    "scipy.ndimage",
}
COMMAND = "from gpuarrays.cli import app; app({}, standalone_mode=False)"


def run(script, *arguments):
    return run_script(script, os.environ | {"CUDA_VISIBLE_DEVICES": ""}, *arguments)


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import gpuarrays as ga; dir(ga); hasattr(ga, 'x')", NEVER | ARRAYS | FILES | {"typer"}),
        (COMMAND.format("['convert', '--help']"), NEVER | ARRAYS | FILES),
        (COMMAND.format("['info', sys.argv[1]]"), NEVER | ARRAYS | {"fsspec", "rich"}),
        (
            "import gpuarrays as ga; ga.open(sys.argv[1])[0].blocks[0, 0, 0].compute()",
            (NEVER - {"distributed"}) | LATER,  # dask imports it to look for a client.
        ),
        (
            "import gpuarrays as ga, gpuarrays.slide.preview.picture as p; p.SECONDS = 120; "
            "ga.open(sys.argv[1])._repr_html_()",
            NEVER | {"gpuarrays.writing", "gpuarrays.viewer"},
        ),
        (
            "import os, gpuarrays as ga; os.environ['TERM'] = 'xterm'; "
            "import gpuarrays._util.progress as p; p._QUIET_SECONDS = 120; "
            "sys.stderr = open(os.openpty()[1], 'w'); ga.open(sys.argv[1]).thumbnail(8)",
            {"rich"},
        ),
        ("from gpuarrays import *", NEVER | {"anywidget", "napari", "torch"}),
    ],
    ids=["import", "help", "info", "block", "display", "quick call", "everything"],
)
def test_what_stays_unimported(sample, statement, absent):
    printed = run(f"import sys; {statement}; print(); print(*sys.modules)", sample)
    assert not absent & set(printed.splitlines()[-1].split())


@pytest.mark.parametrize("package", ["gpuarrays", "gpuarrays.ndimage", "gpuarrays.slide"])
def test_type_checkers_and_completion_see_the_same_names(package):
    module = importlib.import_module(package)
    (branch,) = (n for n in ast.parse(inspect.getsource(module)).body if isinstance(n, ast.If))
    homes = {alias.name: node.module for node in branch.body for alias in node.names}
    assert homes.keys() == set(module.__all__) <= set(dir(module))
    for name, home in homes.items():
        assert getattr(module, name) is getattr(importlib.import_module(home), name)


@pytest.mark.parametrize("name", ["nothing", "__wrapped__", "__main__", "a.b", ""])
def test_an_unknown_name(name):
    assert not hasattr(ga, name)


def test_the_defaults_are_in_dask_config():
    script = "import gpuarrays, dask; print(dask.config.get('gpuarrays.block-size.cpu'))"
    assert run(script) == "48 MiB\n"


def test_threads_may_be_the_first_to_use_names():
    script = """
        import sys, gpuarrays as ga
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(len(ga.__all__)) as pool:
            print(len(list(pool.map(lambda name: getattr(ga, name), ga.__all__))))
    """
    assert int(run(script)) == len(ga.__all__)


def package_of(folder, **modules):
    """A lazy package called `some`, with a log and two events for its modules to use."""
    modules["__init__"] = """
        import threading
        from gpuarrays._util.lazy import on_first_use
        log, first, second = [], threading.Event(), threading.Event()
        __getattr__, __dir__ = on_first_use(__name__, {})
    """
    (folder / "some").mkdir()
    for name, text in modules.items():
        (folder / "some" / f"{name}.py").write_text(inspect.cleandoc(text))
    return folder


def test_threads_import_in_turn(tmp_path):
    slow = "import some, time; some.log.append('('); time.sleep(0.2); some.log.append(')')"
    script = """
        import sys; sys.path.append(sys.argv[1])
        import some
        from concurrent.futures import ThreadPoolExecutor
        list(ThreadPoolExecutor(2).map(lambda name: getattr(some, name), "ab"))
        print(*some.log, sep="")
    """
    assert run(script, package_of(tmp_path, a=slow, b=slow)) == "()()\n"


def test_a_module_does_not_wait_for_a_thread_that_waits_for_it(tmp_path):
    modules = {
        "a": "import some; some.first.set(); some.second.wait(); import some.b",
        "b": "import some; some.second.set(); value = some.c.value",
        "c": "value = 7",
    }
    script = """
        import signal, sys, threading; sys.path.append(sys.argv[1])
        import some
        signal.alarm(60)
        threading.Thread(target=lambda: some.a).start()
        some.first.wait()
        import some.b
        print(some.b.value)
    """
    assert run(script, package_of(tmp_path, **modules)) == "7\n"


def test_completion_offers_the_adapters():
    script = "import gpuarrays as ga; print({'dali', 'onnx', 'torch'} <= {*dir(ga.interop)})"
    assert run(script) == "True\n"


def test_a_forked_child_may_be_the_first_to_use_names(sample):
    script = """
        import os, signal, sys, dask, gpuarrays as ga
        dask.compute(*[dask.delayed(os.getpid)() for _ in range(64)], scheduler="threads")
        if not os.fork():
            signal.alarm(60)
            print(ga.open(sys.argv[1])[2].compute().shape, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(script, sample) == "(256, 384, 3)\n"


def test_a_fresh_process_unpickles_a_graph(sample, tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    slide = ga.open(sample, device="cpu")
    total = ga.ndimage.gaussian_filter(slide[2], 1).sum()
    (tmp_path / "graph").write_bytes(cloudpickle.dumps((total, slide, ga.open)))
    script = """
        import pickle, sys
        total, slide, _ = pickle.load(open(sys.argv[1], "rb"))
        print(total.compute(), slide.mpp)
    """
    assert run(script, tmp_path / "graph") == f"{total.compute()} (0.5, 0.5)\n"


def test_zarr_loads_the_codec_without_the_rest():
    script = """
        import sys
        from gpuarrays.codecs.jpeg.zarr import JpegCodec
        print("dask.array" in sys.modules)
    """
    assert run(script) == "False\n"


@pytest.mark.parametrize("library", ["distributed", "cupy"])
def test_reading_while_another_thread_is_importing(sample, tmp_path, library):
    """dask imports distributed in its first `compute`. This one stops part of the way."""
    (tmp_path / f"{library}.py").write_text("from __main__ import meet; meet.wait(); meet.wait()")
    script = """
        import sys, threading, gpuarrays as ga
        from gpuarrays.runtime.memory import is_out_of_memory
        path, folder, library = sys.argv[1:]
        slide, meet = ga.open(path, device="cpu"), threading.Barrier(2)
        slide[0]
        sys.modules.pop(library, None)
        sys.path.insert(0, folder)
        threading.Thread(target=__import__, args=[library], daemon=True).start()
        meet.wait()
        print(ga.open(path, device="cpu").read_region((0, 0), (8, 9)).shape)
        print(slide.read_patches([(0, 0)], 8).shape, is_out_of_memory(ValueError()))
    """
    assert run(script, sample, tmp_path, library) == "(9, 8, 3)\n(1, 8, 8, 3) False\n"
