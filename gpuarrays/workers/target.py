"""The device and the block size that suit where tasks will run: on a cluster, or else here."""

import warnings
from typing import NamedTuple

from gpuarrays._util.settings import choice, size_setting
from gpuarrays.errors import ClusterWarning
from gpuarrays.model import Device
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.memory import device_budget
from gpuarrays.workers.local import current_client, local_workers
from gpuarrays.workers.survey import last_reports, survey
from gpuarrays.workers.warn import fall_back


class _Limits(NamedTuple):
    largest: int
    """A block costs some milliseconds of Python whatever its size. Here, decoding costs as much."""
    per_budget: int
    """Leaves room for several tasks at once, each with float copies of its block."""


_ON_THREADS = _Limits(1024 << 20, 64)
_ON_WORKERS = _Limits(1536 << 20, 48)
"""There a block costs twice as much, fewer tasks run at once, and results can spill."""


def resolve_device(device: str) -> Device:
    """Turn "auto" into a device. "cuda" stands even with no GPU in sight: one may yet join."""
    if choice("device", device, ("auto", "cuda", "cpu")) == "cpu":
        return "cpu"
    client = current_client(warn=device == "auto")
    reports = survey(client, wait=device == "auto") if client else []
    if device == "cuda":
        return "cuda"
    lacking = (f"{r.worker} has no GPU: {r.why_no_gpu}" for r in reports if r.why_no_gpu)
    reason = next(lacking, None) if reports else why_no_gpu()
    if reason:
        fall_back("device", f"using the CPU because {reason}")
    resolved: Device = "cpu" if reason else "cuda"
    if client and not reports:
        message = (
            f"the cluster has no worker yet, so device is {resolved!r}, as it would be on this "
            "machine. Pass device=, or call client.wait_for_workers(1) first"
        )
        warnings.warn(message, ClusterWarning, stacklevel=3)
    return resolved


def block_size(device: Device) -> int:
    """The bytes of pixels that an automatically chosen block holds at most."""
    if configured := size_setting(f"block-size.{device}"):
        return configured
    budgets = [report.budget for report in last_reports() if report.gpu]
    budget = size_setting("device-budget") or min(budgets, default=0) or device_budget()
    limits = _ON_WORKERS if budgets or local_workers() else _ON_THREADS
    return min(limits.largest, budget // limits.per_budget)
