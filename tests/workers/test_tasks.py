"""Each client's settings travel with its tasks."""

import copy
import pickle
from functools import partial

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import zarr
from dask.tokenize import tokenize

import gpuarrays as ga
from gpuarrays._util.process import map_on_all_cores
from gpuarrays._util.settings import count_setting
from gpuarrays.errors import ArgumentError, ClusterWarning, DeviceMemoryError, FallbackError
from gpuarrays.graph.provenance import provenance_of
from gpuarrays.runtime.memory import device_budget
from gpuarrays.workers import survey
from gpuarrays.workers.tasks import Portable, task
from tests.support import clusters

ATTEMPTS, BUDGET = "gpuarrays.remote.attempts", "gpuarrays.device-budget"


def attempts(_=None):
    return count_setting("remote.attempts")


@task
def attempts_in_task(_=None):
    return attempts()


@task
def attempts_in_threads(_=None):
    (found,) = set(map_on_all_cores(attempts, range(8)))
    return found


@task
def attempts_in_turns(name):
    """Looks while the other client's task is running too."""
    distributed.Event(name).set()
    assert all(distributed.Event(each).wait(60) for each in "ab")
    return attempts()


class Holder:
    @task
    def attempts(self, _=None):
        return attempts()


class Attempts(Portable):
    shape, ndim, dtype = (1,), 1, np.dtype(int)

    @task
    def __getitem__(self, key):
        return np.array([attempts()])[key]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with clusters.workers_on_one_gpu("stand-in", tmp_path_factory.mktemp("worker"), 1) as client:
        yield client


@pytest.fixture
def second(first, monkeypatch):
    monkeypatch.setattr(survey, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(survey, "_ANSWER_SECONDS", 120)
    with distributed.Client(first.scheduler.address, set_as_default=False) as client:
        yield client


def acting_as(client, settings=None):
    return dask.config.set({"scheduler": client, **(settings or {})})


def on_worker(client, function, *arguments):
    (answer,) = client.run(function, *arguments).values()
    return answer


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        lambda n: dask.delayed(attempts_in_task)(n),
        lambda n: dask.delayed(attempts_in_threads)(n),
        lambda n: dask.delayed(Holder().attempts)(n),
        lambda n: da.from_array(Attempts(), name=f"a-{n}", inline_array=True, meta=np.ndarray)[0],
    ],
    ids=["function", "threads", "method", "source"],
)
def test_interleaved_jobs_keep_their_own_settings(first, second, store, job):
    with acting_as(first, {ATTEMPTS: 2}):
        ga.open(store.path)
    futures = []
    for n in range(0, 20, 2):
        with acting_as(first, {ATTEMPTS: 2}):
            futures.append(first.compute(job(n)))
        futures.append(second.compute(job(n + 1)))  # It has changed nothing, and opened nothing.
    assert [future.result(60) for future in futures] == [2, 5] * 10
    assert on_worker(first, lambda: dask.config.get(ATTEMPTS)) == 5


def test_tasks_that_run_at_once_keep_their_own_settings(first, second):
    with dask.config.set({ATTEMPTS: 2}):
        one = first.submit(attempts_in_turns, "a")
    with dask.config.set({ATTEMPTS: 3}):
        other = second.submit(attempts_in_turns, "b")
    assert (one.result(60), other.result(60)) == (2, 3)


def test_one_clients_strictness_and_budget_fail_only_its_own_reads(first, second, store, tmp_path):
    path = tmp_path / "a.zarr"  # zarr-python has to read it, on the CPU.
    layout = {"chunks": (100, 100), "compressors": {"id": "bz2"}, "zarr_format": 2}
    zarr.create_array(path, shape=(100_000, 100_000), dtype="u1", **layout)
    strict = {"gpuarrays.fallback.codec": "raise", BUDGET: "500 kB"}
    with acting_as(first, strict):
        empty, whole = ga.open(path)[0], ga.open(store.path, chunks=-1)[0]
    with acting_as(second):
        ga.open(path)
    for n in (1, 3):
        with acting_as(first, strict):
            refused = first.compute([empty[:n, :n].max(), whole[n:].max()])
        allowed = second.compute([empty[: n + 1, :n].max(), whole[n + 1 :].max()])
        assert [type(each.exception(60)) for each in refused] == [FallbackError, DeviceMemoryError]
        assert [int(each) for each in second.gather(allowed)] == [0, store.values[n + 1 :].max()]


def test_a_worker_keeps_to_the_least_budget_and_to_what_its_clients_agree_on(first, second, store):
    def outside_tasks(client, settings):
        with acting_as(client, settings):
            ga.open(store.path)
        return client.submit(lambda: (device_budget(), attempts()), pure=False).result(60)

    assert outside_tasks(first, {BUDGET: 2e6, ATTEMPTS: 2}) == (2e6, 2)
    assert outside_tasks(second, {BUDGET: 1e6, ATTEMPTS: 2}) == (1e6, 2)
    assert outside_tasks(second, {BUDGET: 1e6}) == (1e6, 5)
    assert outside_tasks(first, {BUDGET: 3e6, ATTEMPTS: 2}) == (1e6, 5)
    with acting_as(first, {BUDGET: 3e6}):
        kept = ga.open(store.path, chunks=200)[0].persist()
        assert int(kept.max().compute()) == store.values.max()
    held = on_worker(first, lambda dask_worker: dask_worker.data.device_bytes)
    assert 0 < held <= 0.4e6 < kept.nbytes

    with acting_as(second, {BUDGET: "lots"}), pytest.warns(ClusterWarning, match="lots"):  # noqa: SIM117
        with pytest.raises(ArgumentError):
            ga.open(store.path, device="cuda")
    assert outside_tasks(first, {BUDGET: 3e6}) == (1e6, 5)

    second.close()
    clusters.until(lambda: outside_tasks(first, {BUDGET: 3e6, ATTEMPTS: 2}) == (3e6, 2))


def test_a_graph_that_is_handed_on_takes_the_settings_of_whoever_computes_it(first, second):
    with dask.config.set({ATTEMPTS: 2}):
        returned = first.submit(lambda job: job[0], [partial(attempts_in_task)]).result(60)
    assert second.submit(returned).result(60) == 5
    assert copy.deepcopy(returned)() == 5


def test_names_and_digests_do_not_depend_on_settings(first, store):
    def describe(array):
        smooth = ga.ndimage.gaussian_filter(array, 2).map_blocks(attempts_in_task, dtype=int)
        opaque = {"job": [attempts_in_task, Holder().attempts, Attempts()]}
        tokens = tokenize(lambda: opaque), tokenize(dict(array.dask))
        return smooth.name, provenance_of(array[::2].sum()).data, tokens, pickle.dumps(opaque)

    level = ga.open(store.path, device="cpu")[0]
    plain = describe(level)
    assert plain[1]
    with acting_as(first, {ATTEMPTS: 2}):
        assert describe(ga.open(store.path, device="cpu")[0]) == plain
        travelled = first.submit(pickle.dumps, partial(attempts_in_task, Attempts())).result(60)
    assert b"remote.attempts" not in travelled
