"""MetaMorph's stacks: STK, and the later MetaSeries, which MetaXpress writes too."""

from datetime import datetime

import numpy as np
from tifffile import TiffFrame, TiffPage

from gpuarrays.formats import text, xml
from gpuarrays.formats.tiff import tags
from gpuarrays.formats.tiff.microscopes.notes import Notes, duration, length, step_between
from gpuarrays.formats.tiff.stacks import Stack

_DAY = 86_400_000
"""In milliseconds."""
_PLACE = ("_IllumSetting_", "wavelength", "stage-label")


def stk(stack: Stack) -> Notes | None:
    if not stack.first.is_stk:
        return None
    with np.errstate(all="ignore"):  # Other writers leave its fractions at zero over zero.
        fields = stack.first.parent.stk_metadata or {}
        planes = stack.first.tags.valueof("UIC2tag")
    unit = fields.get("CalibrationUnits") if fields.get("SpatialCalibration", 1) else None
    steps = {axis: length(fields.get(f"{axis.upper()}Calibration"), unit) for axis in "yx"}
    if planes:
        depth = step_between(np.cumsum([0, *planes["ZDistance"][:-1]]))
        steps["z"] = length(depth, unit if length(1, unit) else "um")
        times = planes["DateCreated"].astype(np.int64) * _DAY + planes["TimeCreated"]
        steps["t"] = duration(step_between(times), "ms")
    return Notes(steps)


def metaseries(stack: Stack) -> Notes | None:
    if not stack.first.description.startswith("<MetaData>"):
        return None
    planes = [_properties(page) for page in stack.pages if page is not None]
    first = planes[0]
    is_on = first.get("spatial-calibration-state") != "off"
    unit = first.get("spatial-calibration-units") if is_on else None
    steps = {axis: length(first.get(f"spatial-calibration-{axis}"), unit) for axis in "yx"}
    places = {tuple(map(plane.get, _PLACE)) for plane in planes}
    if len(places) > 1 or len(planes) != stack.count or not all(planes):
        return Notes(steps)
    depths = [text.number(plane.get("z-position")) or 0 for plane in planes]
    if step := step_between(depths):
        return Notes(steps | {"z": step}, stack=stack.along(Z=stack.count))
    times = [_seconds(plane.get("acquisition-time-local", "")) for plane in planes]
    if len({*depths}) == 1 and (np.diff(times) > 0).all():
        return Notes(steps | {"t": step_between(times)}, stack=stack.along(T=stack.count))
    return Notes(steps)


def _properties(page: TiffPage | TiffFrame) -> dict[str, str]:
    try:
        root = xml.parse(tags.text_of(page.aspage()))
    except xml.InvalidXmlError:
        return {}
    return {e.get("id", ""): e.get("value", "") for e in root.iterfind("PlaneInfo/*")}


def _seconds(time: str) -> float:
    """MetaMorph does not pad the milliseconds with zeros."""
    whole, _, milliseconds = time.partition(".")
    try:
        since = datetime.strptime(whole, "%Y%m%d %H:%M:%S") - datetime.min
        return since.total_seconds() + int(milliseconds or 0) / 1000
    except ValueError:
        return np.nan
