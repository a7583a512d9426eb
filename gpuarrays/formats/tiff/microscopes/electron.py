"""Electron microscopes, whose resolution tags give the size of a print."""

import math

from gpuarrays.formats.tiff import tags
from gpuarrays.formats.tiff.microscopes.notes import Notes, duration, length
from gpuarrays.formats.tiff.stacks import Stack

_ZEISS_COLUMNS = 1024
"""Zeiss gives the size of a pixel as if every image had this width."""
_GATAN = {"x": (65009, 65003), "y": (65010, 65004), "z": (65011, 65005)}
"""The tags of each step and its unit."""


def fei(stack: Stack) -> Notes | None:
    if not stack.first.is_fei:
        return None
    fields = stack.first.parent.fei_metadata or {}
    if scan := fields.get("Scan"):
        return Notes({"y": length(scan["PixelHeight"], "m"), "x": length(scan["PixelWidth"], "m")})
    # A navigation camera does not scan.
    width = fields[fields["Beam"]["Beam"]]["HFW"] / fields["Image"]["ResolutionX"]
    return Notes(dict.fromkeys("yx", length(width, "m")))


def zeiss(stack: Stack) -> Notes | None:
    if not (fields := stack.first.tags.valueof("CZ_SEM")):
        return None

    def field(name: str) -> float:
        return (length(*fields[name][1:]) or 0) if name in fields else 0

    scale = _ZEISS_COLUMNS / stack.first.imagewidth
    rounded = field("ap_image_pixel_size") or field("ap_pixel_size") * scale
    # The unnamed numbers at the start give it in metres, with more digits.
    exact = (length(fields[""][3], "m") or 0) * scale if len(fields.get("", ())) > 3 else 0
    agree = not rounded or math.isclose(exact, rounded, rel_tol=1e-3)
    return Notes(dict.fromkeys("yx", exact if agree else rounded))


def digital_micrograph(stack: Stack) -> Notes | None:
    page = stack.first
    given = {a: (page.tags.valueof(n), tags.text_of(page, unit)) for a, (n, unit) in _GATAN.items()}
    if not isinstance(given["x"][0], float):
        return None
    steps = {axis: length(*step) for axis, step in given.items()} | {"t": duration(*given["z"])}
    axis = "Z" if steps["z"] else "T" if steps["t"] else "Q"
    return Notes(steps, stack=stack.arranged(axis, (stack.count,)))
