"""The axes, steps and channels that acquisition software notes in an ordinary TIFF file."""

from collections.abc import Callable
from contextlib import suppress

from gpuarrays.formats.tiff.microscopes import (
    confocal,
    electron,
    imagej,
    metamorph,
    micromanager,
    scanimage,
)
from gpuarrays.formats.tiff.microscopes.notes import Notes
from gpuarrays.formats.tiff.stacks import Stack

_READERS: tuple[Callable[[Stack], Notes | None], ...] = (
    electron.fei,
    electron.zeiss,
    electron.digital_micrograph,
    confocal.lsm,
    confocal.fluoview,
    confocal.sis,
    metamorph.stk,
    metamorph.metaseries,
    scanimage.read,
    micromanager.read,
    imagej.nih,
    imagej.shaped,
    imagej.read,
)
"""Later ones overrule earlier ones, since editors keep the tags of the file that they opened."""


def notes_on(stack: Stack) -> Notes:
    found = Notes()
    for read in _READERS:
        # Fields are missing or garbled in many ways, and the pixels are sound without them.
        with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            if notes := read(found.stack or stack):
                found = notes.over(found)
    return found
