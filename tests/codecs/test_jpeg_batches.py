"""The host decodes many tiles in one call, with the pixels and the strictness of each alone."""

import errno
import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.bitstreams.jpeg import Header
from gpuarrays.codecs.jpeg import host, libtiff
from gpuarrays.errors import CorruptTileError
from tests.support import files
from tests.support.files import DHT, DQT, SAMPLINGS, SOF0, decode, encode, picture

SHAPE, TILE = (64, 160, 3), (32, 32)


@pytest.fixture(params=["libtiff", "no libtiff"])
def route(request, monkeypatch):
    if request.param == "no libtiff":
        monkeypatch.setattr(libtiff, "_library", lambda: "it is turned off")
        monkeypatch.setattr(libtiff, "frame_of", libtiff.frame_of.__wrapped__)
    return request.param


@pytest.fixture
def careful(monkeypatch):
    """The numbers of the tiles that were decoded one by one."""
    numbers, alone = [], host._Decoder.decode

    def note(self, data, number):
        numbers.append(number)
        return alone(self, data, number)

    monkeypatch.setattr(host._Decoder, "decode", note)
    return numbers


@pytest.fixture
def no_handles(monkeypatch):
    monkeypatch.setattr(libtiff, "_idle_handles", functools.cache(lambda frame: []))


def read(folder, streams, **options):
    path = files.write_tiff(files.fresh(folder), streams, SHAPE, TILE, **options)
    return ga.open(path, device="cpu")[0].compute(scheduler="sync")


def plain_streams():
    return [encode(part) for part in files.cut(picture(*SHAPE), TILE)]


@pytest.mark.parametrize("kind", [*SAMPLINGS, "rgb", "grey"])
def test_plain_tiles_go_together_where_they_can(route, careful, tmp_path, kind):
    options = {"rgb": {"keep_rgb": True}, "grey": {}}.get(kind, {"subsampling": kind})
    shape = (70, 150) if kind == "grey" else (70, 150, 3)
    path, pixels = files.jpeg_tiff(tmp_path / "plain.tif", shape, TILE, **options)
    assert_array_equal(ga.open(path, device="cpu")[0][3:, 5:].compute(), pixels[3:, 5:])
    assert len(careful) == (15 if route == "no libtiff" else 0)


@pytest.mark.parametrize("marker", [DQT, DHT])
def test_tables_after_a_scan_do_not_reach_the_next_tile(route, tmp_path, marker):
    streams = plain_streams()
    expected = files.paste([decode(stream) for stream in streams], SHAPE)
    other = files.split(encode(picture(32, 32, seed=1), quality=20, optimize=True))[0]
    shared = files.tables_of(streams[0])
    streams = [files.without(stream, DQT, DHT) for stream in streams]
    streams[1] = streams[1][:-2] + b"".join(s for s in other if s[1] == marker) + b"\xff\xd9"
    assert_array_equal(read(tmp_path, streams, tables=shared), expected)


def test_a_tile_does_not_borrow_a_table_that_it_lacks(route, tmp_path):
    streams = plain_streams()
    streams[2] = files.without(streams[2], DQT)
    with pytest.raises(CorruptTileError, match="tile 2 "):
        read(tmp_path, streams)


@pytest.mark.parametrize("size", [(33, 32), (32, 33), (4000, 4000), (16, 32), (32, 16)])
@pytest.mark.parametrize("second_frame", [False, True])
def test_a_frame_of_another_size_is_refused_and_stays_in_its_slot(size, second_frame):
    sound, odd = encode(picture(32, 32)), encode(np.zeros((*size, 3), np.uint8))
    if second_frame:
        frame = next(segment for segment in files.split(sound)[0] if segment[1] == SOF0)
        odd = odd[:2] + frame + odd[2:]
    frame, stack = libtiff.frame_of(Header.of(sound), b"", True), np.full((4, 32, 32, 3), 7, "u1")
    assert not libtiff.decode(frame, [sound, odd], stack[1:])
    assert (stack[[0, 3]] == 7).all()
    assert libtiff.decode(frame, [sound, sound], stack[1:])
    assert_array_equal(stack[1:3], [decode(sound)] * 2)


def test_only_damage_that_the_careful_route_misses_too_gets_through():
    rng, pixels, accepted = np.random.default_rng(0), picture(48, 48), 0
    sound = [encode(pixels, subsampling=s, restart_marker_blocks=n) for s in (0, 2) for n in (0, 2)]
    sound.append(encode(pixels, keep_rgb=True, quality=100))
    stack = np.empty((2, *pixels.shape), np.uint8)
    for n in range(1000):
        stream = bytearray(sound[n % len(sound)])
        stream[rng.integers(2, len(stream))] = rng.choice([0, 0xFF, rng.integers(256)])
        try:
            header = Header.of(stream := bytes(stream))
        except ValueError:
            continue
        frame, whole = libtiff.frame_of(header, b"", True), stream + b"\xff\xd9"
        if frame and frame[:3] == pixels.shape and libtiff.decode(frame, [whole] * 2, stack):
            alone = host.decode_alone(ga.model.Jpeg((b"",), ycbcr=True), stream, pixels.shape)
            assert_array_equal(stack, [alone] * 2)
            accepted += 1
    assert 100 < accepted < 900


def test_a_passing_lack_of_descriptors_slows_one_read_only(no_handles, careful, tmp_path):
    streams = plain_streams()
    expected = files.paste([decode(stream) for stream in streams], SHAPE)
    with mock.patch.object(os, "memfd_create", side_effect=OSError(errno.EMFILE, "none left")):
        assert_array_equal(read(tmp_path, streams), expected)
    assert len(careful) == len(streams)
    assert_array_equal(read(tmp_path, streams), expected)
    assert len(careful) == len(streams)


def test_threads_share_handles_but_neither_pixels_nor_complaints(no_handles, capfd):
    streams, count = plain_streams(), 8
    frame = libtiff.frame_of(Header.of(streams[0]), b"", True)
    together, turn = threading.Barrier(count), threading.Lock()

    def work(n):
        stack = np.empty((20, *TILE, 3), np.uint8)
        assert not libtiff.decode(frame, [streams[n], streams[n][:-40]], stack)
        assert libtiff.decode(frame, [streams[n]] * len(stack), stack)
        assert (stack == decode(streams[n])).all()

    def in_turn(n):
        together.wait(60)
        with turn:
            work(n)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(in_turn, range(count)))
        assert len(libtiff._idle_handles(frame)) == 1
        list(pool.map(work, [*range(count)] * 20))
    assert not capfd.readouterr().err


def test_a_missing_libtiff_is_logged_once_with_its_reason(monkeypatch, caplog, careful, tmp_path):
    assert libtiff.why_off() is None
    monkeypatch.setitem(libtiff._SIGNATURES, "TIFFOfTheFuture", (None,))
    monkeypatch.setattr(libtiff, "_load", libtiff._load.__wrapped__)
    monkeypatch.setattr(libtiff, "_library", functools.cache(libtiff._library.__wrapped__))
    monkeypatch.setattr(libtiff, "frame_of", libtiff.frame_of.__wrapped__)
    streams = plain_streams()
    expected = files.paste([decode(stream) for stream in streams], SHAPE)
    for _ in range(2):
        assert_array_equal(read(tmp_path, streams), expected)
    assert len(careful) == 2 * len(streams)
    assert "TIFFOfTheFuture" in libtiff.why_off()
    assert [libtiff.why_off() in message for message in caplog.messages] == [True]
