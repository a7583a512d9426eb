import bz2
import gc
import gzip
import itertools
import lzma
import multiprocessing
import os
import random
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import imagecodecs
import numpy as np
import pytest

from gpuarrays.errors import CorruptTileError, StorageError
from gpuarrays.formats import spool, streams
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.streams import Stream
from gpuarrays.storage import host
from gpuarrays.storage.folder import LocalFiles
from tests.support.files import fresh

ENCODERS = {
    "deflate": lambda data: zlib.compress(data, 1),
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "bzip2": lambda data: bz2.compress(data, 1),
    "lzw": imagecodecs.lzw_encode,
    "zstd": imagecodecs.zstd_encode,
    # Its encoder takes quadratic time over a long row.
    "packbits": lambda data: b"".join(
        imagecodecs.packbits_encode(data[at : at + 1024]) for at in range(0, len(data), 1024)
    ),
    "lzma": lambda data: lzma.compress(data, preset=0),
}
each_codec = pytest.mark.parametrize("codec", ENCODERS)


def content(size, seed=0):
    """Noise between long runs, so that the ratio varies along the stream."""
    values = np.random.default_rng(seed).integers(0, 16, size, np.uint8)
    values[np.arange(size) // 700_000 % 2 == 1] = 7
    return values.tobytes()


def stream_of(folder, stored, codec, size, files=LocalFiles, **options):
    path = fresh(folder, ".bin")
    path.write_bytes(b"header" + stored + b"trailer")
    key = host.identify(path)
    return Stream(files(key), key, 6, len(stored), codec, size, **options)


@pytest.fixture
def counting():
    """A kind of `Files` that counts the bytes read through it."""

    class Counting(LocalFiles):
        count = 0

        @contextmanager
        def open(self, file):
            with super().open(file) as source:

                class Source:
                    seek = source.seek

                    def read(self, count):
                        Counting.count += count
                        return source.read(count)

                yield Source()

    return Counting


@each_codec
def test_threads_read_any_range(tmp_path, codec):
    data, rng = content(3_500_000), random.Random(0)
    stream = stream_of(tmp_path, ENCODERS[codec](data), codec, len(data))
    spans = [sorted(rng.sample(range(len(data)), 2)) for _ in range(12)]
    spans += [(0, len(data)), (0, 1), (len(data) - 1, len(data)), (1 << 20, 2 << 20), (5, 5)]
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda span: stream.read(span[0], span[1] - span[0]), spans)
    for (start, stop), part in zip(spans, parts, strict=True):
        assert part.tobytes() == data[start:stop]
        assert part.flags.writeable


@pytest.mark.parametrize("codec", ["deflate", "gzip", "bzip2", "zstd"])
def test_members_follow_one_another(tmp_path, codec):
    data, cuts = content(2_500_000), [0, 10, 10, 1 << 20, 2_400_000, None]
    stored = b"".join(ENCODERS[codec](data[a:b]) for a, b in itertools.pairwise(cuts))
    stream = stream_of(tmp_path, stored + bytes(9 * (codec != "zstd")), codec, len(data))
    for start in (2_300_000, 1 << 20, 0):
        assert stream.read(start, len(data) - start).tobytes() == data[start:]


@pytest.mark.parametrize("codec", ["gzip", "lzw"])
def test_reading_backwards_costs_a_few_passes(tmp_path, codec, counting):
    data = content(24 << 20)
    stream = stream_of(tmp_path, ENCODERS[codec](data), codec, len(data), counting)
    assert counting.count == 0
    tracemalloc.start()
    for start in reversed(range(0, len(data), 1 << 20)):
        assert stream.read(start, 1 << 20).tobytes() == data[start : start + (1 << 20)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counting.count < 4 * stream.length
    assert peak < len(data) / 2


@each_codec
def test_wrong_sizes(tmp_path, codec):
    stored = ENCODERS[codec](data := content(50_000))
    with pytest.raises(CorruptTileError, match="inflates past 49999 bytes"):
        stream_of(tmp_path, stored, codec, 49_999).read(0, 1)
    with pytest.raises(CorruptTileError, match="inflates past 1000 bytes"):
        stream_of(tmp_path, stored, codec, 1000).read(0, 1)
    with pytest.raises(CorruptTileError, match="holds 50000 of 50001 bytes"):
        stream_of(tmp_path, stored, codec, 50_001).read(0, 1)
    with pytest.raises(CorruptTileError):
        stream_of(tmp_path, stored[:-5], codec, 50_000).read(0, 1)
    with pytest.raises(UnreadableError, match="too few"):
        stream_of(tmp_path, stored, codec, 1 << 45)
    padded = stream_of(tmp_path, stored, codec, 40_000, padding=20_000)
    assert padded.read(0, 40_000).tobytes() == data[:40_000]


def test_a_bomb_is_left_unread(tmp_path, counting):
    stream = stream_of(tmp_path, gzip.compress(bytes(1 << 20)) * 5000, "gzip", 100, counting)
    for _ in range(5):
        with pytest.raises(CorruptTileError, match="inflates past"):
            stream.read(0, 1)
    assert counting.count < stream.length / 100


@each_codec
def test_the_best_ratio_is_allowed(tmp_path, codec):
    stream = stream_of(tmp_path, ENCODERS[codec](bytes(20 << 20)), codec, 20 << 20)
    assert not stream.read(19 << 20, 1 << 20).any()


@each_codec
def test_damage_gives_an_error_or_passes_the_checksum(tmp_path, codec):
    data, rng, refused = content(3000), random.Random(1), 0
    for _ in range(150):
        stored = bytearray(ENCODERS[codec](data))
        stored[rng.randrange(len(stored))] ^= 1 << rng.randrange(8)
        try:
            start = stream_of(tmp_path, stored, codec, len(data)).read(0, 2000)
        except CorruptTileError:
            refused += 1
        else:
            assert start.tobytes() == data[:2000] or codec in ("lzw", "zstd", "packbits")
    assert refused


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_fork_and_its_parent_leave_each_other_alone(tmp_path, codec):
    data = content(2_500_000)
    held = [stream_of(tmp_path, ENCODERS[codec](data), codec, len(data))]
    held[0].read(0, 1)

    def child():
        assert held.pop().read(0, len(data)).tobytes() == data
        gc.collect()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert held[0].read(0, len(data)).tobytes() == data


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "zstd"])
def test_many_streams_share_a_descriptor_and_a_budget(tmp_path, codec, monkeypatch):
    monkeypatch.setattr(streams, "_OUTPUT", 1000)
    monkeypatch.setattr(streams, "_CHECKPOINTS_IN_PROCESS", 50)
    monkeypatch.setattr(streams, "_checkpoints", {})
    datas = [content(5000, seed) for seed in range(200)]
    many = [stream_of(tmp_path, ENCODERS[codec](data), codec, 5000) for data in datas]
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for start in (4000, 0):
        for stream, data in zip(many, datas, strict=True):
            assert stream.read(start, 1000).tobytes() == data[start : start + 1000]
    assert len(os.listdir("/proc/self/fd")) <= before + 1  # noqa: PTH208
    assert sum(streams._checkpoints.values()) <= 50
    del many, stream
    assert not streams._checkpoints


def test_temporary_space_is_given_back(tmp_path):
    stream = stream_of(tmp_path, imagecodecs.zstd_encode(content(8 << 20)), "zstd", 8 << 20)
    stream.read(0, 1)
    fd = spool._spool.get(spool._Spool).fd
    blocks = os.fstat(fd).st_blocks
    del stream
    assert (blocks - os.fstat(fd).st_blocks) * 512 >= 8 << 20


def test_a_full_disk_is_not_called_damage(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    stream = stream_of(tmp_path, bz2.compress(b"pixels"), "bzip2", 6)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        with pytest.raises(StorageError, match=r"No space left.*TMPDIR"):
            stream.read(0, 6)
    assert stream.read(0, 6).tobytes() == b"pixels"
