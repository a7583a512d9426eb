"""KvikIO handles, and whether their reads are GPUDirect Storage.

KvikIO and cuFile each fall back to POSIX reads without a word, so a read that succeeds proves
nothing. GDS counts as on only where cuFile's own counters show a direct read.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT

from gpuarrays._util.private import scratch_folder
from gpuarrays._util.process import per_process
from gpuarrays.runtime.gpus import why_no_gpu

ALIGNMENT = 16 << 10
"""Runs start and end on multiples of this. GDS is fastest on 4 KiB pages, and KvikIO keeps reads
under 16 KiB away from it."""

_IO_THREADS = 12
"""Sixteen copy no faster, and on as many cores they keep the threads that feed the GPU waiting."""
_DETAILED_STATISTICS = 3
_compat_mode_lock = threading.Lock()


@per_process()
def _kvikio() -> Any:
    """The ``kvikio`` module, set up for many reads at once, or the reason why it does not load."""
    # Left alone, cuFile drops its log into the working directory.
    with suppress(OSError):
        os.environ.setdefault("CUFILE_LOGFILE_PATH", f"{scratch_folder()}/cufile.log")
    try:
        import kvikio
        import kvikio.cufile_driver
        import kvikio.defaults
    except (ImportError, OSError, RuntimeError) as error:
        return f"KvikIO does not load ({_first_line(error)})"
    _adjust(kvikio.defaults)
    return kvikio


def _adjust(defaults: Any) -> None:
    """Leaves alone what the user has set."""
    for name, variable, theirs, ours in (
        ("num_threads", "KVIKIO_NTHREADS", 1, min(_IO_THREADS, CPU_COUNT)),
        # Each thread pins one, which takes time, and fills no more than a task's 4 MiB.
        ("bounce_buffer_size", "KVIKIO_BOUNCE_BUFFER_SIZE", 16 << 20, 4 << 20),
    ):
        if variable not in os.environ and defaults.get(name) == theirs:
            defaults.set(name, ours)


def has_kvikio() -> bool:
    return not isinstance(_kvikio(), str)


def open_handle(path: str, flags: str, *, direct: bool) -> Any:
    """A ``kvikio.CuFile`` that goes through cuFile if `direct`, else through pinned memory."""
    with opener(direct=direct) as open_file:
        return open_file(path, flags)


@contextmanager
def opener(*, direct: bool) -> Iterator[Any]:
    """Gives ``kvikio.CuFile``, for opening several files as `open_handle` does."""
    kvikio = _kvikio()
    mode = kvikio.CompatMode.OFF if direct else kvikio.CompatMode.ON
    # A handle keeps the mode that it was opened under, and Python can only set that globally.
    with _compat_mode_lock, kvikio.defaults.set("compat_mode", mode):
        yield kvikio.CuFile


def why_off(path: str | None = None) -> str | None:
    """Why GDS is off for a file, or None if it is on. Without a file, only the host is judged."""
    if reason := why_off_on_host():
        return reason
    if path is None:
        loaded = _driver_loaded()
        return None if loaded else "the nvidia-fs kernel module is not loaded"
    status = Path(path).stat()
    verdicts, lock = _verdicts()
    with lock:
        if status.st_dev not in verdicts:
            if status.st_size < ALIGNMENT:
                return f"the file is smaller than the {ALIGNMENT} bytes that a direct read needs"
            verdicts[status.st_dev] = _probe(path)
        return verdicts[status.st_dev]


@per_process()
def _verdicts() -> tuple[dict[int, str | None], threading.Lock]:
    """What the probe found for each file system, and the lock under which it runs."""
    return {}, threading.Lock()


def why_off_on_host() -> str | None:
    """What rules GDS out for every file, as far as can be told without starting CUDA."""
    return why_no_gpu() or _why_kvikio_skips_cufile()


@per_process()
def _why_kvikio_skips_cufile() -> str | None:
    if isinstance(kvikio := _kvikio(), str):
        return kvikio
    with _compat_mode_lock:
        if kvikio.defaults.get("compat_mode") == kvikio.CompatMode.ON:
            return "KvikIO's compatibility mode is set to ON (KVIKIO_COMPAT_MODE)"
        if not kvikio.defaults.is_compat_mode_preferred():
            return None
    if "microsoft" in os.uname().release.lower():
        return "cuFile does not run under WSL"
    if not Path("/run/udev").is_dir():
        return "cuFile needs /run/udev, which is missing (in a container, mount it read-only)"
    return "KvikIO cannot load libcufile"


def _driver_loaded() -> bool:
    try:
        return bool(_kvikio().cufile_driver.get("is_gds_available"))
    except RuntimeError:
        return False


def _probe(path: str) -> str | None:
    """Read the start of a file through cuFile, and see which of its counters moves."""
    import cupy

    buffer = cupy.empty(ALIGNMENT, cupy.uint8)
    # Not `finish`: it would pass the launch lock to a thread that then waits for the verdicts.
    cupy.cuda.get_current_stream().synchronize()
    try:
        handle = open_handle(path, "r", direct=True)
    except (OSError, RuntimeError) as error:
        return f"cuFile refuses the file ({_first_line(error)})"
    with handle:
        try:
            from cuda.bindings import cufile

            level = cufile.get_stats_level()
            cufile.set_stats_level(_DETAILED_STATISTICS)
            cufile.stats_start()
            before = _direct_reads(cufile)
            handle.pread(buffer).get()
            direct = _direct_reads(cufile) > before
            cufile.set_stats_level(level)
        except Exception as error:  # Bindings and library differ by version in what they raise.
            return f"cuFile's counters cannot confirm a direct read ({_first_line(error)})"
    if direct:
        return None
    cause = "this file system has no GDS support" if _driver_loaded() else "nvidia-fs is not loaded"
    return f"cuFile serves the file with POSIX reads: {cause}"


def _direct_reads(cufile: Any) -> int:
    statistics = cufile.StatsLevel3()
    cufile.get_stats_l3(statistics.ptr)
    gpus = [statistics.per_gpu_stats[index] for index in range(statistics.num_gpus)]
    return sum(int(gpu.n_nvfs_reads) + int(gpu.n_p2p_reads) for gpu in gpus)


def _first_line(error: Exception) -> str:
    """Without the place in KvikIO's source that raised it."""
    return re.sub(r"^.*\.[ch]pp:\d+: ", "", str(error).strip().partition("\n")[0])
