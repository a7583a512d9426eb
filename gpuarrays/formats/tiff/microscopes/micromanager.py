"""Micro-Manager's files that have no OME-XML, such as NDTiff. Each page says where it belongs."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from tifffile import TiffFrame, TiffPage

from gpuarrays.formats.tiff.microscopes.notes import Notes, duration, step_between
from gpuarrays.formats.tiff.stacks import POSITION, Stack
from gpuarrays.model import Channel

_TAG = "MicroManagerMetadata"
_LETTERS = {
    **dict.fromkeys(("position", "row", "column"), POSITION),
    **{"time": "T", "channel": "C", "z": "Z"},
}
_INDICES = {
    "position": "PositionIndex",
    "time": "FrameIndex",
    "channel": "ChannelIndex",
    "z": "SliceIndex",
}
_SPARSEST = 16
"""The most places in the grid for each page that was written."""


def read(stack: Stack) -> Notes | None:
    if not (first := stack.first.tags.valueof(_TAG)):
        return None
    summary = (stack.first.parent.micromanager_metadata or {}).get("Summary", {})
    size = first.get("PixelSizeUm") or first.get("PixelSize_um") or summary.get("PixelSize_um")
    steps = {
        "t": duration(summary.get("Interval_ms"), "ms"),
        "z": abs(float(summary.get("z-step_um") or 0)),
        **dict.fromkeys("yx", size),
    }
    notes = Notes(steps, [Channel(str(name)) for name in summary.get("ChNames", ())])
    return _placed(stack, notes) if stack.axes == "I" else notes


def _placed(stack: Stack, notes: Notes) -> Notes:
    places, depths = zip(*map(_place, stack.pages), strict=True)
    order = {name: n for n, name in enumerate(_LETTERS)}
    names = sorted(places[0], key=lambda name: order.get(name, -1))
    # Numbers go in their own order, and names in that of acquisition.
    seen = [list(dict.fromkeys(place.get(name) for place in places)) for name in names]
    values = [sorted(each) if all(isinstance(v, int) for v in each) else each for each in seen]
    shape = tuple(map(len, values))
    ranks = [{value: n for n, value in enumerate(each)} for each in values]
    cells = [tuple(r[p.get(name)] for name, r in zip(names, ranks, strict=True)) for p in places]
    if len({*cells}) < len(cells) or math.prod(shape) > _SPARSEST * len(cells):
        return notes
    pages = dict(zip(cells, stack.pages, strict=True))
    placed = replace(stack, pages=[pages.get(cell) for cell in np.ndindex(shape)])
    axes = "".join(_LETTERS.get(name, "Q") for name in names)
    named = values[names.index("channel")] if "channel" in names else []
    channels = [Channel(name) for name in named if isinstance(name, str)] or notes.channels
    step = notes.steps["z"] or step_between(sorted({z for z in depths if z is not None}))
    return Notes({**notes.steps, "z": step}, channels, placed.arranged(axes, shape))


def _place(page: TiffPage | TiffFrame | None) -> tuple[dict[str, Any], float | None]:
    """Its index on each axis, and its depth."""
    assert page is not None
    fields = page.aspage().tags.valueof(_TAG)
    axes = fields.get("Axes") or {name: fields.get(key, 0) for name, key in _INDICES.items()}
    return axes, fields.get("ZPosition_um_Intended")
