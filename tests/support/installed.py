"""Tests of entry points, which exist only if the package was installed."""

from importlib.metadata import PackageNotFoundError, distribution

import pytest


def need_metadata():
    """Skips where the package is only on the path. CI installs it."""
    try:
        distribution("gpuarrays")
    except PackageNotFoundError:
        pytest.skip("gpuarrays is not installed, so it has no entry points")
