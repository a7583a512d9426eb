"""From the instances of a series to pyramids and their associated images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from gpuarrays.errors import FileChangedError
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.dicom.description import describe
from gpuarrays.formats.dicom.instance import Instance, blamed, read_instance
from gpuarrays.formats.dicom.level import level_of
from gpuarrays.formats.dicom.mosaic import Mosaic, assemble
from gpuarrays.formats.dicom.series import Member
from gpuarrays.model import FileKey, Layout, Level

_SAME_PLACE = 0.25
"""In millimetres. The origin of a coarse level may be off by half of one of its pixels."""


@dataclass
class Pyramid:
    files: Files
    instances: list[Instance]
    """The largest come first."""
    photographs: Sequence[Member] = ()
    fault: UnreadableError | FileChangedError | None = None
    """Why an instance cannot be read that may belong to level 0."""
    _cut_off: str = field(default="", init=False)

    def holds(self, file: FileKey) -> bool:
        return any(instance.file.path == file.path for instance in self.instances)

    def is_sound(self) -> bool:
        try:
            return bool(self.layout)
        except (UnreadableError, FileChangedError):
            return False

    @cached_property
    def layout(self) -> Layout:
        if self.fault:
            raise self.fault
        mosaics = self._mosaics()
        stack = any(len(mosaic.heights) > 1 for mosaic in mosaics)
        levels = []
        for n, mosaic in enumerate(mosaics):
            with blamed(self.files, mosaic.instances[0].file):
                levels.append(level_of(self.files, f"level {n}", mosaic, stack=stack))
        associated = self._associated()
        members: list[Instance | Member] = [*self.instances, *self.photographs]
        return Layout(
            format="dicom",
            levels=tuple(levels),
            description=describe(mosaics[0]),
            associated=associated,
            cut_off=self._cut_off,
            companions=tuple(member.file for member in members),
        )

    def _mosaics(self) -> list[Mosaic]:
        by_size: dict[tuple[int, int], list[Instance]] = {}
        for instance in self.instances:
            by_size.setdefault(instance.size, []).append(instance)
        finest, *coarser = by_size.values()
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


def pyramids(files: Files, members: Sequence[Member]) -> list[Pyramid]:
    """Those of one series: usually one, but it may hold several regions or kinds of picture."""
    volumes = [member for member in members if member.associated is None]
    photographs = [member for member in members if member.associated is not None]
    if not volumes:
        volumes, photographs = photographs[:1], photographs[1:]
    try:
        instances = [read_instance(files, member.file) for member in volumes]
    except (UnreadableError, FileChangedError) as error:
        return [Pyramid(files, [], fault=error)]
    found: list[Pyramid] = []
    for instance in sorted(instances, key=lambda each: -math.prod(each.size)):
        if home := next((each for each in found if _fits(each.instances[0], instance)), None):
            home.instances.append(instance)
        else:
            found.append(Pyramid(files, [instance], photographs))
    return found


def _fits(base: Instance, other: Instance) -> bool:
    """Whether it has the base's place, samples and shape. It may be padded to whole frames."""
    if base.origin and other.origin and math.dist(base.origin, other.origin) > _SAME_PLACE:
        return False
    (height, width), (rows, columns, _) = other.size, other.pixels.shape
    skew = abs(height * base.size[1] - width * base.size[0])
    alike = (base.pixels.samples, base.pixels.dtype) == (other.pixels.samples, other.pixels.dtype)
    return alike and skew <= max(rows * base.size[1], columns * base.size[0])
