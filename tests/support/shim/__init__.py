"""Runs the GPU route on the host: the real reader and kernel sources, on NumPy arrays."""

import ctypes
import functools
import subprocess
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gpuarrays.runtime.kernel import THREADS, Kernel
from gpuarrays.storage import host

SANITISERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g")

_one_launch = threading.Lock()


@functools.cache
def _compile(kernel, flags):
    source = f"""
        #include "{Path(__file__).with_name("cuda.h")}"
        {kernel.header}
        #include "{kernel.path}"
        extern "C" bool launch(unsigned across, unsigned down, const void* job, size_t size) {{
          return shim::launch({kernel.name}, across, down, job, size);
        }}"""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", *flags]
        command += ["-ffp-contract=off", f"-DSHIM_THREADS={THREADS}"]
        command += ["-Wl,-Bsymbolic"]  # Or the kernel adler32 is zlib's, once libvips is loaded.
        command += ["-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source.encode(), check=True)
        launch = ctypes.CDLL(library).launch
    launch.argtypes = [ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_size_t]
    launch.restype = ctypes.c_bool
    return launch


def install(monkeypatch, flags=()):
    """Make ``device="cuda"`` work without a GPU."""

    def launch(kernel, grid, struct):
        across, down = (*grid, 1)[:2]
        assert 0 < across < 2**31
        assert 0 < down < 2**16
        with _one_launch:
            assert _compile(kernel, flags)(across, down, struct.ctypes.data, struct.nbytes)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(Kernel, "launch", launch)
    monkeypatch.setattr(Kernel, "takes", staticmethod(lambda block: True))
    for name, stand_in in {
        "codecs.blosc.side_stream": nullcontext,
        "codecs.encode.side_stream": nullcontext,
        "codecs.jpeg.encode.device.side_stream": nullcontext,
        "graph.masks.to_device": lambda array, device: array,
        "graph.raster.module_for": lambda device: np,
        "reader.regions.module_for": lambda device: np,
        "reader.execute.module_for": lambda device: np,
        "reader.execute.side_stream": nullcontext,
        "reader.patches.side_stream": nullcontext,
        "slide.loader.cutter.module_for": lambda device: np,
        "slide.thumbnail.current_gpu": lambda: SimpleNamespace(use=None),
        "storage.device.gather_runs": host.read_runs,
        "storage.device.pread_runs": lambda reads, out=None, *, direct: host.read_runs(reads, out),
        "storage.gds.has_kvikio": lambda: True,
        "storage.gds.why_off": lambda path=None: "this is the host shim",
    }.items():
        monkeypatch.setattr(f"gpuarrays.{name}", stand_in)
