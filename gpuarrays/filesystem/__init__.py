"""Positional reads and writes between files and host or GPU memory.

The calls are those of ``cucim.clara.filesystem``, so a program moves over by changing its import.

Examples
--------
>>> import gpuarrays.filesystem as fs
>>> buffer = cupy.empty(1024, "uint8")
>>> with fs.open("volume.raw", "r") as file:
...     file.pread(buffer, 1000, file_offset=7, buf_offset=24)
1000
"""

import os
from typing import Any

from gpuarrays.errors import ArgumentError, OpenError
from gpuarrays.filesystem.driver import CuFileDriver
from gpuarrays.storage import gds, host

__all__ = [
    "CuFileDriver",
    "close",
    "discard_page_cache",
    "is_gds_available",
    "open",
    "pread",
    "pwrite",
]

_ACCESS = {
    "r+": os.O_RDWR,
    "r": os.O_RDONLY,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "a": os.O_RDWR | os.O_CREAT,
}


def open(file_path: str | os.PathLike[str], flags: str, mode: int = 0o644) -> CuFileDriver:
    """Open a file. The driver owns the descriptor, and closes it.

    Parameters
    ----------
    file_path
        The path of a local file.
    flags
        ``r`` reads. ``r+`` reads and writes. ``w`` also creates or empties the file. ``a`` creates
        it if need be, and still writes at the offsets given. Any of these may be followed by ``p``
        (no GDS) and ``n`` (no O_DIRECT), and ``r`` by ``m`` (read through a memory map).
    mode
        The permissions of a file that is created.
    """
    letters = flags.replace("b", "")  # As in "rb". Every transfer is binary.
    access = next((key for key in _ACCESS if letters.startswith(key)), None)
    suffixes = set(letters.removeprefix(access or ""))
    if access is None or not suffixes <= set("pnm"):
        raise ArgumentError(f"flags must be r, r+, w or a, then any of p, n and m, not {flags!r}")
    if "m" in suffixes and access != "r":
        raise ArgumentError(f"a memory map only reads, so m cannot follow {access!r}")
    try:
        fd = os.open(file_path, _ACCESS[access], mode)
    except OSError as error:
        raise OpenError.wrap(error) from None
    try:
        driver = CuFileDriver(fd, "p" in suffixes, "m" in suffixes, os.fspath(file_path))
    except BaseException:
        os.close(fd)
        raise
    driver._adopt(direct=not suffixes & set("nm"))
    return driver


def pread(fd: CuFileDriver, buf: Any, count: int, file_offset: int, buf_offset: int = 0) -> int:
    """Read bytes from a file into a buffer, and return their number.

    Parameters
    ----------
    fd
        The open file.
    buf, count, file_offset, buf_offset
        As for `CuFileDriver.pread`.
    """
    return fd.pread(buf, count, file_offset, buf_offset)


def pwrite(fd: CuFileDriver, buf: Any, count: int, file_offset: int, buf_offset: int = 0) -> int:
    """Write bytes from a buffer to a file, and return their number.

    Parameters
    ----------
    fd
        The open file.
    buf, count, file_offset, buf_offset
        As for `CuFileDriver.pwrite`.
    """
    return fd.pwrite(buf, count, file_offset, buf_offset)


def close(fd: CuFileDriver) -> bool:
    """Wait for running transfers, release the file, and return True.

    Parameters
    ----------
    fd
        The file. It may be closed already.
    """
    return fd.close()


def discard_page_cache(file_path: str | os.PathLike[str]) -> bool:
    """Flush a file and drop its pages from the kernel's cache. Returns whether that worked.

    Parameters
    ----------
    file_path
        The file, whose next read will then come from the disk.
    """
    try:
        with host.opened(host.identify(file_path)) as fd:
            os.fdatasync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError:
        return False
    return True


def is_gds_available(file_path: str | os.PathLike[str] | None = None) -> bool:
    """Whether GPUDirect Storage works. cuFile's compatibility mode does not count.

    Parameters
    ----------
    file_path
        If given, the answer is whether a trial read of this file was direct. If not, it is whether
        cuFile and its kernel module run on this host, which some file systems still cannot use.
    """
    return gds.why_off(None if file_path is None else host.identify(file_path).path) is None
