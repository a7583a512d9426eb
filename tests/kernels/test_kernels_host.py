"""What needs no device: arguments, source text, the plan of slices, and CUDA C through NVRTC."""

import os
import pickle
import re

import dask.array as da
import numpy as np
import pytest

from examples.oct.with_cuda import RESAMPLE
from gpuarrays.errors import ArgumentError, MissingFileError
from gpuarrays.kernels import CudaKernel, Length, OpenCLKernel, ReadOnly, ReadWrite, WriteOnly
from gpuarrays.kernels.grid import Grid, Pace
from tests.support import ROOT, clusters
from tests.support.user_kernels import (
    AXPY,
    AXPY_TAKES,
    DISAGREEMENTS,
    HALO,
    IMAGE,
    LANGUAGES,
    PLACES,
    PLACES_TAKES,
    WEIGHTS,
    compile_log,
)

cuda = LANGUAGES["cuda-numpy"]
X, Y = np.ones(4, "f4"), np.ones(4, "f4")
LAZY = da.from_array(IMAGE, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, Y), {}, r"expected 3 arguments \(x, y, a\), not 2"),
        ((X.astype("f8"), Y, 1), {}, r"x is declared ReadOnly\(float32\), .* holds float64"),
        ((X.astype(">f4"), Y, 1), {}, "holds >f4"),
        (([1.0], Y, 1), {}, "not list"),
        ((np.ma.array(X), Y, 1), {}, "not MaskedArray"),
        ((da.from_array(X), Y, 1), {}, "map_overlap takes lazy"),
        ((X.reshape(2, 2).T, Y, 1), {}, "x must be C-contiguous"),
        ((X, np.frombuffer(bytes(16), "f4"), 1), {}, "not writable"),
        ((X, X, 1), {}, "share memory"),
        *[((X, Y, a), {}, "a must be a number") for a in (1e39, 10**400, 1j, "1", None, X)],
        ((X, Y, 1), {"size": -1}, "size must be an integer"),
        ((X, Y, 1), {"size": "a"}, "not an integer parameter"),
        ((X, Y, 1), {"size": (1, 1, 1, 1)}, "one to three"),
        ((X, Y, 1), {"size": Length("y", 1)}, "no axis 1"),
        ((X, Y, 1), {"time_limit": 0}, "more than 0"),
        ((X, Y, 1), {"progress": True}, "must be a function"),
    ],
)
def test_wrong_arguments(arguments, options, message):
    with pytest.raises(ArgumentError, match=message):
        cuda.axpy().launch(*arguments, **options)


@pytest.mark.parametrize("value", [256, -1, 1.5, np.nan, np.inf, np.int64(300)])
def test_an_integer_is_neither_wrapped_nor_truncated(value):
    with pytest.raises(ArgumentError, match="a number that uint8 holds"):
        cuda(AXPY, "axpy", {"a": "u1"}, size=1).launch(value)


def test_a_length_must_fit_its_type():
    kernel = cuda(AXPY, "axpy", {"x": ReadOnly("f8"), "n": Length("x", dtype="i1")}, size="n")
    with pytest.raises(ArgumentError, match="int8 holds, not 128"):
        kernel.launch(np.ones(128))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": b"code;"}, "source must be"),
        ({"source": []}, "source must be"),
        ({"name": "a b"}, "name must be"),
        ({"parameters": [ReadOnly("f4")]}, "parameters must map"),
        ({"parameters": {"a": float}}, "must give its width"),
        ({"parameters": {"a": "int"}}, "must give its width"),
        ({"parameters": {"a": ReadOnly}}, "a must be"),
        ({"parameters": {"n": Length("x")}}, "names no array"),
        ({"macros": {"-O": 1}}, "name of a macro"),
        *[({"macros": {"A": v}}, "macro A") for v in ("1\n2", "1 \\", "/* ", np.inf, [1])],
        ({"options": "-O3"}, "list of strings"),
        ({"include_dirs": "absent"}, "not a folder"),
        ({"size": "n", "group": (8, 8)}, "differ in dimensions"),
        ({"group": 0}, "at least 1"),
    ],
)
def test_wrong_kernels(change, message):
    with pytest.raises(ArgumentError, match=message):
        CudaKernel(**{"source": AXPY, "name": "axpy", "parameters": AXPY_TAKES} | change)


def test_a_missing_file():
    with pytest.raises(MissingFileError, match=r"absent\.cu"):
        CudaKernel("absent.cu", "k", {})


@pytest.mark.parametrize(
    ("images", "change", "message"),
    [
        ((LAZY.astype("f4"),), {}, "holds float32"),
        ((LAZY[..., 0],), {"depth": 2}, "no axis 2"),
        ((LAZY, LAZY), {}, "2 images were given"),
        ((LAZY,), {"constants": None}, "a table goes in constants="),
        ((LAZY, WEIGHTS), {"constants": None}, "a table goes in constants="),
        ((LAZY, IMAGE.astype("f4")), {"constants": None}, "all lazy, or none"),
        ((LAZY,), {"constants": {"weights": da.from_array(WEIGHTS)}}, "weights is lazy"),
        ((LAZY,), {"constants": {"weights": [1.0]}}, "holds float64"),
        ((LAZY,), {"constants": {"h": 1}}, r"constants has \['h'\]"),
        ((LAZY,), {"mode": "constant", "cval": -1}, "cval=-1"),
        ((LAZY,), {"depth": 2, "channels": 1}, "last axis must be 0"),
    ],
)
def test_wrong_operations_fail_as_the_graph_is_built(images, change, message):
    with pytest.raises(ArgumentError, match=message):
        cuda.correlate().map_overlap(*images, **HALO | change)


def test_kernels_that_cannot_be_operations():
    with pytest.raises(ArgumentError, match="lacks the scalar a"):
        cuda.axpy().map_overlap(X, Y, depth=0)
    with pytest.raises(ArgumentError, match="needs a WriteOnly"):
        cuda.axpy().map_overlap(X, Y, depth=0, constants={"a": 1}, channels=2)
    with pytest.raises(ArgumentError, match="writes one array"):
        cuda(AXPY, "k", {"x": ReadWrite("f4"), "y": WriteOnly("f4")}, size=1).map_overlap(
            X, depth=0
        )
    with pytest.raises(ArgumentError, match="no size="):
        cuda(AXPY, "axpy", AXPY_TAKES).map_overlap(X, Y, depth=0)


def test_names_follow_all_that_changes_a_result():
    def name(kernel, a=1, depth=0):
        x = da.from_array(X)
        return kernel.map_overlap(x, x, depth=depth, constants={"a": a}).name

    names = [
        *(name(cuda.axpy(), **change) for change in ({}, {"a": 2}, {"depth": 1})),
        name(cuda(AXPY, "axpy", AXPY_TAKES, {"A": 1}, size="n")),
        name(cuda(AXPY, "axpy", AXPY_TAKES, size="n", group=2)),
        *(name(OpenCLKernel(AXPY, "axpy", AXPY_TAKES, size="n", device=n)) for n in (0, 1)),
    ]
    assert len(set(names)) == len(names)
    assert name(pickle.loads(pickle.dumps(cuda.axpy()))) == names[0]


def test_a_client_needs_neither_library(sample):
    script = """
        import pickle, sys
        sys.modules["pyopencl"] = sys.modules["cupy"] = None
        import numpy as np
        import gpuarrays as ga
        from gpuarrays.kernels import CudaKernel, OpenCLKernel, ReadOnly, ReadWrite

        for kind in (CudaKernel, OpenCLKernel):
            kernel = kind("code;", "k", {"x": ReadWrite("u1"), "t": ReadOnly("f8")}, size=1)
            image = ga.open(sys.argv[1])[2]
            result = kernel.map_overlap(image, depth=1, constants={"t": np.ones(3)})
            assert len(pickle.dumps(result)) < 8000
            try:
                result.compute()
            except ga.errors.GPUArraysError as error:
                print(result.name, type(error).__name__)
    """
    first, second = (clusters.run_script(script, os.environ, sample) for _ in range(2))
    assert first == second
    assert first.split()[1::2] == ["DeviceError", "MissingLibraryError"]


def slices_of(grid, limit, seconds_for, compute_units=4):
    slices = []

    def run(first, groups):
        slices.append((first, groups, seconds_for(first, groups)))
        return slices[-1][2]

    grid.run_in_slices(run, Pace(limit, None), compute_units)
    return slices


def test_slices_grow_to_half_the_limit_and_follow_the_cost():
    def seconds_for(first, groups):
        return sum(1e-3 * (1 + row / 1000) for row in range(first[1], first[1] + groups[1]))

    firsts, groups, seconds = zip(
        *slices_of(Grid((64, 5000), (8, 1)), 0.1, seconds_for), strict=True
    )
    assert [first[1] for first in firsts] == [0, *np.cumsum([rows for _, rows in groups])[:-1]]
    assert np.prod(groups, axis=1).sum() == 8 * 5000
    assert all(0.04 < each < 0.06 for each in seconds[7:-1])
    assert max(seconds) < 0.1


def test_slices_fill_the_device_even_if_the_limit_cannot_be_kept():
    slices = slices_of(Grid((1000,), (1,)), 0.1, lambda *_: 1.0, compute_units=100)
    assert [groups for _, groups, _ in slices] == [(100,)] * 10


@pytest.mark.parametrize("sliced", [False, True])
def test_cuda_sources_compile(sliced):
    manual = (ROOT / "docs/kernels.md").read_text()
    slope = {"image": ReadOnly("u1"), "out": WriteOnly("f4"), "h": "i4", "w": "i4", "gain": "f4"}
    many = """namespace own { template <class P> __global__ void __launch_bounds__(64)
      k(const P* __restrict__ a, float2* const b, volatile int* c, const void* d,
        bool e, size_t f) {
        *c = a[blockIdx.x] + b->x + e + f + gridDim.z + (d != nullptr);
      } }"""
    takes = {"a": ReadOnly("u2"), "b": ReadWrite("c8"), "c": WriteOnly("i4"), "d": ReadOnly("f2")}
    clashing = dict.fromkeys(["T", "n", "size", "value", "kind"], 3)
    for kernel in [
        RESAMPLE,
        cuda.correlate(),
        cuda(PLACES, "k", PLACES_TAKES),
        cuda(f'extern "C" {AXPY}', "axpy", AXPY_TAKES),
        cuda("KERNEL void k() {}", "k", {}),
        cuda(re.search(r'__global__.*?(?=""")', manual, re.S)[0], "slope", slope),
        cuda(many, "own::k<unsigned short>", takes | {"e": "?", "f": "u8"}, clashing),
    ]:
        assert compile_log(kernel, sliced) == ""


@pytest.mark.parametrize(("change", "message"), DISAGREEMENTS)
def test_nvrtc_holds_the_source_to_the_declarations(change, message):
    log = compile_log(cuda(AXPY, "axpy", AXPY_TAKES | change))
    assert re.search(message, log)
    assert "1 error detected" in log


def test_headers_are_pasted_as_the_preprocessor_would_read_them(tmp_path):
    texts = {
        "src/main.cu": '/*\n#include "broken.h"\n*/\n#if 0\n#include "once.h"\n'
        '#include "absent.h"\n#endif\n  #  include "once.h" // Twice.\n#include "once.h"\n'
        "#include <far.h>\n__global__ void k(int* x) { *x = once() + far() + NEXT + first; }",
        "src/broken.h": "*/ nonsense",
        "src/once.h": '\ufeff#pragma once\r\n#include "once.h"\r\n'
        "__device__ int once() { return 1; }",
        "lib/far.h": '#include "next.h"\n__device__ int far() { return 2; }',
        "lib/next.h": "#define NEXT 3",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    main, takes = str(tmp_path / "src/main.cu"), {"x": WriteOnly("i4")}
    whole = CudaKernel(["const int first = 0;", main], "k", takes, include_dirs=tmp_path / "lib")
    assert compile_log(whole) == ""
    assert str(tmp_path).encode() not in pickle.dumps(whole)
    log = compile_log(CudaKernel(main, "k", takes, include_dirs=[tmp_path / "lib"]))
    assert log.startswith('main.cu(11): error: identifier "first"')


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    "guard",
    [
        "#pragma once\n{}",
        "// A\n#ifndef H{n}\n#define H{n}\n{}#endif",
        "#if !defined(H{n})\n#define H{n} 1\n{}#endif /* H */\n",
    ],
)
def test_headers_that_all_include_each_other_are_pasted_once(tmp_path, guard):
    for n in range(30):
        lines = [*(f'#include "{other}.h"\n' for other in range(n)), f"struct s{n} {{}};\n"]
        write(tmp_path, {f"{n}.h": guard.format("".join(lines), n=n)})
    kernel = CudaKernel([tmp_path / "29.h", "__global__ void k() { s0(); s29(); }"], "k", {})
    assert kernel._program.text.count("struct") == 30
    assert "error" not in compile_log(kernel)


@pytest.mark.parametrize(
    "code",
    [
        '#if 0\n#include "guarded.h"\n#else\n#include "guarded.h"\n#endif',
        '#ifdef NO\n#include "outer.h"\n#endif\n#include "outer.h"',
        '#include "maybe.h"\n#include "guarded.h"',
        '#include "guarded.h"\n#undef N\n#undef GUARDED\n#include "guarded.h"',
        '#include "default.h"\n#undef N\n#include "default.h"',
        '#include "second.h"\n#include "second.h"',
    ],
)
def test_a_header_is_pasted_again_if_it_may_be_needed(tmp_path, code):
    headers = {
        "guarded.h": "#ifndef GUARDED\n#define GUARDED\n#define N 1\n#endif // GUARDED\n",
        "outer.h": '#ifndef OUTER\n#define OUTER\n#include "guarded.h"\n#endif',
        "maybe.h": '#ifndef MAYBE\n#define MAYBE\n#if 0\n#include "guarded.h"\n#endif\n#endif',
        "default.h": "#ifndef M\n#define M 1\n#endif\n#if 1\n#define N 1\n#endif",
        "second.h": "#ifndef SEEN\n#define SEEN\n#else\n#define N 1\n#endif",
    }
    write(tmp_path, headers)
    source = f"{code}\nstatic_assert(N == 1);\n__global__ void k() {{}}"
    assert compile_log(CudaKernel(source, "k", {}, include_dirs=tmp_path)) == ""


def test_lines_keep_their_numbers_after_a_branch_that_is_skipped(tmp_path):
    main = '#if 0\n#include "a.h"\n#elif 1 && \\\n 1 /*\n*/\nint a = b;\n#else\n#include "a.h"\n'
    write(tmp_path, {"a.h": "\n" * 50, "k.cu": main + "#endif // /*\n__global__ void k() { c; }"})
    log = compile_log(CudaKernel(tmp_path / "k.cu", "k", {}))
    assert re.findall(r"k\.cu\((\d+)\): error", log) == ["6", "10"]


def test_sources_that_cannot_be_used(tmp_path):
    (tmp_path / "wide.cu").write_text(AXPY, "utf-16")
    with pytest.raises(ArgumentError, match=r"wide\.cu .* UTF-16"):
        CudaKernel(tmp_path / "wide.cu", "k", {})
    write(tmp_path, {"table.h": "1,\n" * 100_000})
    with pytest.raises(ArgumentError, match=r"table\.h; .*options="):
        CudaKernel('#include "table.h"\n' * 100, "k", {}, include_dirs=tmp_path)


def test_paths_and_code_as_people_give_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path, {"try#2.cu": "__global__ void k() {}"})
    for source in ["~/try#2.cu", "#include <try#2.cu>", "\ufeff#include <try#2.cu>\r\n"]:
        assert compile_log(CudaKernel(source, "k", {}, include_dirs="~")) == ""


def test_a_log_that_counts_the_pasted_lines_gets_their_files(tmp_path):
    (tmp_path / "a.h").write_text("#pragma once\nint first;\n")
    (tmp_path / "b.cl").write_text('#include "a.h"\n\nint second;')
    program = OpenCLKernel(tmp_path / "b.cl", "k", {}, macros={"A": 1})._program
    lines = program.text.split("\n")
    log = " ".join(f"<kernel>:{lines.index(f'int {n};') + 1}:5" for n in ("first", "second"))
    assert str(program.does_not_build("a GPU", log)).endswith("a.h:2:5 b.cl:3:5")
