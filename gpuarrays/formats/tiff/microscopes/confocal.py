"""Zeiss LSM, and Olympus FluoView and SIS."""

from typing import Any

from tifffile import TIFF

from gpuarrays.formats.tiff.microscopes.notes import Notes, duration, length, step_between
from gpuarrays.formats.tiff.stacks import Stack
from gpuarrays.model import Channel


def lsm(stack: Stack) -> Notes | None:
    if not (fields := stack.first.tags.valueof("CZ_LSMINFO")):
        return None
    sizes = {axis: length(fields[f"VoxelSize{axis}"], "m") for axis in "ZYX"}
    rows = TIFF.CZ_LSMINFO_SCANTYPE[fields["ScanType"]][-2]  # Depth or time, in a line scan.
    interval = fields.get("TimeIntervall")
    if len(stamps := fields.get("TimeStamps", ())) == fields["DimensionTime"]:
        interval = step_between(stamps) or interval
    listed = fields.get("ChannelColors", {})
    channels = [
        Channel(name or None, bytes(colour[:3]).hex().upper())
        for name, colour in zip(
            listed.get("ColorNames", ()), listed.get("Colors", ()), strict=False
        )
    ]
    return Notes({"t": interval, "z": sizes["Z"], "y": sizes.get(rows), "x": sizes["X"]}, channels)


def fluoview(stack: Stack) -> Notes | None:
    if not (fields := stack.first.tags.valueof("MM_Header")):
        return None
    steps = {}
    for number, (name, _, _, step, unit) in enumerate(fields["Dimensions"]):
        # The first two are the page's own, whatever was scanned along them.
        axis = "xy"[number] if number < 2 else TIFF.MM_DIMENSIONS.get(name.upper(), "Q").lower()
        if axis in "tzyx":
            steps[axis] = (duration if axis == "t" else length)(abs(step), unit)
    return Notes(steps)


def sis(stack: Stack) -> Notes | None:
    if not stack.first.is_sis:
        return None
    fields: dict[str, Any] = {}
    for tag in ("OlympusINI", "OlympusSIS"):
        if isinstance(block := stack.first.tags.valueof(tag), dict):
            fields |= block
    # An image that was never calibrated has pixels of one metre.
    steps = {a: length(n, "m") for a in "yx" if (n := fields.get(f"pixelsize{a}")) != 1}
    depth = step_between(fields.get("Z", {}).get("ZPos", ()))
    steps["z"] = length(depth, fields.get("Info", {}).get("UnitZ"))
    steps["t"] = duration(step_between(fields.get("Time", {}).get("TimePos", ())), "ms")
    return Notes(steps)
