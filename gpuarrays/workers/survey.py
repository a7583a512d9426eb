"""What a client learns of its workers, and tells them, when it opens a slide."""

import logging
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import dask.config
from dask.base import get_scheduler

from gpuarrays._util.optional import loaded
from gpuarrays._util.process import current_worker, inherited_clients, name_of
from gpuarrays._util.settings import changed_settings
from gpuarrays.errors import ClusterError, ClusterWarning
from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu
from gpuarrays.runtime.memory import device_budget
from gpuarrays.workers.install import equip

_FIRST_WORKER_SECONDS = 10
_ANSWER_SECONDS = 3
_FRESH_SECONDS = 2
"""A batch of slides asks once. Later, a worker may have restarted, or heard another client."""


@dataclass(frozen=True)
class Report:
    worker: str
    process: tuple[str, int]
    why_no_gpu: str | None
    gpu: str | None = None
    """The UUID of the one that it computes on."""
    budget: int = 0


@dataclass
class _Survey:
    question: object = None
    expires: float = 0
    shared: dict[str, int] = field(default_factory=dict)
    """How many processes use each GPU that several do."""
    reports: list[Report] = field(default_factory=list)


_surveys: WeakKeyDictionary[Any, _Survey] = WeakKeyDictionary()
_adopted: dict[str, Any] = {}
_adoption = ExitStack()


def current_client(*, warn: bool = False) -> Any:
    """The client that `compute` would use, or None. A task works with what its worker has."""
    if not (distributed := loaded("distributed")) or current_worker():
        return None
    try:
        client = getattr(get_scheduler(), "__self__", None)
    except RuntimeError as error:
        if warn and "asynchronous" in str(error):
            message = "the workers of an asynchronous client cannot be asked; pass device="
            warnings.warn(message, ClusterWarning, stacklevel=4)
        return None
    usable = isinstance(client, distributed.Client) and client not in inherited_clients
    return client if usable else None


def last_reports() -> list[Report]:
    """Those of the current cluster, without asking again."""
    client = current_client() if _surveys else None
    return _surveys[client].reports if client in _surveys else []


def survey(client: Any, *, wait: bool) -> list[Report]:
    """The last reports stand while there is no worker, or one is too busy to answer."""
    equip()
    first, known = client not in _surveys, _surveys.setdefault(client, _Survey())
    try:
        if wait and first:
            with suppress(TimeoutError):
                client.wait_for_workers(1, _FIRST_WORKER_SECONDS)
        addresses, settings = question = set(client.nthreads()), changed_settings()
        if addresses and (question != known.question or time.monotonic() > known.expires):
            timeout = _ANSWER_SECONDS if known.reports else None
            with suppress(TimeoutError):
                _update(known, partial(_ask, client, settings, timeout))
            known.question, known.expires = question, time.monotonic() + _FRESH_SECONDS
    except OSError as error:
        raise ClusterError(f"the scheduler does not answer: {error}") from None
    return known.reports


def _update(known: _Survey, ask: Callable[[Mapping[str, int]], list[Report]]) -> None:
    reports = ask(known.shared)
    users = Counter(gpu for gpu, _ in {(r.gpu, r.process) for r in reports} if gpu)
    shared = {gpu: count for gpu, count in users.items() if count > 1}
    known.reports, known.shared = reports if shared == known.shared else ask(shared), shared


def _ask(
    client: Any, settings: Mapping[str, Any], timeout: float | None, shared: Mapping[str, int]
) -> list[Report]:
    reports = []
    run = partial(client.run, _report, _process(), settings, shared, on_error="return")
    answers = client.sync(run, callback_timeout=timeout)
    for address, answer in answers.items():
        if isinstance(answer, Report):
            reports.append(answer)
        elif not isinstance(answer, OSError):  # Or it has just left.
            problem = f"gpuarrays does not run there: {answer!r}"
            warnings.warn(f"worker {address}: {problem}", ClusterWarning, stacklevel=6)
            reports.append(Report(f"worker {address}", (address, 0), problem))
    return reports


def _report(
    client: tuple[str, int], settings: dict[str, Any], shared: Mapping[str, int], dask_worker: Any
) -> Report:
    """Runs on each worker."""
    gpu = None if (reason := why_no_gpu()) else visible_gpus()[0].uuid
    if client != _process():
        if gpu and gpu in shared:
            settings = {"gpuarrays.workers-per-gpu": shared[gpu], **settings}
        _adopt(settings)
    equip()
    return Report(name_of(dask_worker), _process(), reason, gpu, device_budget())


def _adopt(settings: dict[str, Any]) -> None:
    """The worker's own settings come back once a client no longer changes them."""
    if settings != _adopted or any(dask.config.get(key) != settings[key] for key in settings):
        _adoption.close()
        _adoption.enter_context(dask.config.set(settings))
        _adopted.clear()
        _adopted.update(settings)


def _process() -> tuple[str, int]:
    return os.uname().nodename, os.getpid()


def _is_news(record: logging.LogRecord) -> bool:
    """A client is sent the type of each result. Without CuPy it would log a traceback for each."""
    error = record.exc_info and record.exc_info[1]
    return not (isinstance(error, ImportError) and (error.name or "").startswith("cupy"))


logging.getLogger("distributed.protocol.pickle").addFilter(_is_news)
