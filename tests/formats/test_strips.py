import io
import itertools
import random
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import gpuarrays as ga
from gpuarrays.errors import CorruptTileError, CorruptTileWarning, FormatError, GPUArraysError
from gpuarrays.formats import read_layout
from gpuarrays.formats.tiff import strips
from gpuarrays.model import DelegatedLevel
from gpuarrays.storage import host
from gpuarrays.storage.folder import LocalFiles
from tests.support import files
from tests.support.files import fresh, picture, write_tiff

DEFLATE = {259: [8]}


@pytest.fixture
def small(monkeypatch):
    """Strips count as huge from a few hundred bytes."""
    sizes = {"_HUGE_STREAM": 200, "_HUGE_PICTURE": 200, "_BAND_BYTES": 2000, "_STEP_BYTES": 5000}
    for name, size in sizes.items():
        monkeypatch.setattr(strips, name, size)


def layout_of(path):
    return read_layout(LocalFiles(host.identify(path)), 0)


def check(backend, path, expected):
    assert isinstance(layout_of(path).levels[0], DelegatedLevel)
    array = backend.open(path, chunks=(37, 64))[0]
    assert array.dtype == expected.dtype
    np.testing.assert_array_equal(backend.host(array), expected)
    np.testing.assert_array_equal(backend.host(array[..., 1:-1, 1:]), expected[..., 1:-1, 1:])


def test_one_huge_strip_has_many_blocks(tmp_path, reader):
    pixels = np.tile(picture(300, 500), (10, 4, 1))
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "predictor": True}
    tifffile.imwrite(path := fresh(tmp_path), pixels, rowsperstrip=3000, **options)
    array = reader.open(path, chunks="2 MiB")[0]
    assert array.npartitions >= 8
    np.testing.assert_array_equal(reader.host(array), pixels)


@pytest.mark.slow
def test_a_strip_over_2_gib(tmp_path):
    width, band = 1 << 16, np.arange(1 << 24, dtype=np.uint32) // 100_000
    data = band.astype(np.uint8).tobytes()
    # After a full flush, deflate's blocks can be repeated.
    encoder, checksum = zlib.compressobj(wbits=-15), 1
    block = encoder.compress(data) + encoder.flush(zlib.Z_FULL_FLUSH)
    for _ in range(130):
        checksum = zlib.adler32(data, checksum)
    stream = b"\x78\x9c" + block * 130 + encoder.flush() + checksum.to_bytes(4)
    path = write_tiff(fresh(tmp_path), [stream], (130 * 256, width), 130 * 256, tags=DEFLATE)
    array = ga.open(path, device="cpu")[0]
    tracemalloc.start()
    last = array[-256:].compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last.tobytes() == data
    assert peak < 256 << 20


@pytest.mark.usefixtures("small")
class TestBands:
    @pytest.mark.parametrize("codec", ["zlib", "lzw", "zstd", "packbits", "lzma", "png"])
    def test_codecs(self, tmp_path, reader, codec):
        pixels = picture(101, 90)
        tifffile.imwrite(path := fresh(tmp_path), pixels, compression=codec, rowsperstrip=60)
        check(reader, path, pixels)

    @pytest.mark.parametrize("order", "<>")
    @pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f2", "f4", "f8", "c8"])
    def test_types_predictors_planes_and_pages(self, tmp_path, device, dtype, order):
        predictors = (False,) if dtype == "c8" else (False, True)
        for predictor, planar in itertools.product(predictors, ("contig", "separate")):
            pixels = (picture(100, 70).reshape(2, 50, 70, 3) * 37.3).astype("i8").astype(dtype)
            pixels = np.moveaxis(pixels, -1, 1) if planar == "separate" else pixels
            tifffile.imwrite(
                path := fresh(tmp_path),
                pixels,
                photometric="rgb",
                planarconfig=planar,
                byteorder=order,
                compression="lzw",
                predictor=predictor,
                rowsperstrip=29,
            )
            check(device, path, pixels)

    def test_floats_with_the_integer_predictor(self, tmp_path, device):
        pixels = picture(50, 70, 1) * np.float32(1.1)
        stream = zlib.compress(np.diff(pixels.view("u4"), prepend=np.uint32(0)).tobytes())
        tags = DEFLATE | {258: [32], 317: [2], 339: [3]}
        check(device, write_tiff(fresh(tmp_path), [stream], (50, 70), 50, tags=tags), pixels)

    @pytest.mark.parametrize("codec", [1, 8])
    @pytest.mark.parametrize("bits", [1, 4, 12])
    def test_packed_samples(self, tmp_path, device, bits, codec):
        values = np.random.default_rng(0).integers(0, 1 << bits, (90, 131))
        digits = values[..., None] >> np.arange(bits)[::-1] & 1
        data = np.packbits(digits.reshape(90, -1).astype(bool), axis=1).tobytes()
        stream = zlib.compress(data) if codec == 8 else data
        tags = {258: [bits], 259: [codec]}
        path = write_tiff(fresh(tmp_path), [stream], values.shape, 90, tags=tags)
        check(device, path, values.astype({1: bool, 4: "u1", 12: "u2"}[bits]))

    @pytest.mark.parametrize("codec", ["zlib", "lzw", "png"])
    def test_at_a_url(self, tmp_path, web, codec):
        pixels = picture(101, 90)
        tifffile.imwrite(path := fresh(tmp_path), pixels, compression=codec)
        array = ga.open(f"{web.url}/{path.name}", device="cpu", chunks=50)[0]
        np.testing.assert_array_equal(array.compute(), pixels)

    def test_fax(self, tmp_path, device):
        pixels = picture(90, 131, 1) > 100
        Image.fromarray(pixels).save(path := fresh(tmp_path), compression="group4")
        check(device, path, tifffile.imread(path))

    @pytest.mark.parametrize("options", [{"subsampling": 2}, {"progressive": True}])
    @pytest.mark.parametrize("samples", [1, 3])
    def test_jpeg(self, tmp_path, reader, samples, options):
        stream = files.encode(pixels := picture(101, 90, samples), **options)
        padded = stream[:-2] + bytes(40) + stream[-2:]
        path = write_tiff(fresh(tmp_path), [padded], pixels.shape, 101, files.RGB)
        check(reader, path, files.decode(stream))

    def test_jpeg_of_unmarked_rgb_with_tables_apart(self, tmp_path, device):
        stream = files.encode(pixels := picture(101, 90), keep_rgb=True)
        bare = files.without(stream, files.APP0, files.APP14, files.DQT, files.DHT)
        bare, tables = files.with_component_ids(bare, [0, 1, 2]), files.tables_of(stream)
        path = write_tiff(fresh(tmp_path), [bare], pixels.shape, 101, files.RGB, tables)
        check(device, path, files.decode(stream))

    @pytest.mark.parametrize("samples", [3, 4])
    def test_damaged_jpeg(self, tmp_path, samples):
        buffer, mode = io.BytesIO(), {3: "RGB", 4: "CMYK"}[samples]
        Image.fromarray(picture(101, 90)).convert(mode).save(buffer, "JPEG")
        stream, kind = buffer.getvalue(), files.YCBCR if samples == 3 else 5
        for broken in (stream[:-900], stream[:-900] + bytes(9000) + stream[-2:]):
            path = write_tiff(fresh(tmp_path), [broken], (101, 90, samples), 101, kind)
            with pytest.raises(CorruptTileError, match="JPEG"):
                ga.open(path, device="cpu")[0][:5].compute()

    def test_absent_padded_and_damaged_strips(self, tmp_path, reader):
        pixels = picture(200, 90)
        streams = [zlib.compress(part) for part in files.cut(pixels, (56, 90))]
        streams[1], streams[2] = b"", streams[2][:-1] + bytes([streams[2][-1] ^ 1])
        path = write_tiff(fresh(tmp_path), streams, pixels.shape, 56, files.RGB, tags=DEFLATE)
        with pytest.raises(CorruptTileError, match=rf"{path.name}, level 0.*incorrect data check"):
            reader.open(path)[0][112:113].compute()
        pixels[56:168] = 255
        with pytest.warns(CorruptTileWarning):
            filled = reader.host(reader.open(path, on_error="fill")[0])
        np.testing.assert_array_equal(filled, pixels)

    def test_pages_in_several_files(self, tmp_path, device):
        pixels, paths = picture(120, 90, 1).reshape(2, 60, 90), [fresh(tmp_path) for _ in "ab"]
        planes = "".join(
            f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
            f'<UUID FileName="{path.name}">urn:uuid:{z}</UUID></TiffData>'
            for z, path in enumerate(paths)
        )
        for z, path in enumerate(paths):
            xml = (
                f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels '
                'DimensionOrder="XYZCT" Type="uint8" SizeX="90" SizeY="60" SizeZ="2" SizeC="1" '
                f'SizeT="1">{planes}</Pixels></Image></OME>'
            )
            tifffile.imwrite(path, pixels[z], compression="zstd", description=xml, metadata=None)
        check(device, paths[0], pixels)
        assert str(paths[1]) in {file.path for file in layout_of(paths[0]).files}

    def test_strips_that_were_dropped_are_decoded_again(self, tmp_path, device, monkeypatch):
        monkeypatch.setattr(strips, "_KEPT_BYTES", 0)
        pixels = picture(1200, 90, 1).reshape(20, 60, 90)
        tifffile.imwrite(path := fresh(tmp_path), pixels, compression="zstd")
        check(device, path, pixels)

    def test_fuzz(self, tmp_path):
        rng, pixels, refused = random.Random(0), picture(40, 30), 0
        for codec in ("zlib", "lzw", "jpeg", "png"):
            tifffile.imwrite(path := fresh(tmp_path), pixels, compression=codec, metadata=None)
            for _ in range(40):
                data = bytearray(path.read_bytes())
                data[rng.randrange(min(400, len(data)))] = rng.choice(
                    [0, 1, 255, rng.randrange(256)]
                )
                (broken := fresh(tmp_path)).write_bytes(data)
                try:
                    ga.open(broken, device="cpu").read_region((0, 0), (8, 8))
                except GPUArraysError:
                    refused += 1
        assert refused


@pytest.mark.parametrize("codec", [5, 7, 8, 34712, 50000])
def test_a_strip_that_cannot_be_so_large(tmp_path, codec):
    stream = imagecodecs.lzw_encode(bytes(1000))
    path = write_tiff(fresh(tmp_path), [stream], (60_000, 60_000), 60_000, tags={259: [codec]})
    with pytest.raises(FormatError, match=r"over 2 GiB|cannot hold"):
        ga.open(path, device="cpu")
