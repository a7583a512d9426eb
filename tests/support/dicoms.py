"""Builds the DICOM whole-slide files that tests read."""

import itertools
import struct
from functools import partial

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, encapsulate_extended
from pydicom.pixels.encoders import RLELosslessEncoder

from tests.support.files import cut, decode, encode, paste

SERIES = "1.2.826.0.1.3680043.8.498.1"
JPEG = uid.JPEGBaseline8Bit
JPEG_XL = uid.UID("1.2.840.10008.1.2.4.110")
ENCAPSULATED_RAW = uid.UID("1.2.840.10008.1.2.1.98")
NATIVE = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian)
TILE = (32, 48)

_numbers = itertools.count(1)


def rle(frame):
    samples, bits = (*frame.shape, 1)[2], 8 * frame.itemsize
    return RLELosslessEncoder.encode(
        frame,
        encoding_plugin="pydicom",
        rows=frame.shape[0],
        columns=frame.shape[1],
        number_of_frames=1,
        samples_per_pixel=samples,
        planar_configuration=0,
        bits_allocated=bits,
        bits_stored=bits,
        pixel_representation=int(frame.dtype.kind == "i"),
        photometric_interpretation="RGB" if samples == 3 else "MONOCHROME2",
    )


LOSSLESS = {
    uid.RLELossless: rle,
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True),
    uid.HTJ2KLossless: partial(imagecodecs.htj2k_encode, reversible=True),
    JPEG_XL: partial(imagecodecs.jpegxl_encode, lossless=True, effort=1),
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(
        frame, lossless=True, bitspersample=8 * frame.itemsize
    ),
    ENCAPSULATED_RAW: np.ndarray.tobytes,
}


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def optical_paths(*names):
    return [item(OpticalPathIdentifier=n, OpticalPathDescription=f"dye {n}") for n in names]


def shared(**measures):
    return [item(PixelMeasuresSequence=[item(**{"PixelSpacing": [0.0005, 0.00025]} | measures)])]


def at(top, left, z=0.0, path="1"):
    """The functional groups of one frame."""
    position = item(
        RowPositionInTotalImagePixelMatrix=top + 1,
        ColumnPositionInTotalImagePixelMatrix=left + 1,
        XOffsetInSlideCoordinateSystem=f"{top / 7:.8g}",
        YOffsetInSlideCoordinateSystem=f"{left / 8:.8g}",
        ZOffsetInSlideCoordinateSystem=f"{z:.8g}",
    )
    return item(
        PlanePositionSlideSequence=[position],
        OpticalPathIdentificationSequence=[item(OpticalPathIdentifier=path)],
    )


def corners(shape, tile=TILE):
    return list(itertools.product(range(0, shape[0], tile[0]), range(0, shape[1], tile[1])))


def through_jpeg(pixels, **options):
    """What a picture becomes when each of its tiles is compressed."""
    return paste([decode(encode(tile, **options)) for tile in cut(pixels, TILE)], pixels.shape)


def write(path, pixels, **options):
    """One picture, fully tiled."""
    return write_frames(path, cut(pixels, TILE), pixels.shape, **options)


def write_sparse(path, frames, places, size, **options):
    groups = [at(*place) for place in places]
    sparse = {"DimensionOrganizationType": "TILED_SPARSE", "TotalPixelMatrixFocalPlanes": None}
    return write_frames(
        path, frames, size, PerFrameFunctionalGroupsSequence=groups, **sparse | options
    )


def write_frames(
    path,
    frames,
    size,
    syntax=uid.ExplicitVRLittleEndian,
    flavour="VOLUME",
    compress=None,
    table="basic",
    fragments=1,
    delimited=False,
    **attributes,
):
    """An attribute that is None is left out. `delimited` sequences have no length."""
    first = frames[0]
    samples, bits = (*first.shape, 1)[2], 8 * first.itemsize
    colours = "YBR_FULL_422" if syntax == JPEG else "RGB"
    attributes = {
        "ImageType": ["ORIGINAL", "PRIMARY", flavour, "NONE"],
        "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
        "SOPInstanceUID": f"{SERIES}.{next(_numbers)}",
        "Modality": "SM",
        "SeriesInstanceUID": SERIES,
        "DimensionOrganizationType": "TILED_FULL",
        "SamplesPerPixel": samples,
        "PhotometricInterpretation": colours if samples == 3 else "MONOCHROME2",
        "PlanarConfiguration": 0,
        "NumberOfFrames": len(frames),
        "Rows": first.shape[0],
        "Columns": first.shape[1],
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(first.dtype.kind == "i"),
        "TotalPixelMatrixRows": size[0],
        "TotalPixelMatrixColumns": size[1],
        "TotalPixelMatrixFocalPlanes": 1,
        "OpticalPathSequence": optical_paths("1"),
        "SharedFunctionalGroupsSequence": shared(),
    } | attributes
    dataset = item(**{name: value for name, value in attributes.items() if value is not None})
    if syntax not in NATIVE:
        streams = [*map(compress or LOSSLESS.get(syntax, encode), frames)]
        _encapsulate(dataset, [bytes(stream) for stream in streams], table, fragments)
    elif "PixelData" not in attributes:
        _store(dataset, np.stack(frames), syntax)
    for element in dataset.iterall() if delimited else ():
        if element.VR == "SQ":
            element.is_undefined_length = True
            for each in element.value:
                each.is_undefined_length_sequence_item = True
    dataset.file_meta = FileMetaDataset(item(TransferSyntaxUID=syntax))
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    dataset.file_meta.FileMetaInformationGroupLength = 0
    dataset.preamble = bytes(128)
    implicit, little = syntax == uid.ImplicitVRLittleEndian, syntax != uid.ExplicitVRBigEndian
    dataset.save_as(path, implicit_vr=implicit, little_endian=little, force_encoding=True)
    return path


def patch(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))


def tag(group, element):
    return struct.pack("<HH", group, element)


def _store(dataset, frames, syntax):
    frames = np.moveaxis(frames, 3, 1) if dataset.PlanarConfiguration else frames
    order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
    name, kind = {"f4": ("FloatPixelData", "OF"), "f8": ("DoubleFloatPixelData", "OD")}.get(
        frames.dtype.str[1:], ("PixelData", "OB" if frames.itemsize == 1 else "OW")
    )
    dataset.add_new(name, kind, frames.astype(frames.dtype.newbyteorder(order)).tobytes())


def _encapsulate(dataset, streams, table, fragments):
    if table == "extended":
        data, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = (
            encapsulate_extended(streams)
        )
    else:
        data = encapsulate(streams, fragments, has_bot=table == "basic")
    dataset.add_new("PixelData", "OB", data)
    dataset["PixelData"].is_undefined_length = True
