"""What a client learns of its workers, and tells them, when it opens a slide.

Our tasks carry their client's settings. But a worker also holds results for all its clients, and
runs their own functions. For those it keeps to the smallest of the clients' device budgets, and
to each other setting on which they all agree.
"""

import logging
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import dask.config

from gpuarrays._util.settings import Settings, changed_settings, overriding, set_process_overrides
from gpuarrays.errors import ClusterError, ClusterWarning, MissingLibraryError
from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu
from gpuarrays.runtime.memory import device_budget
from gpuarrays.workers.install import install
from gpuarrays.workers.local import current_client, name_of

_FIRST_WORKER_SECONDS = 10
_ANSWER_SECONDS = 3
_FRESH_SECONDS = 2
"""A batch of slides asks once. Later, a worker may have restarted, or another client left."""


@dataclass(frozen=True)
class Report:
    worker: str
    process: tuple[str, int]
    why_no_gpu: str | None
    gpu: str | None = None
    """The UUID of the one that it computes on."""
    budget: int = 0
    """For the tasks of the client that asked."""
    other_clients: frozenset[str] = frozenset()
    """The ids of those whose settings it also knows."""


@dataclass
class _Survey:
    question: object = None
    expires: float = 0
    shared: dict[str, int] | None = None
    """How many processes use each GPU that several do. None until the workers have answered."""
    reports: list[Report] = field(default_factory=list)


_surveys: WeakKeyDictionary[Any, _Survey] = WeakKeyDictionary()
_clients: dict[str, Settings] = {}
"""On a worker: the settings of each client that has asked it, by the client's id."""
_sharing = ExitStack()
"""On a worker: undoes the setting of ``workers-per-gpu``."""


def last_reports() -> list[Report]:
    """Those of the current cluster, without asking again."""
    client = current_client() if _surveys else None
    return _surveys[client].reports if client in _surveys else []


def survey(client: Any, *, wait: bool) -> list[Report]:
    """The last reports stand while there is no worker, or one is too busy to answer."""
    install()
    first, known = client not in _surveys, _surveys.setdefault(client, _Survey())
    try:
        if wait and first:
            with suppress(TimeoutError):
                client.wait_for_workers(1, _FIRST_WORKER_SECONDS)
        addresses, settings = question = set(client.nthreads()), changed_settings()
        if addresses and (question != known.question or time.monotonic() > known.expires):
            timeout = _ANSWER_SECONDS if known.reports else None
            with suppress(TimeoutError):
                _update(known, client, partial(_ask, client, settings, timeout))
            known.question, known.expires = question, time.monotonic() + _FRESH_SECONDS
    except OSError as error:
        raise ClusterError(f"the scheduler does not answer: {error}") from None
    return known.reports


def _update(known: _Survey, client: Any, ask: Callable[..., list[Report]]) -> None:
    """Ask again if the answers show that the workers have something more to learn."""
    reports = ask(known.shared, ())
    users = Counter(gpu for gpu, _ in {(r.gpu, r.process) for r in reports} if gpu)
    shared = {gpu: count for gpu, count in users.items() if count > 1}
    others = {other for report in reports for other in report.other_clients}
    gone = others - set(client.run_on_scheduler(_connected_clients)) if others else set()
    known.reports = ask(shared, gone) if gone or shared != known.shared else reports
    known.shared = shared


def _connected_clients(dask_scheduler: Any) -> list[str]:
    return list(dask_scheduler.clients)


def _ask(
    client: Any,
    settings: Settings,
    timeout: float | None,
    shared: Mapping[str, int] | None,
    gone: Collection[str],
) -> list[Report]:
    reports = []
    question = client.id, _process(), settings, shared, gone
    run = partial(client.run, _report, *question, on_error="return")
    for address, answer in client.sync(run, callback_timeout=timeout).items():
        if isinstance(answer, Report):
            reports.append(answer)
        elif isinstance(answer, MissingLibraryError):
            raise MissingLibraryError(f"worker {address}: {answer}")
        elif not isinstance(answer, OSError):  # Or it has just left.
            problem = f"gpuarrays does not run there: {answer!r}"
            warnings.warn(f"worker {address}: {problem}", ClusterWarning, stacklevel=6)
            reports.append(Report(f"worker {address}", (address, 0), problem))
    return reports


def _report(
    client: str,
    process: tuple[str, int],
    settings: Settings,
    shared: Mapping[str, int] | None,
    gone: Collection[str],
    dask_worker: Any,
) -> Report:
    """Runs on each worker. One in the client's own process has its `dask.config` already."""
    gpu = None if (reason := why_no_gpu()) else visible_gpus()[0].uuid
    is_remote = process != _process()
    if is_remote and shared is not None:
        _share_gpu(shared.get(gpu or ""))
    budget = _budget_under(settings)  # A wrong setting fails here, before it can affect others.
    if is_remote:
        _clients[client] = settings
        for each in gone:
            _clients.pop(each, None)
        set_process_overrides(_common_settings(list(_clients.values())))
    install()
    others = frozenset(_clients.keys() - {client})
    return Report(name_of(dask_worker), _process(), reason, gpu, budget, others)


def _share_gpu(sharers: int | None) -> None:
    """The worker's own setting comes back once it has the GPU to itself."""
    key = "gpuarrays.workers-per-gpu"
    if sharers != dask.config.get(key, None):
        _sharing.close()
        if sharers:
            _sharing.enter_context(dask.config.set({key: sharers}))


def _budget_under(settings: Settings) -> int:
    with overriding(settings):
        return device_budget()


def _common_settings(clients: list[Settings]) -> Settings:
    first, *others = clients
    common = dict(item for item in first.items() if all(item in each.items() for each in others))
    if others:
        common["gpuarrays.device-budget"] = min(map(_budget_under, clients))
    return common


def _process() -> tuple[str, int]:
    return os.uname().nodename, os.getpid()


def _is_news(record: logging.LogRecord) -> bool:
    """A client is sent the type of each result. Without CuPy it would log a traceback for each."""
    error = record.exc_info and record.exc_info[1]
    return not (isinstance(error, ImportError) and (error.name or "").startswith("cupy"))


logging.getLogger("distributed.protocol.pickle").addFilter(_is_news)
