"""Settings under ``gpuarrays`` in `dask.config`, and the fallbacks that they govern."""

import logging
import math
import warnings
from numbers import Integral
from typing import Any, Literal, TypeVar

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from gpuarrays._util.optional import loaded
from gpuarrays.errors import ArgumentError, FallbackError, FallbackWarning

T = TypeVar("T")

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

_logger = logging.getLogger("gpuarrays")


def offer_cluster_keys() -> None:
    """Let a plain `distributed.Client` find the keys of this user's `gpuarrays.cluster`.

    It cannot be one of the defaults, which distributed would replace when it is imported.
    """
    if not dask.config.get(name := "distributed.client.security-loader", None):
        dask.config.set({name: "gpuarrays.deploy.keys.load_security"})


offer_cluster_keys()


def choice(name: str, value: T, allowed: tuple[Any, ...]) -> T:
    """Return `value`, which has to be one of `allowed`."""
    if value not in allowed:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def byte_size(name: str, value: Any) -> int:
    """Parse a size such as ``"64 MiB"`` or ``2**26``."""
    try:
        size = parse_bytes(value.item() if getattr(value, "shape", None) == () else value)
    except (ValueError, AttributeError, OverflowError):
        size = 0
    if size <= 0:
        raise ArgumentError(f"{name} must be a size such as '64 MiB', not {value!r}")
    return size


def size_setting(name: str) -> int | None:
    key = f"gpuarrays.{name}"
    value = dask.config.get(key, None)
    return None if value is None else byte_size(key, value)


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ArgumentError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def count_setting(name: str) -> int:
    key = f"gpuarrays.{name}"
    return count(key, dask.config.get(key, _DEFAULTS[key]))


def flag_setting(name: str) -> bool:
    key = f"gpuarrays.{name}"
    return bool(choice(key, dask.config.get(key, _DEFAULTS[key]), (False, True)))


def seconds_setting(name: str) -> float:
    key = f"gpuarrays.{name}"
    value = dask.config.get(key, _DEFAULTS[key])
    try:
        seconds = float(parse_timedelta(value))
    except (ValueError, TypeError, KeyError, IndexError, AttributeError):
        seconds = 0
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"{key} must be a time such as '20 s', not {value!r}")
    return seconds


def changed_settings() -> dict[str, Any]:
    """Those that differ from their defaults."""
    values = {key: dask.config.get(key, default) for key, default in _DEFAULTS.items()}
    return {key: value for key, value in values.items() if value != _DEFAULTS[key]}


def fall_back(kind: Literal["device", "transport", "codec", "provider"], message: str) -> None:
    """Announce a slower route: log it, and warn or raise if the settings say so."""
    key = f"gpuarrays.fallback.{kind}"
    policy = choice(key, dask.config.get(key, _DEFAULTS[key]), ("allow", "warn", "raise"))
    if policy == "raise":
        raise FallbackError(f"{message} ({key} is 'raise')")
    if policy == "warn":
        warn(FallbackWarning(message))
    _logger.info(message)


def warn(warning: Warning) -> None:
    """Issue a warning from a task. On a worker, distributed repeats it on the client."""
    getattr(loaded("distributed"), "warn", warnings.warn)(warning, stacklevel=2)
