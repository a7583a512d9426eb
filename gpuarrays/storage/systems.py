"""fsspec's file systems, and their failures in our words. Only a URL has fsspec imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpuarrays._util.faults import raise_alone
from gpuarrays.errors import (
    ArgumentError,
    GPUArraysError,
    MissingLibraryError,
    StorageError,
    StoragePermissionError,
)
from gpuarrays.model import Url

_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}


def file_system(url: Url) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    from fsspec.core import url_to_fs

    try:
        system, path = url_to_fs(url.text, **url.options)
    except ImportError as error:
        extra = _EXTRAS.get(url.text.partition("://")[0])
        remedy = f": pip install 'gpuarrays[{extra}]'" if extra else ""
        raise_alone(MissingLibraryError(f"{url} cannot be used: {url.redact(error)}{remedy}"))
    except (ValueError, TypeError) as error:
        raise_alone(ArgumentError(f"{url} cannot be used: {url.redact(error)}"))
    return system, path


@contextmanager
def explained(place: Path | Url, verb: str) -> Iterator[None]:
    """Turn a failure of the storage into an error that names the place, and no credentials."""
    try:
        yield
    except (GPUArraysError, MemoryError):
        raise
    except Exception as error:  # Each file system's client has exception classes of its own.
        if isinstance(place, Path) and not isinstance(error, OSError):
            raise
        reason = getattr(error, "strerror", None) or error
        reason = place.redact(error) if isinstance(place, Url) else reason
        kind = StoragePermissionError if isinstance(error, PermissionError) else StorageError
        number = [error.errno] if isinstance(error, OSError) and error.errno else []
        raise_alone(kind(*number, f"cannot {verb} {place}: {reason}"))
