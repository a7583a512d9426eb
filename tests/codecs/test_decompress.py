"""The kernels for deflate, zstd, LZ4 and Blosc, on bare streams from the reference encoders."""

import gzip
import struct
import zlib

import imagecodecs
import numcodecs
import numpy as np
import pytest

from gpuarrays.codecs import decompress
from tests.support import mutate_lossless
from tests.support.streams import ENCODERS, by_blosc, by_zlib, on_device, on_host, samples

TEXT = samples(5000)["words"]
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def decoded(kernels, codec, *streams, size=None):
    return on_device(kernels.xp, codec, [*map(bytes, streams)], size or len(TEXT), guard=37)


def flipped(stream, at):
    stream = bytearray(stream)
    stream[at] ^= 1
    return bytes(stream)


@pytest.mark.parametrize("codec", ENCODERS)
@pytest.mark.parametrize(
    "size", [1, 13, 600, 20_011, pytest.param(300_000, marks=pytest.mark.slow)]
)
def test_every_level_on_every_kind_of_data(kernels, codec, size):
    for kind, data in samples(size).items():
        streams = [encode(data) for encode in ENCODERS[codec]]
        found = decoded(kernels, codec, *streams, size=size)
        assert [n for n, each in enumerate(found) if each != data] == [], kind
        assert [n for n, s in enumerate(streams) if on_host(codec, s, size) != data] == [], kind


@pytest.mark.parametrize("codec", ENCODERS)
def test_nothing_is_written_beyond_the_room(kernels, codec):
    for data in samples(3000).values():
        streams = [encode(data) for encode in ENCODERS[codec][::3]]
        for room in (1, 1500, 2999):
            assert decoded(kernels, codec, *streams, size=room) == [None] * len(streams)
        assert decoded(kernels, codec, *streams, size=3001) == [data] * len(streams)
        assert [on_host(codec, s, 1500) for s in streams] == [None] * len(streams)


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_stream_that_is_cut_anywhere_is_not_whole(kernels, codec):
    data = TEXT[:400]
    stream = bytes(ENCODERS[codec][-1](data))
    cuts = [stream[:length] for length in range(1, len(stream))]
    assert set(decoded(kernels, codec, *cuts, size=len(data))) == {None}
    assert [cut for cut in cuts if on_host(codec, cut, len(data)) is not None] == []


@pytest.mark.parametrize(
    ("codec", "stream", "places"),
    [
        ("zlib", zlib.compress(TEXT), [1, -4, -1]),
        ("gzip", gzip.compress(TEXT), [-8, -5, -4, -1]),
        ("zstd", numcodecs.Zstd(checksum=True).encode(TEXT), [5, -4, -1]),
        ("blosc/zlib", by_blosc(TEXT, "zlib"), [-1]),
    ],
    ids=["zlib", "gzip", "zstd", "blosc"],
)
def test_every_checksum_and_stated_size_is_checked(kernels, codec, stream, places):
    damaged = [flipped(stream, at) for at in places]
    assert decoded(kernels, codec, stream, *damaged) == [TEXT] + [None] * len(places)
    assert [on_host(codec, each, len(TEXT)) for each in damaged] == [None] * len(places)


def test_zstds_checksum_at_every_length(kernels):
    texts = [TEXT[:length] for length in range(1, 100)]
    assert decoded(kernels, "zstd", *map(numcodecs.Zstd(checksum=True).encode, texts)) == texts


def test_the_optional_fields_of_a_gzip_header(kernels):
    def member(flags):
        fields = {4: b"\3\0a\0c", 8: b"name\0", 16: b"comment\0"}
        header = b"\x1f\x8b\x08" + bytes([flags]) + bytes(6)
        header += b"".join(field for flag, field in fields.items() if flags & flag)
        header += struct.pack("<H", zlib.crc32(header) & 0xFFFF) * bool(flags & 2)
        return header + gzip.compress(TEXT)[10:]

    members = [member(flags) for flags in range(32)]
    assert [zlib.decompress(each, 31) for each in members] == [TEXT] * 32
    assert decoded(kernels, "gzip", *members) == [TEXT] * 32
    assert decoded(kernels, "gzip", flipped(member(2), 5), member(32)) == [None] * 2
    assert on_host("gzip", flipped(member(2), 5), len(TEXT)) is None


def test_several_zstd_frames_make_one_stream(kernels):
    first, second = (imagecodecs.zstd_encode(part) for part in (TEXT[:999], TEXT[999:]))
    skipped = b"\x53\x2a\x4d\x18\3\0\0\0abc"
    assert (
        decoded(kernels, "zstd", first + second, skipped + first + skipped + second) == [TEXT] * 2
    )


def zstd_block(kind, body, *, last=False, size=None):
    return ((size or len(body)) << 3 | kind << 1 | last).to_bytes(3, "little") + body


def test_what_zstds_encoder_rarely_writes(kernels):
    """Repeated literals, codes of one symbol, and a count of sequences that takes three bytes."""
    count = 0x7F00 + 5
    literals = (count << 4 | 0b1101).to_bytes(3, "little") + b"x"
    sequences = b"\xff\5\0" + bytes([0b01010100, 1, 0, 0]) + b"\1"
    blocks = zstd_block(0, b"ab") + zstd_block(2, literals + sequences, last=True)
    frame, expected = ZSTD_MAGIC + b"\0\x50" + blocks, b"ab" + b"x" * 4 * count
    assert imagecodecs.zstd_decode(frame, out=len(expected)) == expected
    assert decoded(kernels, "zstd", frame, size=len(expected)) == [expected]


def with_a_dictionary():
    stream = zlib.compressobj(zdict=TEXT[:99])
    return stream.compress(TEXT) + stream.flush()


@pytest.mark.parametrize(
    ("codec", "stream", "on_the_host"),
    [
        ("gzip", gzip.compress(TEXT[:99]) + gzip.compress(TEXT[99:]), TEXT),
        ("gzip", gzip.compress(TEXT) + bytes(9), TEXT),
        ("zlib", by_zlib(TEXT, flush_every=1), TEXT),
        ("zstd", imagecodecs.zstd_encode(b"") * 999 + imagecodecs.zstd_encode(TEXT), TEXT),
        ("blosc/lz4", by_blosc(TEXT, "zstd"), TEXT),
        ("zlib", with_a_dictionary(), None),
        ("zstd", ZSTD_MAGIC + b"\1\x50\7" + zstd_block(0, TEXT, last=True), None),
    ],
    ids=["members", "padding", "blocks", "frames", "other", "zlib dictionary", "zstd dictionary"],
)
def test_a_rare_stream_is_left_to_the_host(kernels, codec, stream, on_the_host):
    assert decoded(kernels, codec, stream) == [None]
    assert on_host(codec, stream, len(TEXT)) == on_the_host


def test_what_is_left_to_the_host_from_the_start():
    assert decompress.why_not_on_device("blosc/blosclz", 99) == "blosclz has no GPU decoder"
    assert "64 MiB" in decompress.why_not_on_device("zstd", 65 << 20)
    assert decompress.why_not_on_device("blosc/zstd", 1 << 30) is None
    assert on_host("blosc/blosclz", by_blosc(TEXT, "blosclz"), len(TEXT)) == TEXT


@pytest.mark.parametrize("codec", ENCODERS)
def test_mutated_streams(kernels, codec):
    assert mutate_lossless.run_streams(codec, 20, kernels.xp)["refused"] > 100


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ENCODERS)
def test_a_batch_that_fills_the_gpu_and_the_largest_stream(codec):
    import cupy

    encode, kinds = ENCODERS[codec][1 if len(ENCODERS[codec]) < 9 else 4], samples(200_000).values()
    streams = [bytes(encode(data)) for data in kinds]
    assert on_device(cupy, codec, streams * 200, 200_000) == [*kinds] * 200
    large = np.resize(np.frombuffer(b"".join(kinds), "u1"), 64 << 20).tobytes()
    assert on_device(cupy, codec, [bytes(encode(large))], len(large)) == [large]
