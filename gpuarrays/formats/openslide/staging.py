"""What OpenSlide is shown of a slide: a private folder of links to files that were checked.

It would follow any name in a header, and it wants extensions and names in one letter case.
"""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpuarrays.errors import StorageError
from gpuarrays.formats.base import Files
from gpuarrays.model import FileKey


@dataclass(frozen=True)
class Plan:
    vendor: str | None
    """What OpenSlide must take the slide for, if that is known."""
    entry: str
    """The name that it opens."""
    links: Mapping[str, FileKey]
    written: Mapping[str, bytes] = field(default_factory=dict)
    """Headers, which name nothing but the links."""
    header: FileKey | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    """The header's fields as the scanner wrote them."""

    @property
    def files(self) -> tuple[FileKey, ...]:
        return tuple(dict.fromkeys(filter(None, (self.header, *self.links.values()))))


class Staged:
    """The folder lasts as long as this object does in the process that made it."""

    def __init__(self, files: Files, plan: Plan) -> None:
        targets = {name: files.on_disk(file).absolute() for name, file in plan.links.items()}
        try:
            self._folder = folder = Path(tempfile.mkdtemp(prefix="gpuarrays-"))
            weakref.finalize(self, _remove, folder, os.getpid())
            for name in (*targets, *plan.written):
                (folder / name).parent.mkdir(exist_ok=True)
            for name, target in targets.items():
                (folder / name).symlink_to(target)
            for name, text in plan.written.items():
                (folder / name).write_bytes(text)
        except OSError as error:
            raise StorageError(f"{files.main.path} needs a temporary folder: {error}") from None
        self.entry = folder / plan.entry
        self._paths = {name: file.path for name, file in plan.links.items()}

    def explain(self, error: Exception) -> str:
        """OpenSlide's message, with the user's paths in place of the links."""
        link = re.escape(f"{self._folder}/") + r"([\w./]*\w)"
        return re.sub(link, lambda found: self._paths.get(found[1], found[1]), str(error))


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
