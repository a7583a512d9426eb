"""Writes docs/api.md from the docstrings. A test fails if that page is out of date."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = (
    *("", ".ndimage", ".color", ".stats", ".fft", ".kernels"),
    *(".interop.torch", ".interop.dali", ".interop.onnx", ".filesystem", ".errors"),
)
_SECTION = re.compile(r"^(\w[\w ]*)\n-{4,}\n", re.MULTILINE)
_ITEM = re.compile(r"^(\S.*)\n((?:(?: {4}.*)?\n)*)", re.MULTILINE)
_LISTS = ("Parameters", "Attributes", "Raises", "Warns")


def public(*suffixes: str) -> Iterator[tuple[str, Any]]:
    """Each module, and after it its functions and classes, each with its methods."""
    for suffix in suffixes or MODULES:
        module = import_module(f"gpuarrays{suffix}")
        yield f"ga{suffix}", module
        for name in module.__all__:
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield f"ga{suffix}.{name}", value
            for key, member in _members(value, module.__all__) if inspect.isclass(value) else ():
                yield f"{name}.{key}", member


def _members(kind: type, exported: list[str]) -> Iterator[tuple[str, Any]]:
    """A base class that is public has an entry of its own."""
    bases = [base for base in kind.__mro__[1:] if base.__name__ not in exported]
    for base in [kind, *(base for base in bases if base.__module__.startswith("gpuarrays"))]:
        for key, member in vars(base).items():
            function = inspect.isfunction(getattr(member, "__func__", member))
            if (function or isinstance(member, property)) and (key[0] != "_" or key == "__call__"):
                yield key, getattr(kind, key)


def docstring(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"An array of shape {value.shape}."
    return inspect.getdoc(value) or ""


def _signature(value: Any) -> str:
    """It is empty for what users do not call."""
    if not callable(value) or "Get one from" in " ".join(docstring(value).split()):
        return ""
    if inspect.isclass(value) and issubclass(value, BaseException):
        return ""
    given = inspect.signature(value).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return re.sub(r"<class '([\w.]+)'>", r"\1", str(inspect.Signature(plain)))


def _markdown(docstring: str) -> str:
    """From numpydoc."""
    summary, *rest = _SECTION.split(docstring.replace("``", "`") + "\n")
    parts = [summary.strip()]
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
        elif title in _LISTS:
            items = (f"- `{name}`: {' '.join(text.split())}" for name, text in _ITEM.findall(body))
            lines = [textwrap.fill(item, 100, subsequent_indent="  ") for item in items]
            parts.append(f"{title}:\n\n" * (title != "Parameters") + "\n".join(lines))
        else:
            parts.append(textwrap.fill(f"{title}: {' '.join(body.split())}", 100))
    return "\n\n".join(parts)


def page() -> str:
    anchors = (f"[`ga{suffix}`](#ga{suffix.replace('.', '')})" for suffix in MODULES)
    parts = [
        "# API reference",
        "`python scripts/api_reference.py` writes this page from the docstrings. "
        "`ga` is `gpuarrays`,\nand `slide` is a result of `ga.open`.",
        ",\n".join(anchors),
    ]
    for name, value in public():
        depth = 2 if inspect.ismodule(value) else 3 if name.startswith("ga.") else 4
        parts.append(f"{'#' * depth} `{name}`")
        if signature := _signature(value):
            call = name.removesuffix(".__call__").rpartition(".")[2] + signature
            parts.append(f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```")
        parts.append(_markdown(docstring(value)))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
