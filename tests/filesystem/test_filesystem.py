"""`gpuarrays.filesystem`, held against plain Python file I/O."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import gpuarrays as ga
import gpuarrays.filesystem as fs
from gpuarrays.errors import ArgumentError, HandleError, InvalidBufferError
from tests.support import files

SIZE = 5 * 16384 + 123
CONTENT = np.random.default_rng(0).bytes(SIZE)
edges = st.sampled_from([0, 1, 511, 4095, 4096, 4097, 8192, 16384, 65536]) | st.integers(0, SIZE)


def on_gpu(*names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


@pytest.fixture(
    params=[
        *("numpy", "host address", "bytearray", "torch"),
        *on_gpu("cupy", "device address", "torch on cuda"),
    ]
)
def make_buffer(request):
    """Makes a buffer holding given bytes, and a function that returns what it holds now."""
    kind = request.param

    def make(content):
        array = np.frombuffer(content, np.uint8).copy()
        if kind == "bytearray":
            data = bytearray(content)
            return data, lambda: bytes(data)
        if kind.startswith("torch"):
            tensor = torch.from_numpy(array).to("cuda" if "cuda" in kind else "cpu")
            return tensor, lambda: tensor.cpu().numpy().tobytes()
        if kind in ("cupy", "device address"):
            import cupy

            array = cupy.asarray(array)
            return array if kind == "cupy" else array.data.ptr, lambda: array.get().tobytes()
        return array if kind == "numpy" else array.ctypes.data, array.tobytes

    torch = pytest.importorskip("torch") if kind.startswith("torch") else None
    return make


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(CONTENT)
    return tmp_path / "data"


@contextmanager
def opened(path, how):
    """`how` is flags for `fs.open`, or extra flags for a descriptor to borrow."""
    if isinstance(how, str):
        with fs.open(path, how) as driver:
            yield driver
        return
    try:
        fd = os.open(path, os.O_RDWR | how)
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    with fs.CuFileDriver(fd) as driver:
        yield driver
    assert os.lseek(fd, 0, os.SEEK_CUR) == 0
    os.close(fd)


@pytest.mark.parametrize("how", ["r", "rp", "rn", "rnp", "rm", "r+", "a", 0, os.O_DIRECT])
@settings(max_examples=25)
@given(count=edges, file_offset=edges, buf_offset=edges)
@example(count=8192 + 5, file_offset=4096, buf_offset=0)
@example(count=65536, file_offset=65536, buf_offset=3)
@example(count=10, file_offset=SIZE, buf_offset=0)
@example(count=8192, file_offset=1 << 40, buf_offset=0)
def test_pread(path, make_buffer, how, count, file_offset, buf_offset):
    expected = bytearray(b"\xaa" * (buf_offset + count + 1))
    buffer, contents = make_buffer(expected)
    wanted = CONTENT[file_offset : file_offset + count]
    expected[buf_offset : buf_offset + len(wanted)] = wanted
    with opened(path, how) as driver:
        assert driver.pread(buffer, count, file_offset, buf_offset) == len(wanted)
    assert contents() == expected


@pytest.mark.parametrize("how", ["r+", "r+p", "an", "apn", 0, os.O_DIRECT])
@settings(max_examples=25)
@given(count=edges, file_offset=edges, buf_offset=edges)
@example(count=8192 + 5, file_offset=4096, buf_offset=0)
@example(count=20_000, file_offset=SIZE + 5000, buf_offset=1)
def test_pwrite(tmp_path, make_buffer, how, count, file_offset, buf_offset):
    ours, reference = files.fresh(tmp_path), files.fresh(tmp_path)
    data = np.random.default_rng(1).bytes(buf_offset + count + 1)
    buffer, contents = make_buffer(data)
    ours.write_bytes(CONTENT)
    with reference.open("wb") as file:
        file.write(CONTENT)
        file.seek(file_offset)
        file.write(data[buf_offset : buf_offset + count])
    with opened(ours, how) as driver:
        assert driver.pwrite(buffer, count, file_offset, buf_offset) == count
    assert ours.read_bytes() == reference.read_bytes()
    assert contents() == data


@pytest.mark.parametrize("flags", ["w", "wp"])
def test_a_transfer_larger_than_the_staging_buffers(tmp_path, make_buffer, flags):
    data = np.random.default_rng(2).bytes((33 << 20) + 77)
    (source, _keep), (target, contents) = make_buffer(data), make_buffer(bytes(len(data) + 9))
    driver = fs.open(tmp_path / "new", flags)
    assert fs.pwrite(driver, source, len(data), 13) == len(data)
    assert fs.pread(fd=driver, buf=target, count=len(data) + 9, file_offset=13) == len(data)
    assert fs.close(driver) is True
    assert contents() == data + bytes(9)
    assert (tmp_path / "new").read_bytes() == bytes(13) + data


def test_offsets_count_bytes_whatever_the_dtype(device, path):
    buffer = device.xp.zeros((4, 5), "f4", order="F")
    with fs.open(file_path=str(path), flags="r") as driver:
        assert driver.pread(buffer, count=72, file_offset=3, buf_offset=8) == 72
    assert device.host(buffer).tobytes("F") == bytes(8) + CONTENT[3:75]


def test_a_buffer_whose_memory_is_a_temporary(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8))
    with fs.open(tmp_path / "new", "wb") as driver:
        driver.pwrite(image, 12_000_000, 0)
        first = np.zeros(9, "u1")
        driver.pread(ctypes.c_void_p(first.ctypes.data), 9, 0)
    assert (tmp_path / "new").read_bytes() == image.tobytes()
    assert first.tobytes() == image.tobytes()[:9]


def test_creating_and_truncating(path, tmp_path):
    fs.open(path, "a").close()
    assert path.stat().st_size == SIZE
    fs.open(path, "w").close()
    assert path.stat().st_size == 0
    with fs.open(tmp_path / "new", "a", mode=0o400) as driver:
        driver.pwrite(CONTENT, SIZE, 0)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o400
    assert (tmp_path / "new").read_bytes() == CONTENT


def test_closing_keeps_what_another_writer_added(path):
    with fs.open(path, "r+") as driver:
        driver.pwrite(b"ours", 4, 0)
        with path.open("ab") as other:
            other.write(b"theirs")
    assert path.read_bytes() == b"ours" + CONTENT[4:] + b"theirs"


def test_threads_write_neighbouring_bytes(device, tmp_path):
    data = device.xp.asarray(np.frombuffer(CONTENT, np.uint8))
    with fs.open(tmp_path / "new", "w") as driver, ThreadPoolExecutor(8) as pool:
        starts = range(0, SIZE, 5001)
        list(pool.map(lambda at: driver.pwrite(data, min(5001, SIZE - at), at, at), starts))
    assert (tmp_path / "new").read_bytes() == CONTENT


def test_a_deleted_file_stays_readable(device, path):
    buffer = device.xp.zeros(SIZE, "u1")
    with fs.open(path, "r") as driver:
        path.unlink()
        assert driver.pread(buffer, SIZE, 0) == SIZE
    assert device.host(buffer).tobytes() == CONTENT


def test_no_descriptor_is_left_open(device, path):
    def use():
        with fs.open(path, "r") as driver:
            driver.pread(device.xp.zeros(SIZE, "u1"), SIZE, 0)
        fs.open(path, "r+")
        return len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    assert use() >= use()


@pytest.mark.gpu
def test_queued_work_finishes_before_a_write(tmp_path):
    import cupy

    with cupy.cuda.Stream(non_blocking=True), fs.open(tmp_path / "new", "w") as driver:
        data = cupy.zeros(1 << 26, "u1")
        for _ in range(200):
            data += 1
        driver.pwrite(data, 100, 0)
    assert (tmp_path / "new").read_bytes() == bytes([200]) * 100


@pytest.mark.parametrize(
    "arguments",
    [(11, 0, 0), (10, 0, 1), (0, 0, 11), (-1, 0, 0), (1, -1, 0), (1, 0, -1), (1, 2**63, 0)],
)
def test_bad_bounds_raise(device, path, arguments):
    with fs.open(path, "r+") as driver:
        for transfer in (driver.pread, driver.pwrite):
            with pytest.raises(InvalidBufferError):
                transfer(device.xp.zeros(10, "u1"), *arguments)
    assert path.read_bytes() == CONTENT


@pytest.mark.gpu
def test_a_device_address_is_bounded_by_its_allocation(path):
    import cupy

    memory = cupy.cuda.Memory(4096)
    with fs.open(path, "r") as driver, pytest.raises(InvalidBufferError, match="4000 bytes"):
        driver.pread(memory.ptr + 96, 4001, 0)


def test_unusable_buffers_raise_what_cucim_raises(device, path):
    zeros = device.xp.zeros(20, "u1")
    unusable = [zeros[::2], zeros[::-1], b"immutable", np.zeros(9, object), np.float64(1)]
    with fs.open(path, "r") as driver:
        for buffer in (*unusable, "text", None, [0] * 9, 0, -8, True):
            with pytest.raises(RuntimeError):
                driver.pread(buffer, 4, 0)


def test_tensors_of_any_kind(path):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(8, dtype=torch.bfloat16, requires_grad=True)
    with fs.open(path, "r") as driver:
        assert driver.pread(tensor, 16, 0) == 16
        with pytest.raises(InvalidBufferError):
            driver.pread(tensor[::2], 2, 0)
    assert tensor.detach().view(torch.uint8).numpy().tobytes() == CONTENT[:16]


def test_closed_handles_and_wrong_modes_raise(path):
    driver = fs.open(path, "r")
    with pytest.raises(HandleError, match="not open for writing"):
        driver.pwrite(b"x", 1, 0)
    assert driver.close() is driver.close() is True
    with pytest.raises(HandleError, match="is closed"):
        driver.pread(bytearray(1), 1, 0)
    with path.open("ab") as file:
        driver = fs.CuFileDriver(file.fileno())
        with pytest.raises(HandleError, match="not open for reading"):
            driver.pread(bytearray(1), 1, 0)
        with pytest.raises(HandleError, match="O_APPEND"):
            driver.pwrite(b"x", 1, 0)
    with pytest.raises(HandleError):
        fs.CuFileDriver(-1)


@pytest.mark.parametrize("flags", ["", "x", "rx", "pr", "wm", "wq"])
def test_wrong_flags_touch_nothing(path, flags):
    with pytest.raises(ArgumentError):
        fs.open(path, flags)
    assert path.read_bytes() == CONTENT


def test_a_missing_file_is_also_the_value_error_that_cucim_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        fs.open(tmp_path / "absent", "r")
    assert isinstance(caught.value, ValueError)
    with pytest.raises(ga.errors.OpenError):
        fs.open(tmp_path, "r")


def test_a_file_system_that_refuses_direct_io(path, monkeypatch):
    plain_open = os.open

    def refusing(name, flags, *mode):
        if flags & os.O_DIRECT:
            raise OSError(22, "Invalid argument")
        return plain_open(name, flags, *mode)

    monkeypatch.setattr(os, "open", refusing)
    buffer = bytearray(SIZE)
    with fs.open(path, "r") as driver:
        assert driver.pread(buffer, SIZE, 0) == SIZE
    assert buffer == CONTENT


def test_discard_page_cache(path, tmp_path):
    assert fs.discard_page_cache(path) is True
    assert path.read_bytes() == CONTENT
    assert fs.discard_page_cache(tmp_path / "absent") is False


def test_gds_is_not_claimed_without_its_kernel_module(path):
    if os.path.exists("/proc/driver/nvidia-fs"):  # noqa: PTH110
        pytest.skip("this host has nvidia-fs")
    assert fs.is_gds_available() is False
