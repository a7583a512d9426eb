"""Gathers a kernel's files, headers and macros into one text."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.kernels.headers import Paster

PathLike = str | os.PathLike[str]

_MACRO_NAME = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.ASCII)
_LEAVES_ITS_LINE = re.compile(r"[\n\r\0]|/\*|\\\s*$")
_ONLY_IN_CODE = re.compile(r"[\n{;]|^\s*#")


def gather(source: Any, macros: Mapping[str, Any] | None, include_dirs: Any) -> str:
    parts = _several(source)
    if not parts or not all(isinstance(part, str | os.PathLike) for part in parts):
        raise ArgumentError(f"source must be code, a path, or a list of them, not {source!r}")
    if not isinstance(macros, Mapping | None):
        raise ArgumentError(f"macros must map names to values, not {macros!r}")
    folders = _several(include_dirs)
    for folder in folders:
        if not (isinstance(folder, str | os.PathLike) and _path(folder).is_dir()):
            raise ArgumentError(f"include_dirs has {folder!r}, which is not a folder")
    paster = Paster([_path(folder) for folder in folders])
    texts = [
        paster.code(part)
        if isinstance(part, str) and _ONLY_IN_CODE.search(part)
        else paster.file(_path(part))
        for part in parts
    ]
    return "".join([*(_define(*macro) for macro in (macros or {}).items()), *texts])


def own_text(name: str) -> str:
    """One of the files beside this module."""
    return f'#line 1 "{name}"\n{Path(__file__).with_name(name).read_text()}'


def _path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _define(name: Any, value: Any) -> str:
    """What ``-D`` would do. As an option, a value with spaces would become further options."""
    if not (isinstance(name, str) and _MACRO_NAME.fullmatch(name)):
        raise ArgumentError(f"{name!r} cannot be the name of a macro")
    if value is None or isinstance(value, int | np.integer | np.bool_):
        text = str(1 if value is None else int(value))
    elif isinstance(value, float | np.float32) and math.isfinite(value):
        text = repr(float(value)) + "f" * isinstance(value, np.float32)
    elif isinstance(value, str) and not _LEAVES_ITS_LINE.search(value):
        text = value
    else:
        raise ArgumentError(
            f"the macro {name} must be a finite number, or one line with no comment, not {value!r}"
        )
    return f"#define {name} {text}\n"
