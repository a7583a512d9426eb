"""Folders that no other user of the machine can read or change."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import dask.config


def is_private(folder: Path) -> bool:
    """In a place such as /tmp, someone else may have made it first, or a link by its name."""
    with suppress(OSError):
        found = folder.lstat()
        ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
        return ours and not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return False


def make_private(folder: Path) -> bool:
    """Make it if it is absent, and return whether it is private."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return is_private(folder)


def own_folder_in(parent: str) -> Path:
    return Path(parent, f"gpuarrays-{os.geteuid()}").absolute()


def scratch_folder(parent: str | None = None) -> str:
    """For a scheduler or a worker to spill in, and for logs that name files.

    dask's own is shared by all users, and is put first on `sys.path`, so whoever made it could
    plant modules there. The name stays the same so that dask clears up after killed workers.
    """
    parent = parent or dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    folder = own_folder_in(parent)
    with suppress(FileExistsError):
        if make_private(folder):
            return str(folder)
    return tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent)
