"""Other libraries: those that are optional to install, and the internals of any."""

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


def internal(library: str, owner: Any, path: str) -> Any:
    """Look up something that `library` does not promise to keep, before using or replacing it.

    `path` leads from `owner` through attributes and the keys of dicts, as in "handlers.gather".
    docs/architecture.md lists every such use.
    """
    found = owner
    try:
        for name in path.split("."):
            found = found[name] if isinstance(found, dict) else getattr(found, name)
    except (AttributeError, KeyError):
        module = import_module(library)
        version = getattr(module, "__version__", None) or module.version  # As tornado calls it.
        start = getattr(owner, "__name__", type(owner).__name__)
        raise MissingLibraryError(
            f"{library} {version} has no {start}.{path}, which gpuarrays needs. "
            f"Upgrade gpuarrays, or install an earlier {library}",
            name=library,
        ) from None
    return found
