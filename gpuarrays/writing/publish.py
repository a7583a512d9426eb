"""Puts files and folders in place whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuarrays.errors import DestinationExistsError

_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


def write_file(path: Path, parts: Iterable[bytes]) -> None:
    """Write to disk under another name, then rename. A task that runs twice does no harm."""
    draft = _beside(path, "draft")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def staged_folder(destination: Path, *, overwrite: bool) -> Iterator[Path]:
    """A new folder that becomes `destination` if the body succeeds, and is removed if not."""
    _check(destination, overwrite)
    staging = _beside(destination, "partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        for folder, _, _ in os.walk(staging):
            _sync(folder)
        _check(destination, overwrite)
        replaced = _beside(destination, "replaced")
        if overwrite and destination.exists():
            destination.rename(replaced)
        staging.rename(destination)
        _sync(destination.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    except BaseException:
        # Tasks may still be running. Once it has another name, they can add nothing to it.
        if staging.exists():
            shutil.rmtree(staging.rename(_beside(destination, "failed")), ignore_errors=True)
        raise


def _check(destination: Path, overwrite: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not any((destination / name).is_file() for name in _ZARR_METADATA):
        raise DestinationExistsError(f"{destination} exists and is not Zarr, so it is left alone")
    if not overwrite:
        raise DestinationExistsError(f"{destination} exists; pass overwrite=True to replace it")


def _beside(path: Path, purpose: str) -> Path:
    return path.with_name(f"{path.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def _sync(folder: str | Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
