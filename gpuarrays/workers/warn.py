"""Warnings that reach the user from a task, wherever it runs."""

import logging
import warnings
from typing import Literal

from gpuarrays._util.optional import loaded
from gpuarrays._util.settings import choice_setting
from gpuarrays.errors import FallbackError, FallbackWarning

_logger = logging.getLogger("gpuarrays")


def warn(warning: Warning) -> None:
    """Issue a warning. On a worker, distributed repeats it on the client."""
    getattr(loaded("distributed"), "warn", warnings.warn)(warning, stacklevel=2)


def fall_back(kind: Literal["device", "transport", "codec", "provider"], message: str) -> None:
    """Announce a slower route: log it, and warn or raise if the settings say so."""
    policy = choice_setting(f"fallback.{kind}", ("allow", "warn", "raise"))
    if policy == "raise":
        raise FallbackError(f"{message} (gpuarrays.fallback.{kind} is 'raise')")
    if policy == "warn":
        warn(FallbackWarning(message))
    _logger.info(message)
