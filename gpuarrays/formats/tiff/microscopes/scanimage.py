"""ScanImage. Its settings say what was planned, and the count of pages what was done."""

import re
from typing import Any

import numpy as np
from tifffile import matlabstr2py

from gpuarrays.formats.tiff.microscopes.notes import Notes
from gpuarrays.formats.tiff.stacks import Stack

_SETTING = re.compile(r"^[\w.]*?(\w+) *= *([^\r\n]{0,200})", re.MULTILINE)
_NAMES = {
    "channels": ("channelSave", "channelsSave"),
    "channel count": ("numberOfChannelsSave",),
    "slices": ("actualNumSlices", "numSlices", "stackNumSlices", "numberOfZSlices"),
    "frames": ("framesPerSlice", "acqNumFrames", "numberOfFrames"),
    "averaged": (
        "logAverageFactor",
        "loggingAverageFactor",
        "acqNumAveragedFrames",
        "numAvgFramesSave",
    ),
    "step": ("actualStackZStepSize", "stackZStepSize", "zStepSize"),
    "frame rate": ("scanFrameRate", "frameRate"),
    "volume rate": ("scanVolumeRate",),
    "volume frames": ("numFramesPerVolumeWithFlyback", "numFramesPerVolume"),
}
"""What each version, the latest first, calls a setting."""


def read(stack: Stack) -> Notes | None:
    page = stack.first
    if not page.is_scanimage or len(stack.pages) != stack.count:
        return None
    given = (page.parent.scanimage_metadata or {}).get("FrameData") or {
        name: matlabstr2py(value)
        for name, value in _SETTING.findall(
            f"{page.description}\n{page.software}".replace("\r", "\n")
        )
        if any(name in names for names in _NAMES.values())
    }
    short = {name.rpartition(".")[2]: value for name, value in given.items()}
    settings: dict[str, Any] = {
        key: short[name]
        for key, names in _NAMES.items()
        for name in reversed(names)
        if short.get(name)
    }
    channels = (
        np.size(settings["channels"]) if "channels" in settings else int(settings["channel count"])
    )
    planes, spare = divmod(stack.count, channels)
    if spare:
        return Notes(stack=stack.along(Q=stack.count))
    averaged = settings.get("averaged", 1)
    frames = max(1, int(min(settings.get("frames", 1), planes * averaged) // averaged))
    # Version 2020 keeps the size of a stack even when it takes none.
    slices = int(settings.get("slices", planes // frames))
    slices = slices if given.get("SI.hStackManager.enable", True) else 1
    interval = averaged / settings.get("frame rate", np.inf)
    if slices <= 1:
        axes = {"T": planes}
    elif planes == slices * frames:
        axes = {"Z": slices, "T": frames}
    elif frames == 1 and not planes % slices and settings.get("volume frames", slices) == slices:
        axes, interval = (
            {"T": planes // slices, "Z": slices},
            1 / settings.get("volume rate", np.inf),
        )
    else:
        axes = {"Q": planes}
    steps = {"z": abs(settings.get("step", 0)), "t": interval}
    return Notes(steps, stack=stack.along(**axes, C=channels))
