"""Errors on their way from a worker."""

import pytest

import gpuarrays as ga


@pytest.mark.parametrize("name", ga.errors.__all__)
def test_every_error_keeps_its_type_on_the_way_from_a_worker(name):
    from distributed.core import clean_exception, error_message

    error = getattr(ga.errors, name)("the reason")
    _, arrived, _ = clean_exception(error_message(error)["exception"].data)
    assert (type(arrived), str(arrived)) == (type(error), "the reason")
