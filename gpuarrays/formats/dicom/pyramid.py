"""From the instances of a series to pyramids and their associated images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from gpuarrays.errors import FileChangedError
from gpuarrays.formats import limits
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.dicom.description import describe
from gpuarrays.formats.dicom.instance import Instance, blamed, read_instance
from gpuarrays.formats.dicom.level import level_of
from gpuarrays.formats.dicom.mosaic import Mosaic, assemble
from gpuarrays.formats.dicom.series import Member, Outline
from gpuarrays.formats.memo import Memo
from gpuarrays.model import FileKey, Layout, Level

_sound: Memo[bool] = Memo(limits.MOST_FILES)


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
        mosaics = self._mosaics()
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
            cut_off=self._cut_off,
            companions=tuple(member.file for member in (*self.members, *self.photographs)),
        )

    def _mosaics(self) -> list[Mosaic]:
        by_size: dict[tuple[int, int], list[Instance]] = {}
        found = [read_instance(self.files, member.file) for member in self.members]
        for instance in sorted(found, key=lambda each: -math.prod(each.size)):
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
