"""Builds slides whose tiles overlap, from the layouts published at openslide.org/formats.

Each builder returns the path to open and the scene that level 0 shows.
"""

import io
import itertools
import struct

import numpy as np
import tifffile
from PIL import Image

from tests.support.files import decode, encode, paste, picture

LABEL = encode(picture(40, 56, seed=5))
GLASS = (250, 240, 230)
PROFILE = b"not parsed by anything" * 8
_QUICK = {"metadata": None, "compression": "zlib", "compressionargs": {"level": 1}}


def halve(pixels):
    return np.asarray(Image.fromarray(pixels).reduce(2))


def photograph(grid, edge, overlap):
    """A scene, and the overlapping photographs of it side by side."""
    step = edge - overlap
    scene = picture(*(n * step + overlap for n in grid))
    corners = itertools.product(*(range(0, n * step, step) for n in grid))
    tiles = [scene[y : y + edge, x : x + edge] for y, x in corners]
    return scene, paste(tiles, [n * edge for n in grid])


def write_ini(path, groups):
    lines = []
    for group, fields in groups.items():
        lines += [f"[{group}]", *(f"{key} = {value}" for key, value in fields.items())]
    path.write_bytes("\r\n".join([*lines, ""]).encode("utf-8-sig"))


def mirax(folder, name="scan", overlap=10, absent=()):
    """Three levels of PNG images. `absent` lists the places of photographs that were not taken."""
    (inner := folder / name).mkdir()
    grid, edge, slide_id = (8, 12), 128, "0123456789abcdef0123456789abcdef"
    scene, sheet = photograph(grid, edge, overlap)
    data = [bytearray(f"01.02{slide_id}{n:03}".encode() + bytes(256)) for n in range(2)]

    def store(content, file):
        data[file] += content
        return len(data[file]) - len(content), len(content), file

    def png(pixels):
        Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", compress_level=1)
        return stream.getvalue()

    records = []
    for level in range(3):
        items = []
        for y, x in itertools.product(*(range(0, n, 1 << level) for n in grid)):
            if level or (y, x) not in absent:
                image = sheet[(y >> level) * edge :, (x >> level) * edge :][:edge, :edge]
                items.append((y * grid[1] + x, *store(png(image), min(level, 1))))
        records.append(items)
        sheet = halve(sheet)
    places = itertools.product(*map(range, grid))
    step = edge - overlap
    positions = (struct.pack("<Bii", p not in absent, p[1] * step, p[0] * step) for p in places)
    records += [[(0, 0, *store(content, 1))] for content in (b"".join(positions), LABEL)]

    start = f"01.02{slide_id}".encode()
    table = len(start) + 8
    pointers, pages = [], b""
    for items in records:
        pointers.append(at := table + 4 * len(records) + len(pages))
        values = [0, at + 8, len(items), 0, *itertools.chain(*items)]
        pages += struct.pack(f"<{len(values)}i", *values)
    roots = struct.pack("<7i", table, table + 4 * 3, *pointers)
    (inner / "Index.dat").write_bytes(start + roots + pages)
    for n, content in enumerate(data):
        (inner / f"Data{n:04}.dat").write_bytes(content)

    sections = {
        f"LAYER_0_LEVEL_{n}_SECTION": {
            "IMAGE_CONCAT_FACTOR": min(n, 1),
            "IMAGE_FORMAT": "PNG",
            "IMAGE_FILL_COLOR_BGR": int.from_bytes(bytes(GLASS), "little"),
            "DIGITIZER_WIDTH": edge,
            "DIGITIZER_HEIGHT": edge,
            **{f"OVERLAP_{axis}": overlap / 2**n for axis in "XY"},
            "MICROMETER_PER_PIXEL_X": 0.25 * 2**n,
            "MICROMETER_PER_PIXEL_Y": 0.26 * 2**n,
        }
        for n in range(3)
    }
    groups = {
        "GENERAL": {
            "SLIDE_VERSION": "01.03",
            "SLIDE_NAME": "Liver",
            "SLIDE_ID": slide_id,
            "IMAGENUMBER_X": grid[1],
            "IMAGENUMBER_Y": grid[0],
            "OBJECTIVE_MAGNIFICATION": 20,
            "CameraImageDivisionsPerSide": 1,
        },
        "HIERARCHICAL": {
            "INDEXFILE": "Index.dat",
            "HIER_COUNT": 1,
            "HIER_0_NAME": "Slide zoom level",
            "HIER_0_COUNT": 3,
            **{f"HIER_0_VAL_{n}_SECTION": section for n, section in enumerate(sections)},
            "NONHIER_COUNT": 2,
            "NONHIER_0_NAME": "VIMSLIDE_POSITION_BUFFER",
            "NONHIER_0_COUNT": 1,
            "NONHIER_0_VAL_0": "default",
            "NONHIER_1_NAME": "Scan data layer",
            "NONHIER_1_COUNT": 1,
            "NONHIER_1_VAL_0": "ScanDataLayer_SlideBarcode",
            "NONHIER_1_VAL_0_SECTION": "BARCODE",
        },
        "DATAFILE": {"FILE_COUNT": 2, "FILE_0": "Data0000.dat", "FILE_1": "Data0001.dat"},
        "NONHIERLAYER_0_SECTION": {"VIMSLIDE_POSITION_DATA_FORMAT_VERSION": 257},
        "BARCODE": {"BARCODE_IMAGE_TYPE": "JPEG"},
        **sections,
    }
    write_ini(inner / "Slidedat.ini", groups)
    (path := folder / f"{name}.mrxs").write_bytes(LABEL)
    return path, scene


def ventana(folder, overlap=10):
    (rows, columns), edge = (6, 8), 128
    scene, sheet = photograph((rows, columns), edge, overlap)

    def number(y, x):
        """Tiles are numbered from the bottom left, back and forth."""
        up = rows - 1 - y
        return 1 + up * columns + (columns - 1 - x if up % 2 else x)

    joints = "".join(
        f'<TileJointInfo FlagJoined="1" Confidence="90" Direction="{direction}" '
        f'Tile1="{number(y, x)}" Tile2="{number(y + down, x + across)}" '
        f'OverlapX="{overlap * across}" OverlapY="{overlap * -down}"/>'
        for y, x in itertools.product(range(rows), range(columns))
        for direction, down, across in (("RIGHT", 0, 1), ("UP", -1, 0))
        if y + down >= 0 and x + across < columns
    )
    stitching = (
        '<?xml version="1.0"?><EncodeInfo Ver="2"><SlideStitchInfo><ImageInfo AOIScanned="1" '
        f'Width="{edge}" Height="{edge}" NumRows="{rows}" NumCols="{columns}" Pos-X="0" Pos-Y="0">'
        f'{joints}</ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/>'
        "</AoiOrigin></EncodeInfo>"
    )
    scan = '<?xml version="1.0"?><Metadata><iScan Magnification="40" ScanRes="0.25"/></Metadata>'

    def xmp(text):
        return {"extratags": [(700, 1, len(text), text.encode(), True)]}

    with tifffile.TiffWriter(path := folder / "scan.bif", bigtiff=True) as tiff:
        tiff.write(decode(LABEL), description="Label Image", **xmp(scan), **_QUICK)
        for n in range(3):
            own = {} if n else {"iccprofile": PROFILE, **xmp(stitching)}
            description = f"level={n} mag={40 >> n} quality=95"
            tiff.write(sheet, tile=(edge, edge), description=description, **own, **_QUICK)
            sheet = halve(sheet)
    return path, scene


def trestle(folder, overlap=16):
    scene, sheet = photograph((6, 8), 128, overlap)
    overlaps = " ".join(str(overlap >> n) for n in (0, 0, 1, 1))
    description = f"Background Color=FAF0E6;Objective Power=10;OverlapsXY= {overlaps}"
    options = {"software": "MedScan v3.4", "resolution": (0.5, 0.5), **_QUICK}
    with tifffile.TiffWriter(path := folder / "scan.tif") as tiff:
        tiff.write(sheet, tile=(128, 128), description=description, **options)
        tiff.write(halve(sheet), tile=(64, 64), **options)
    path.with_suffix(".Full").write_bytes(LABEL)
    return path, scene


def vms(folder):
    """Two JPEG files side by side, and a map."""
    pixels = picture(640, 1024)
    parts = {"left.jpg": pixels[:, :512], "right.jpg": pixels[:, 512:]}
    for name, part in {**parts, "map.jpg": halve(halve(halve(pixels)))}.items():
        (folder / name).write_bytes(encode(part, subsampling=0, restart_marker_blocks=8))
    (folder / "macro.jpg").write_bytes(LABEL)
    fields = {
        "NoLayers": 1,
        "NoJpegColumns": 2,
        "NoJpegRows": 1,
        "ImageFile": "left.jpg",
        "ImageFile(1,0)": "right.jpg",
        "MapFile": "map.jpg",
        "MacroImage": "macro.jpg",
        "SourceLens": 40,
        "PhysicalWidth": 256_000,
        "PhysicalHeight": 160_000,
    }
    write_ini(path := folder / "scan.vms", {"Virtual Microscope Specimen": fields})
    return path, np.hstack([decode((folder / name).read_bytes()) for name in parts])


def vmu(folder):
    """Uncompressed 12-bit samples, in columns."""
    scene = picture(600, 640)
    for name, pixels in (("image.ngr", scene), ("map.ngr", halve(scene))):
        height, width, _ = pixels.shape
        columns = pixels.reshape(height, -1, 64, 3).swapaxes(0, 1).astype("<u2") << 4
        header = struct.pack("<2s2x3i8xi", b"GN", width, height, 64, 28)
        (folder / name).write_bytes(header + columns.astype("<u2").tobytes())
    fields = {
        "NoLayers": 1,
        "ImageFile": "image.ngr",
        "MapFile": "map.ngr",
        "BitsPerPixel": 36,
        "PixelOrder": "RGB",
    }
    write_ini(path := folder / "scan.vmu", {"Uncompressed Virtual Microscope Specimen": fields})
    return path, scene
