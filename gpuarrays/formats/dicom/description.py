"""What the attributes say about an image."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydicom.datadict import dictionary_VR, keyword_for_tag, tag_for_keyword
from pydicom.dataset import Dataset
from pydicom.valuerep import BYTES_VR

from gpuarrays.formats import text
from gpuarrays.formats.dicom import values
from gpuarrays.formats.dicom.instance import Instance
from gpuarrays.formats.dicom.mosaic import Mosaic
from gpuarrays.formats.dicom.placement import focal_spacing
from gpuarrays.model import Calibration, Channel, Description
from gpuarrays.model.layout import RGB_NAMES

_LONGEST_VALUE = 1 << 16
_MOST_PROPERTIES = 10_000
_DEEPEST = 16
_SCALE = "the rescaling of stored values to real ones"
_IN_PATIENT = "the position and orientation in the patient"
_UNREAD = {
    "RedPaletteColorLookupTableDescriptor": "the palette",
    "PaletteColorLookupTableSequence": "the palette",
    "VOILUTSequence": "the lookup table for display",
    **dict.fromkeys(("ModalityLUTSequence", "RealWorldValueMappingSequence"), _SCALE),
    "DoseGridScaling": _SCALE,
    **dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient"), _IN_PATIENT),
    **dict.fromkeys(("PlanePositionSequence", "PlaneOrientationSequence"), _IN_PATIENT),
    "IlluminationWaveLength": "the wavelengths of the channels",
}
_UPRIGHT = np.eye(2, 3)
_SQUARE = 1e-4
"""By how much the cosines of an orientation, which are rounded, may miss."""
_OVERLAY_GROUPS = range(0x6000, 0x6020, 2)


def describe(mosaic: Mosaic) -> Description:
    """From level 0."""
    first = mosaic.instances[0]
    listed = [
        path
        for instance in mosaic.instances
        for path in values.items(instance.dataset, "OpticalPathSequence")
    ]
    by_name = {values.string(path, "OpticalPathIdentifier"): path for path in reversed(listed)}
    paths = {name: by_name.get(name, Dataset()) for name in mosaic.paths}
    holders = (*paths.values(), *listed, first.dataset)
    profiles = (values.value_of(holder, "ICCProfile") for holder in holders)
    steps = {**dict(zip("yx", first.spacing, strict=False)), "z": _z_spacing(mosaic)}
    origins = _corner(first) | {"z": _z_origin(mosaic)}
    properties = itertools.chain(
        _properties(first.dataset.file_meta, "dicom"), _properties(first.dataset, "dicom")
    )
    return Description(
        calibrations={
            axis: Calibration.micrometres(
                *(float(f"{n:.12g}") for n in (step, origins.get(axis, 0)))
            )
            for axis, step in steps.items()
            if step
        },
        channels=_channels(mosaic, paths),
        properties=dict(itertools.islice(properties, _MOST_PROPERTIES)),
        icc_profile=next((each for each in profiles if each and isinstance(each, bytes)), None),
        discrete=mosaic.pixels.photometric == "PALETTE COLOR"
        or first.string("SegmentationType") in ("BINARY", "LABELMAP"),
    )


def _channels(mosaic: Mosaic, paths: dict[str, Dataset]) -> tuple[Channel, ...]:
    if len(paths) == 1 and mosaic.pixels.samples > 1:
        return tuple(map(Channel, RGB_NAMES)) if mosaic.pixels.rgb else ()
    # For each optical path, the instance that holds its first frame.
    _, firsts = np.unique(mosaic.plane // len(mosaic.heights), return_index=True)
    channels = tuple(
        Channel(
            name=values.string(path, "OpticalPathDescription") or name if len(paths) > 1 else None,
            window=_window(mosaic.instances[file]),
            inverted=mosaic.pixels.photometric == "MONOCHROME1",
        )
        for (name, path), file in zip(paths.items(), mosaic.file[firsts].tolist(), strict=True)
    )
    return () if channels == (Channel(),) else channels


def _window(instance: Instance) -> tuple[float, float] | None:
    """In stored values. The attributes count in rescaled ones."""
    centre, width = (
        instance.number("FrameVOILUTSequence", f"Window{n}") for n in ("Center", "Width")
    )
    slope, intercept = instance.rescale
    if centre is None or not width or min(width, slope) < 0:
        return None
    start, end = ((centre + side * width / 2 - intercept) / slope for side in (-1, 1))
    return (start, end) if math.isfinite(end - start) else None


def _z_spacing(mosaic: Mosaic) -> float | None:
    if (
        len(steps := np.diff(mosaic.heights)) == 0
        or not mosaic.instances[0].tiled
        or mosaic.is_uneven
    ):
        return None
    return focal_spacing(mosaic.instances[0]) or (float(steps.mean()) if mosaic.measured else None)


def _z_origin(mosaic: Mosaic) -> float:
    """Zero unless the heights of the focal planes bear out the step."""
    step = _z_spacing(mosaic)
    fits = step and mosaic.measured and np.allclose(np.diff(mosaic.heights), step, rtol=0.01)
    return float(mosaic.heights[0]) if fits else 0.0


def _orientation(instance: Instance) -> NDArray[np.float64]:
    """The directions of the picture's x and y on the slide. What is damaged is NaN."""
    cosines = [*map(text.number, values.strings(instance.dataset, "ImageOrientationSlide"))]
    return np.array(cosines if len(cosines) == 6 else [None] * 6, float).clip(-2, 2).reshape(2, 3)


def _offsets(instance: Instance) -> list[str]:
    """Of the first pixel's centre along the slide's X and Y, in millimetres."""
    origin = values.item(instance.dataset, "TotalPixelMatrixOriginSequence")
    return [values.string(origin, f"{axis}OffsetInSlideCoordinateSystem") for axis in "XY"]


def _corner(instance: Instance) -> dict[str, float]:
    """How far the first pixel is from the slide's origin, along the picture's own axes.

    Scanners' pictures are turned or mirrored against the slide, whose X and Y would not rise with
    the columns and the rows.
    """
    flat, (x, y) = _orientation(instance)[:, :2], map(text.number, _offsets(instance))
    is_square = np.allclose(flat @ flat.T, np.eye(2), atol=_SQUARE)
    if x is None or y is None or not (is_square and instance.spacing):
        return {}
    found = [round(1000 * (x * along_x + y * along_y), 6) + 0 for along_x, along_y in flat.tolist()]
    return dict(zip("xy", found, strict=True)) if math.isfinite(sum(found)) else {}


def _properties(dataset: Dataset, prefix: str) -> Iterator[tuple[str, str]]:
    """Under OpenSlide's names. Private attributes and bulk data are left out."""
    for tag in sorted(dataset.keys()):
        name = keyword_for_tag(tag)
        if not name or tag_for_keyword(name) != tag or prefix.count(".") > _DEEPEST:
            continue
        kind = dictionary_VR(tag)
        length = getattr(dataset.get_item(tag, keep_deferred=True), "length", 0)
        if length > _LONGEST_VALUE or BYTES_VR & set(kind.split()):
            continue
        if kind == "SQ":
            for n, item in enumerate(values.items(dataset, name)):
                yield from _properties(item, f"{prefix}.{name}[{n}]")
        elif len(found := values.strings(dataset, name)) > 1:
            yield from ((f"{prefix}.{name}[{n}]", value) for n, value in enumerate(found))
        elif any(found):
            yield f"{prefix}.{name}", found[0]


def unread_in(mosaic: Mosaic) -> Iterator[str]:
    """What the attributes say of a level that its description has no place for."""
    corner = _corner(mosaic.instances[0])
    for instance in mosaic.instances:
        yield from _unread_in_instance(instance)
        is_stated = any(each and text.number(each) != 0 for each in _offsets(instance))
        if is_stated and not (corner and corner == _corner(instance)):
            yield "the position on the slide"
    if mosaic.instances[0].tiled and mosaic.heights[0] != _z_origin(mosaic):
        yield "the height above the slide"
    if len({*mosaic.plane.tolist()}) < len(mosaic.paths) * len(mosaic.heights):
        yield "which planes were never written: they are background"
    if len(mosaic.heights) > 1 and mosaic.instances[0].tiled and mosaic.is_uneven:
        yield "the uneven heights of the focal planes"
    if mosaic.has_rivals:
        yield "other files of the series that have the same size and place"


def _unread_in_instance(instance: Instance) -> Iterator[str]:
    dataset = instance.dataset
    holders = (
        dataset,
        *values.items(dataset, "SharedFunctionalGroupsSequence"),
        *values.items(dataset, "OpticalPathSequence"),
    )
    for name, phrase in _UNREAD.items():
        if any(values.strings(each, name) or values.items(each, name) for each in holders):
            yield phrase
    is_upright = np.allclose(_orientation(instance), _UPRIGHT, atol=_SQUARE)
    if any(values.strings(dataset, "ImageOrientationSlide")) and not is_upright:
        yield "the orientation on the slide"
    if instance.rescale != (1, 0):
        yield _SCALE
    if instance.groups.end and not instance.tiled:
        yield "the attributes of each frame"
    tags = list(dataset.keys())
    if any(tag.group in _OVERLAY_GROUPS for tag in tags):
        yield "the overlays"
    if any(tag.is_private for tag in tags):
        yield "the private attributes"
