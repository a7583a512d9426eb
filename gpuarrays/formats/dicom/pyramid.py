"""From the instances of a series to pyramids and their associated images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from gpuarrays.errors import FileChangedError
from gpuarrays.formats import limits
from gpuarrays.formats.base import Files, Memo, UnreadableError
from gpuarrays.formats.dicom.description import describe, unread_in
from gpuarrays.formats.dicom.instance import Instance, blamed, read_instance
from gpuarrays.formats.dicom.level import level_of
from gpuarrays.formats.dicom.mosaic import Mosaic, assemble
from gpuarrays.formats.dicom.series import Member, Outline
from gpuarrays.formats.photographs import unread_of
from gpuarrays.model import FileKey, Layout, Level

_sound: Memo[bool] = Memo(limits.MOST_FILES)
_ROUNDING = 0.005
"""Some writers give a pixel spacing only three digits."""


@dataclass
class Pyramid:
    files: Files
    members: list[Member]
    photographs: Sequence[Member] = ()
    _cut_off: str = field(default="", init=False)

    def holds(self, file: FileKey) -> bool:
        return any(member.file.path == file.path for member in self.members)

    def is_sound(self) -> bool:
        """For a pyramid of one file."""
        return _sound.get(self.members[0].file, self._can_be_read)

    def _can_be_read(self) -> bool:
        try:
            return bool(self.layout)
        except (UnreadableError, FileChangedError):
            return False

    @cached_property
    def layout(self) -> Layout:
        found = self._mosaics()
        mosaics, downsamples = zip(
            *(_without_padding(found[0], each) for each in found), strict=True
        )
        stack = any(len(mosaic.heights) > 1 for mosaic in mosaics)
        levels = []
        for n, mosaic in enumerate(mosaics):
            with blamed(self.files, mosaic.instances[0].file):
                levels.append(level_of(self.files, f"level {n}", mosaic, stack=stack))
        associated = self._associated()
        return Layout(
            format="dicom",
            levels=tuple(levels),
            description=describe(mosaics[0]),
            associated=associated,
            downsamples=downsamples,
            unread=tuple(dict.fromkeys(self._unread(found))),
            cut_off=self._cut_off,
            companions=tuple(member.file for member in (*self.members, *self.photographs)),
        )

    def _unread(self, mosaics: Sequence[Mosaic]) -> Iterator[str]:
        yield from unread_in(mosaics[0])
        if max(len(each.heights) for each in mosaics) > len(mosaics[0].heights):
            yield "the focal planes that only coarser levels have"
        if any(member.associated == "" for member in self.photographs):
            yield "the localizer image"
        yield from unread_of(each.associated for each in self.photographs if each.associated)

    def _mosaics(self) -> list[Mosaic]:
        finest, *coarser = _by_level([read_instance(self.files, m.file) for m in self.members])
        mosaics = [base := assemble(self.files, finest)]
        for instances in coarser:
            with self._dispensable([instance.file for instance in instances]):
                mosaic = assemble(self.files, instances)
                if set(mosaic.paths) == set(base.paths):
                    mosaic = mosaic.in_order_of(base.paths)
                elif len(mosaic.paths) > 1 or len(base.paths) > 1:
                    raise UnreadableError("the levels of its series differ in their optical paths")
                mosaics.append(mosaic)
        return mosaics

    def _associated(self) -> dict[str, Level]:
        images: dict[str, Level] = {}
        for member in self.photographs:
            if (name := member.associated) and name not in images:
                with self._dispensable([member.file]):
                    mosaic = assemble(self.files, [read_instance(self.files, member.file)])
                    images[name] = level_of(self.files, name, mosaic)
        return images

    @contextmanager
    def _dispensable(self, keys: Sequence[FileKey]) -> Iterator[None]:
        """A damaged lesser image must not lock level 0 away, unless the user asked for it."""
        try:
            yield
        except UnreadableError:
            if any(key.path == self.files.main.path for key in keys):
                raise
            self._cut_off = keys[0].path


def _by_level(instances: Sequence[Instance]) -> list[list[Instance]]:
    """Finest first. Levels that are padded to a single frame differ only in their spacing."""
    finest = min((each.spacing[0] for each in instances if each.spacing), default=1.0)
    by_size: dict[tuple[int, int], list[Instance]] = {}
    for instance in sorted(instances, key=lambda each: -math.prod(each.size)):
        by_size.setdefault(instance.size, []).append(instance)

    def octave(instance: Instance) -> float:
        return round(math.log2(instance.spacing[0] / finest), 0)

    levels = []
    for alike in by_size.values():
        if all(each.spacing for each in alike):
            levels += [list(run) for _, run in groupby(sorted(alike, key=octave), octave)]
        else:
            levels.append(alike)
    return levels


def pyramids(files: Files, members: Sequence[Member]) -> list[Pyramid]:
    """Those of one series: usually one, but it may hold several regions or kinds of picture."""
    volumes = [member for member in members if member.associated is None]
    photographs = [member for member in members if member.associated is not None]
    if not volumes:
        volumes, photographs = photographs[:1], photographs[1:]
    outlines = [(member.outline, member) for member in volumes if member.outline]
    if len(outlines) < len(volumes):  # The file that is damaged may hold any level 0.
        return [Pyramid(files, volumes, photographs)]
    found: list[tuple[Outline, Pyramid]] = []
    for outline, member in sorted(outlines, key=lambda each: -math.prod(each[0].size)):
        if home := next((each for base, each in found if base.has_level(outline)), None):
            home.members.append(member)
        else:
            found.append((outline, Pyramid(files, [member], photographs)))
    return [pyramid for _, pyramid in found]


def _without_padding(base: Mosaic, level: Mosaic) -> tuple[Mosaic, float]:
    """The level without its padding to whole frames, and its downsample.

    The spacings count only if the sizes bear them out: some writers repeat that of level 0.
    """
    by_size = sum(fine / coarse for fine, coarse in zip(base.size, level.size, strict=True)) / 2
    spacings = base.instances[0].spacing, level.instances[0].spacing
    if not all(spacings):
        return level, by_size
    factors = [_whole_if_near(coarse / fine) for fine, coarse in zip(*spacings, strict=True)]
    if not all(1 < factor < math.inf for factor in factors):
        return level, by_size
    covered = [length / factor for length, factor in zip(base.size, factors, strict=True)]
    surplus = [length - part for length, part in zip(level.size, covered, strict=True)]
    is_padded = max(map(abs, surplus)) >= 1 and all(
        -1 - _room(base, axis) / factors[axis] < surplus[axis] < 1 + _room(level, axis)
        for axis in range(2)
    )
    if not is_padded:
        return level, by_size
    height, width = map(min, level.size, map(math.ceil, covered))
    return replace(level, size=(height, width)), sum(factors) / 2


def _room(mosaic: Mosaic, axis: int) -> int:
    """How many of its pixels along an axis can be padding."""
    frame = mosaic.pixels.shape[axis]
    return 0 if mosaic.size[axis] % frame else frame - 1


def _whole_if_near(factor: float) -> float:
    whole = round(factor, 0)
    return whole if math.isclose(factor, whole, rel_tol=_ROUNDING) else factor
