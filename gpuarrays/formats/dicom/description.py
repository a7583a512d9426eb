"""What the attributes say about an image."""

import itertools
from collections.abc import Iterator

import numpy as np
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
    steps = {**_pixel_spacing(first), "z": _z_spacing(mosaic)}
    properties = itertools.chain(
        _properties(first.dataset.file_meta, "dicom"), _properties(first.dataset, "dicom")
    )
    return Description(
        calibrations={
            axis: Calibration.micrometres(float(f"{step:.12g}"))
            for axis, step in steps.items()
            if step
        },
        channels=tuple(map(Channel, _channel_names(mosaic, paths))),
        properties=dict(itertools.islice(properties, _MOST_PROPERTIES)),
        icc_profile=next((each for each in profiles if each and isinstance(each, bytes)), None),
    )


def _channel_names(mosaic: Mosaic, paths: dict[str, Dataset]) -> tuple[str, ...]:
    if len(paths) == 1:
        return RGB_NAMES if mosaic.pixels.rgb else ()
    names = [values.string(path, "OpticalPathDescription") for path in paths.values()]
    return tuple(name or identifier for name, identifier in zip(names, paths, strict=True))


def _pixel_spacing(instance: Instance) -> dict[str, float]:
    """The attributes are in millimetres."""
    extent = (text.positive(instance.string(f"ImagedVolume{edge}")) for edge in ("Height", "Width"))
    holders = instance.shared("PixelMeasuresSequence"), instance.dataset
    candidates = (
        *(map(text.positive, values.strings(holder, "PixelSpacing")) for holder in holders),
        (length and length / count for length, count in zip(extent, instance.size, strict=True)),
    )
    for candidate in candidates:
        match [*candidate]:
            case [float(y), float(x)]:
                return {"y": 1000 * y, "x": 1000 * x}
    return {}


def _z_spacing(mosaic: Mosaic) -> float | None:
    if len(steps := np.diff(mosaic.heights)) == 0 or not mosaic.instances[0].tiled:
        return None
    even = mosaic.measured and np.allclose(steps, steps.mean(), rtol=0.01)
    return focal_spacing(mosaic.instances[0]) or (float(steps.mean()) if even else None)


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
