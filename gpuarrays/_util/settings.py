"""The settings under ``gpuarrays`` in `dask.config`, and checks of such values.

On a worker, a client's settings take precedence over `dask.config`, which they never change.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, TypeVar

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from gpuarrays.errors import ArgumentError

T = TypeVar("T")
Settings = Mapping[str, Any]
"""By their full keys in `dask.config`."""

_DEFAULTS = {
    "gpuarrays.block-size.cpu": "48 MiB",
    "gpuarrays.block-size.cuda": None,
    "gpuarrays.device-budget": None,
    "gpuarrays.workers-per-gpu": 1,
    "gpuarrays.fallback.device": "allow",
    "gpuarrays.fallback.transport": "allow",
    "gpuarrays.fallback.codec": "allow",
    "gpuarrays.fallback.provider": "warn",
    "gpuarrays.progress": True,
    "gpuarrays.remote.attempts": 5,
    "gpuarrays.remote.timeout": "20 s",
}

dask.config.update_defaults(dask.config.set(_DEFAULTS, config={}).config)

_of_task: ContextVar[Settings] = ContextVar("gpuarrays.settings")
_outside_tasks: Settings = {}
_parse_bytes = functools.lru_cache(parse_bytes)


def overrides() -> Settings:
    """The settings that now take precedence over `dask.config`."""
    return _of_task.get(_outside_tasks)


@contextmanager
def overriding(settings: Settings) -> Iterator[None]:
    """Make these the `overrides` of this thread alone, in place of any others."""
    token = _of_task.set(settings)
    try:
        yield
    finally:
        _of_task.reset(token)


def set_process_overrides(settings: Settings) -> None:
    """Make these the `overrides` of all code that is not `overriding` them."""
    global _outside_tasks
    _outside_tasks = settings


def changed_settings() -> Settings:
    """Those that differ from their defaults."""
    values = {key: _get(key, default) for key, default in _DEFAULTS.items()}
    return {key: value for key, value in values.items() if value != _DEFAULTS[key]}


def _get(key: str, default: Any) -> Any:
    settings = overrides()
    return settings[key] if key in settings else dask.config.get(key, default)


def choice(name: str, value: T, allowed: tuple[Any, ...]) -> T:
    """Return `value`, which has to be one of `allowed`."""
    if value not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def byte_size(name: str, value: Any) -> int:
    """Parse a size such as ``"64 MiB"`` or ``2**26``."""
    try:
        size = _parse_bytes(value.item() if getattr(value, "shape", None) == () else value)
    except (ValueError, TypeError, AttributeError, OverflowError):
        size = 0
    if size <= 0:
        raise ArgumentError(f"{name} must be a size such as '64 MiB', not {value!r}")
    return size


def size_setting(name: str) -> int | None:
    key = f"gpuarrays.{name}"
    value = _get(key, None)
    return None if value is None else byte_size(key, value)


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ArgumentError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def count_setting(name: str) -> int:
    key = f"gpuarrays.{name}"
    return count(key, _get(key, _DEFAULTS[key]))


def choice_setting(name: str, allowed: tuple[Any, ...]) -> Any:
    key = f"gpuarrays.{name}"
    return choice(key, _get(key, _DEFAULTS[key]), allowed)


def flag_setting(name: str) -> bool:
    return bool(choice_setting(name, (False, True)))


def seconds_setting(name: str) -> float:
    key = f"gpuarrays.{name}"
    value = _get(key, _DEFAULTS[key])
    try:
        seconds = float(parse_timedelta(value))
    except (ValueError, TypeError, KeyError, IndexError, AttributeError):
        seconds = 0
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"{key} must be a time such as '20 s', not {value!r}")
    return seconds
