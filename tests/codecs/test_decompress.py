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


def blosc_frame(stream, size, block, flags=0x70, item=1):
    """All its blocks are the one stream, which by default is zlib's."""
    count = -(-size // block) if block else 0
    start, stream = 16 + 4 * count, struct.pack("<I", len(stream)) + stream
    header = struct.pack("<4B3I", 2, 1, flags, item, size, block, start + len(stream))
    return header + struct.pack("<I", start) * count + stream


def deflate_header(literals, distances, first_lengths):
    """A dynamic block whose code for lengths has the symbols 16 and 0, of one bit each."""
    fields = [(5, 3), (literals - 257, 5), (distances - 1, 5), (0, 4), (1 | 1 << 9, 12)]
    bits = "".join(f"{value:0{width}b}"[::-1] for value, width in fields) + first_lengths
    return b"\x78\x9c" + int(bits[::-1], 2).to_bytes(99, "little")


def zstd_frame(block):
    return ZSTD_MAGIC + b"\0\x50" + zstd_block(2, block, last=True)


IMPOSSIBLE = {
    "zlib": [
        deflate_header(257, 1, "1"),
        deflate_header(288, 1, "0"),
        deflate_header(257, 32, "0"),
    ],
    "gzip": [gzip.compress(TEXT) + b"garbage"],
    "zstd": [
        b"\x50\x2a\x4d\x18\xf8\xff\xff\xff",  # Skipping it would wrap round to itself.
        zstd_frame(b"\0\1\x54\x24\0\0\1"),  # A symbol past the last.
        zstd_frame(
            (0b0110 | 1 << 4 | 12 << 14).to_bytes(3, "little")
            + b"\x80\x10"
            + b"\1\0" * 3
            + b"\2\2\2\2\0"
        ),
        zstd_frame((0b0010 | 9 << 4 | 2 << 14).to_bytes(3, "little") + b"\xff\x11\0"),
    ],
    "lz4": [b"\0\0\0\0\x0f"],
    "blosc/zlib": [
        blosc_frame(b"", 4, 0, flags=2),
        blosc_frame(zlib.compress(bytes(128)), 385, 385, flags=0x60, item=3),
        blosc_frame(zlib.compress(b"a"), 5000, 1),
    ],
}


@pytest.mark.parametrize("codec", IMPOSSIBLE)
def test_impossible_fields(kernels, codec):
    for stream in IMPOSSIBLE[codec]:
        assert decoded(kernels, codec, stream) == [None]
        assert on_host(codec, stream, len(TEXT)) is None


def test_blosc_blocks_cannot_share_one_slow_stream(kernels):
    empty_blocks = b"\x02\x08\x20\x80\x00" * 15
    stream = b"\x78\x9c" + empty_blocks + zlib.compress(bytes(64))[2:]
    assert zlib.decompress(stream) == bytes(64)
    frame = blosc_frame(stream, 6400, 64)
    assert decoded(kernels, "blosc/zlib", frame, size=6400) == [None]
    assert on_host("blosc/zlib", frame, 6400) is None


@pytest.mark.parametrize("name", ["lz4", "zstd", "zlib"])
def test_the_host_reads_a_blosc_frame_of_many_blocks(name):
    data = np.resize(np.frombuffer(TEXT, "u1"), 4_300_001).tobytes()
    frame = by_blosc(data, name, block=256)
    assert len(data) > 64 * int.from_bytes(frame[8:12], "little")
    assert on_host(f"blosc/{name}", frame, len(data)) == data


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
