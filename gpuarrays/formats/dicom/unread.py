"""What the attributes say of an image that its description has no place for."""

from collections.abc import Iterator

from gpuarrays.formats.dicom import values
from gpuarrays.formats.dicom.instance import Instance
from gpuarrays.formats.dicom.mosaic import Mosaic

_SCALE = "the rescaling of stored values to real ones"
_IN_PATIENT = "the position and orientation in the patient"
_ON_SLIDE = "the position and orientation on the slide"
_PHRASES = {
    "RedPaletteColorLookupTableDescriptor": "the palette",
    "PaletteColorLookupTableSequence": "the palette",
    "VOILUTSequence": "the lookup table for display",
    **dict.fromkeys(("ModalityLUTSequence", "RealWorldValueMappingSequence"), _SCALE),
    "DoseGridScaling": _SCALE,
    **dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient"), _IN_PATIENT),
    **dict.fromkeys(("PlanePositionSequence", "PlaneOrientationSequence"), _IN_PATIENT),
    **dict.fromkeys(("TotalPixelMatrixOriginSequence", "ImageOrientationSlide"), _ON_SLIDE),
    "IlluminationWaveLength": "the wavelengths of the channels",
}
_OVERLAY_GROUPS = range(0x6000, 0x6020, 2)


def in_level(mosaic: Mosaic) -> Iterator[str]:
    for instance in mosaic.instances:
        yield from _in_instance(instance)
    if len({*mosaic.plane.tolist()}) < len(mosaic.paths) * len(mosaic.heights):
        yield "which planes were never written: they are background"
    if len(mosaic.heights) > 1 and mosaic.instances[0].tiled and mosaic.is_uneven:
        yield "the uneven heights of the focal planes"
    if mosaic.has_rivals:
        yield "other files of the series that have the same size and place"


def _in_instance(instance: Instance) -> Iterator[str]:
    dataset = instance.dataset
    holders = (
        dataset,
        *values.items(dataset, "SharedFunctionalGroupsSequence"),
        *values.items(dataset, "OpticalPathSequence"),
    )
    for name, phrase in _PHRASES.items():
        if any(values.strings(each, name) or values.items(each, name) for each in holders):
            yield phrase
    if instance.rescale != (1, 0):
        yield _SCALE
    if instance.groups.end and not instance.tiled:
        yield "the attributes of each frame"
    tags = list(dataset.keys())
    if any(tag.group in _OVERLAY_GROUPS for tag in tags):
        yield "the overlays"
    if any(tag.is_private for tag in tags):
        yield "the private attributes"
