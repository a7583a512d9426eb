"""What a format module learns from a file: its levels, and what the pixels mean."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model.address import FileKey
from gpuarrays.model.level import DelegatedLevel, Level, TiledLevel, TileTable
from gpuarrays.model.series import ZarrImage

RGB_NAMES = ("red", "green", "blue")
CHANNEL_COLOURS = ("FF0000", "00FF00", "0000FF", "FF00FF", "00FFFF", "FFFF00")
"""For channels whose file gives none."""
STRAIGHT = 1e-6
"""In radians. Writers leave rounding errors such as 6e-17 in a direction."""


@dataclass(frozen=True)
class Channel:
    """What a channel is called and how to show it, as far as that is known."""

    name: str | None = None
    colour: str | None = None
    """Six hexadecimal digits."""
    window: tuple[float, float] | None = None
    """The values that are shown as black and as the full colour."""
    active: bool = True
    limits: tuple[float, float] | None = None
    """The ends of a viewer's slider for the window."""
    inverted: bool = False


def as_colour(text: Any) -> str | None:
    found = re.fullmatch("#?([0-9A-Fa-f]{6})", str(text))
    return found[1].upper() if found else None


@dataclass(frozen=True)
class Direction:
    """How an axis lies in a space round the image, such as a scanner's, of z, y, x or of y, x.

    A sample is at `offset`, plus each axis's `vector` times the sample's coordinate on that axis.
    So directions hold for any crop and any grid, as long as all the axes are there.
    """

    vector: tuple[float, ...]
    offset: tuple[float, ...]
    unit: str | None
    anatomy: tuple[str, ...]
    """For each coordinate of the space, a term such as "right-to-left", or nothing."""

    @property
    def nearest(self) -> int:
        """The coordinate of the space that the axis runs most nearly along."""
        return int(np.abs(self.vector).argmax())

    @property
    def heading(self) -> str:
        """The anatomical term that is nearest to the axis."""
        ends = self.anatomy[self.nearest].split("-to-")
        return "-to-".join(ends if self.vector[self.nearest] > 0 else ends[::-1])


@dataclass(frozen=True)
class Calibration:
    """Where level 0's samples lie along an axis."""

    step: float = 1.0
    unit: str | None = None
    """As OME-NGFF spells it. Every length is in micrometres."""
    origin: float = 0.0
    direction: Direction | None = None

    @classmethod
    def micrometres(cls, step: float, origin: float = 0.0) -> "Calibration":
        return cls(step, "micrometer", origin)

    def coarser(self, factor: float) -> "Calibration":
        """For samples that each span that many. The origin is the centre of the first."""
        origin = self.origin + self.step * (factor - 1) / 2
        return replace(self, step=self.step * factor, origin=origin)

    def with_step(self, step: float) -> "Calibration":
        """In micrometres. A position in no known unit is scaled too."""
        if self.unit == "micrometer":
            return replace(self, step=step)
        if direction := self.direction:
            offset = tuple(each * step / self.step for each in direction.offset)
            unit = "micrometer" if direction.unit == self.unit else None
            direction = replace(direction, offset=offset, unit=unit)
        return Calibration(step, "micrometer", self.origin * step / self.step, direction)


def directed(
    calibrations: Mapping[str, Calibration],
    axes: Sequence[str],
    affine: NDArray[Any],
    anatomy: Sequence[str],
) -> dict[str, Calibration]:
    """`affine` takes coordinates along these axes into a space. Its last column is the offset."""
    found = dict(calibrations)
    if any(anatomy) or not is_identity(affine):
        *vectors, offset = map(tuple, (affine.T + 0.0).tolist())
        for axis, vector in zip(axes, vectors, strict=True):
            if at := found.get(axis):
                direction = Direction(vector, offset, at.unit, tuple(anatomy))
                found[axis] = replace(at, direction=direction)
    return found


def is_identity(affine: NDArray[Any]) -> bool:
    return np.allclose(affine, np.eye(*affine.shape), rtol=0, atol=1e-12)


@dataclass(frozen=True)
class Description:
    """Everything about an image but its pixels."""

    name: str | None = None
    calibrations: Mapping[str, Calibration] = field(default_factory=dict)
    channels: tuple[Channel, ...] = ()
    """One for each channel, or none."""
    properties: Mapping[str, str] = field(default_factory=dict)
    icc_profile: bytes | None = None
    label: Mapping[str, Any] | None = None
    """If the values number objects, the ``image-label`` metadata of OME-NGFF."""
    discrete: bool = False
    """Whether the file says in another way that its values are not to be averaged."""
    first_view: Mapping[str, Any] = field(default_factory=dict)
    """The plane and the colour model that a viewer starts with: ``rdefs`` in OME-NGFF."""

    def is_discrete(self, dtype: np.dtype[Any]) -> bool:
        """Whether a mean of values could be nonsense. Integers of 32 bits mostly number objects."""
        numbers = dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize >= 4)
        return numbers or self.discrete or self.label is not None

    @property
    def spacing(self) -> dict[str, float]:
        """Micrometres between samples, for the axes where that is known."""
        return {axis: at.step for axis, at in self.calibrations.items() if at.unit == "micrometer"}

    @property
    def mpp(self) -> tuple[float, float] | None:
        spacing = self.spacing
        return (spacing["x"], spacing["y"]) if {"x", "y"} <= spacing.keys() else None

    @property
    def has_direction(self) -> bool:
        """Whether any axis has one, even if `directions` finds that they no longer hold."""
        return any(at.direction for at in self.calibrations.values())

    @property
    def directions(self) -> dict[str, Direction]:
        """In the order z, y, x. There are none if one was lost, or if they no longer agree."""
        placed = [(axis, self.calibrations.get(axis, Calibration())) for axis in "zyx"]
        found = {a: to for a, at in placed if (to := at.direction) and to.unit == at.unit}
        first, *_ = *found.values(), None
        agree = first and all(
            len(each.vector) == len(found)
            and (each.unit, each.anatomy) == (first.unit, first.anatomy)
            and np.allclose(each.offset, first.offset, rtol=STRAIGHT, atol=0)
            for each in found.values()
        )
        return found if agree else {}

    def with_steps(self, steps: Mapping[str, float]) -> "Description":
        """With these micrometres between samples."""
        old = self.calibrations
        new = {axis: old.get(axis, Calibration()).with_step(step) for axis, step in steps.items()}
        return replace(self, calibrations={**old, **new})


@dataclass(frozen=True)
class Plate:
    """The names of all its rows and columns. Its images are named "ROW/COLUMN/FIELD"."""

    rows: tuple[str, ...]
    columns: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """One pyramid in a file, with its metadata."""

    format: str
    levels: tuple[Level, ...]
    description: Description = field(default_factory=Description)
    associated: Mapping[str, Level] = field(default_factory=dict)
    downsamples: tuple[float, ...] | None = None
    """If the file declares them."""
    factors: tuple[Mapping[str, float], ...] = ()
    """The same for each of z, y and x on its own, as far as the file declares that."""
    group: str = ""
    """In a Zarr store, the path of the image."""
    edition: int = 0
    """A digest of what can change while the opened file does not: a store's arrays, other files."""
    cut_off: str = ""
    """The path of a file that has lost a level, another image or metadata, which is left out."""
    passed_over: tuple[str, ...] = ()
    """The paths of files beside it that cannot be read far enough to tell whose they are."""
    companions: tuple[FileKey, ...] = ()
    """Files that it was read from, and that no level's tile table lists."""
    series: int | ZarrImage = 0
    """Which image of the file it is."""
    series_names: tuple[str, ...] = ("0",)
    """Of all the file's images, by number, unless it is Zarr. Photographs follow these."""
    plate: Plate | None = None
    """If the file's images are the fields of one."""
    axes_are_guessed: bool = False
    """Whether the file names none, so that they follow from its shape alone."""
    unread: tuple[str, ...] = ()
    """What the file holds of the image beyond all this, such as "the palette".

    A conversion names these as left out, so they quote no text of the file.
    """

    @property
    def files(self) -> set[FileKey]:
        """All that hold a part of it, beside perhaps the one that was opened."""
        levels = [level.as_stored for level in (*self.levels, *self.associated.values())]
        tables = (level.index for level in levels if isinstance(level, TiledLevel))
        parts = (*tables, *levels)
        listed = (part.files for part in parts if isinstance(part, TileTable | DelegatedLevel))
        return set(self.companions).union(*listed)

    def level(self, index: int | str) -> Level:
        """A level of the pyramid by its number, or an associated image by its name."""
        return self.associated[index] if isinstance(index, str) else self.levels[index]
