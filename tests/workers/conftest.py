import pytest

from tests.support import clusters


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return clusters.Store.write(tmp_path_factory.mktemp("store") / "a.zarr")


@pytest.fixture(scope="module", params=clusters.GPUS)
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def two_on_one_gpu(gpu, tmp_path_factory):
    with clusters.workers_on_one_gpu(gpu, tmp_path_factory.mktemp("workers"), 2) as client:
        yield client
