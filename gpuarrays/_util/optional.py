"""Libraries that are optional to install."""

import sys
from importlib import import_module
from typing import Any

from gpuarrays.errors import MissingLibraryError


def require(module: str, install: str) -> Any:
    """Import a module, or say what to ``pip install`` for it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # It is there, and lacks something of its own.
        message = f"this needs {module}, which is not installed: pip install {install}"
        raise MissingLibraryError(message, name=module) from None


def loaded(module: str) -> Any:
    """A module that is imported already, or None.

    One that another thread is still importing lacks some names, and nothing can be using it yet.
    """
    found = sys.modules.get(module)
    return None if getattr(getattr(found, "__spec__", None), "_initializing", False) else found
