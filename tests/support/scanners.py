"""Builds Philips, Leica and Akoya files from the layouts that have been published."""

import base64
import itertools

import numpy as np
import tifffile

from tests.support import files
from tests.support.omes import element

TILE = 64
JPEG_TILES = {"tile": (TILE, TILE), "compression": "jpeg"}
SCN_OLD, SCN_NEW = (f"http://www.leica-microsystems.com/scn/2010/{d}" for d in ("03/10", "10/01"))
PHOTOGRAPHS = {"label": files.picture(30, 40, seed=1), "macro": files.picture(25, 70, seed=2)}


def _writer(path):
    return tifffile.TiffWriter(path, bigtiff=True, ome=False, shaped=False)


def _attribute(name, value):
    return element("Attribute", value, Name=name)


def _objects(name, kind, members):
    objects = "".join(element("DataObject", member, ObjectType=kind) for member in members)
    return _attribute(name, element("Array", objects))


def _spacing(rows, columns):
    return _attribute("DICOM_PIXEL_SPACING", f"&quot;{rows:.6g}&quot; &quot;{columns:.6g}&quot;")


def philips(path, factors=(1, 2, 4, 8, 16), directories=False, edit=bytes, shapes=None):
    """Level 0 has 5 x 7 tiles, of which the second and the tenth were not scanned."""
    levels = [_spacing(f / 4400, f / 4400) for f in factors]
    scan = _attribute("PIM_DP_IMAGE_TYPE", "WSI") + _spacing(0.000226316, 0.000226891)
    scan += _objects("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", levels)
    images = [
        _attribute("PIM_DP_IMAGE_TYPE", f"{name.upper()}IMAGE")
        + _attribute("PIM_DP_IMAGE_DATA", base64.encodebytes(files.encode(pixels[::-1])).decode())
        for name, pixels in PHOTOGRAPHS.items()
    ]
    fields = _attribute("DICOM_MANUFACTURER", "PHILIPS") + _attribute("PIM_DP_UFS_BARCODE", "QUI=")
    fields += _objects("PIM_DP_SCANNED_IMAGES", "DPScannedImage", [images[0], scan, images[1]])
    root = element("DataObject", fields, ObjectType="DPUfsImport")
    text = edit(f'<?xml version="1.0" encoding="UTF-8" ?>\n{root}'.encode())
    with _writer(path) as tiff:
        for n, factor in enumerate(factors):
            tiles = files.cut(files.picture(300, 430)[::factor, ::factor], (TILE, TILE))
            shape = [-(-size // (factor * TILE)) * TILE for size in (300, 430)]
            if shapes and n in shapes:
                shape = shapes[n]
                tiles = files.cut(files.picture(*shape), (TILE, TILE))
            if n == 0:
                tiles[1] = tiles[9] = None
            about = {"description": f"level={n}" if n else text, "software": "Philips DP v1.0"}
            size = {"shape": (*shape, 3), "dtype": "u1", "subfiletype": int(n > 0)}
            tiff.write(iter(tiles), **size, **about, **JPEG_TILES)
        for name, pixels in PHOTOGRAPHS.items() if directories else ():
            tiff.write(pixels, description=name.title(), subfiletype=1, compression="jpeg")
    return path


def leica(path, regions, namespace=SCN_NEW, edit=bytes, **options):
    """`regions` maps offsets in nanometres to pixels, "yxc" or "czyx", of 500 nm."""
    pages, glass = [], {"sizeX": 1_120_000, "sizeY": 400_000}

    def image(name, pixels, steps, **view):
        rgb = pixels.ndim == 3
        stack, dimensions = pixels[None, None] if rgb else pixels, []
        # The channels change fastest, so the order of the directories is not that of the axes.
        for (r, step), (z, c) in itertools.product(
            enumerate(steps), np.ndindex(stack.shape[1::-1])
        ):
            plane = stack[c, z, ::step, ::step]
            place = {"r": r, "ifd": len(pages)} | ({} if rgb else {"c": c, "z": z})
            size = {"sizeX": plane.shape[1], "sizeY": plane.shape[0]}
            dimensions.append(element("dimension", **size, **place))
            pages.append((plane, 1e7 * plane.shape[1] / view["sizeX"]))
        light = element("illuminationSource", "brightfield" if rgb else "fluorescence")
        settings = element("objectiveSettings", element("objective", 20))
        settings += element("illuminationSettings", element("numericalAperture", 0.4) + light)
        channels = [
            element("channel", index=c, name=f"filter {c}", rgb=f"#00{c}0ff")
            for c in range(0 if rgb else len(stack))
        ]
        parts = (
            element("creationDate", "2012-05-02T14:00:29.07Z"),
            element("device", model="Leica SCN400", version="1.5"),
            element("pixels", "".join(dimensions), sizeX=stack.shape[3], sizeY=stack.shape[2]),
            element("view", **view),
            element("scanSettings", settings + element("channelSettings", "".join(channels))),
        )
        return element("image", "".join(parts), name=name)

    images = [image("glass", PHOTOGRAPHS["macro"], (1, 4), **glass, offsetX=0, offsetY=0)]
    for n, ((x, y), pixels) in enumerate(regions.items()):
        height, width = pixels.shape[:2] if pixels.ndim == 3 else pixels.shape[2:]
        view = {"sizeX": 500 * width, "sizeY": 500 * height, "offsetX": x, "offsetY": y}
        images.append(image(f"region {n}", pixels, (1, 4), **view, spacingZ=800))
    if namespace == SCN_NEW:
        inner, old = element("barcode", base64.b64encode(b"S12-345").decode()), {}
    else:
        inner, old = "", {"barcode": "S12-345"}
    collection = element("collection", inner + "".join(images), **glass, **old)
    text = edit(f'<?xml version="1.0"?>{element("scn", collection, xmlns=namespace)}'.encode())
    with _writer(path) as tiff:
        for n, (plane, per_cm) in enumerate(pages):
            scale = {"resolution": (per_cm, per_cm), "resolutionunit": "centimeter"}
            tiff.write(plane, description=None if n else text, **(JPEG_TILES | scale | options))
    return path


def akoya(path, pixels, channels=({},), steps=(2, 4, 8), edit=bytes, compression="lzw"):
    """`pixels` has a plane, grey or RGB, for each channel's fields. Small levels are in strips."""

    def write(plane, kind, fields, step=1):
        fields = {"DescriptionVersion": 2, "ImageType": kind, "SlideID": "L\xe9a 7", **fields}
        fields |= {"Objective": "20x", "ScanProfile": element("root", element("Name", "profile"))}
        inner = "\r\n".join(element(name, value) for name, value in fields.items())
        root = element("PerkinElmer-QPI-ImageDescription", inner)
        tiff.write(
            plane,
            description=edit(f'<?xml version="1.0" encoding="utf-16"?>\r\n{root}'.encode()),
            software="PerkinElmer-QPI",
            subfiletype=int(kind != "FullResolution"),
            compression=compression if "Resolution" in kind else "lzw",
            resolution=(20_000 / step, 20_000 / step),
            resolutionunit="centimeter",
            **(
                {"tile": (TILE, TILE)}
                if "Resolution" in kind and step < 4
                else {"rowsperstrip": 16}
            ),
        )

    with _writer(path) as tiff:
        for plane, fields in zip(pixels, channels, strict=True):
            write(plane, "FullResolution", fields)
        write(akoya_thumbnail(pixels), "Thumbnail", {})
        for step, (plane, fields) in itertools.product(steps, zip(pixels, channels, strict=True)):
            write(plane[::step, ::step], "ReducedResolution", fields, step)
        write(PHOTOGRAPHS["macro"], "Overview", {})
        write(PHOTOGRAPHS["label"], "Label", {})
    return path


def akoya_thumbnail(pixels):
    """It has the proportions of a level."""
    return files.picture(pixels.shape[1] // 8, pixels.shape[2] // 8, seed=3)
