"""The images of a file, and the ways to say which one is meant."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np


@dataclass(frozen=True)
class RawArray:
    """What a user says about a file that has no header. Its values are in C order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """In the file's byte order."""
    offset: int


@dataclass(frozen=True)
class ZarrImage:
    """An image below a store's root. Finding it by its number would open all those before it."""

    group: str
    multiscale: int = 0


Choice: TypeAlias = int | str | None
"""An image of a file, by its number or its name. None is the one that the named file holds."""
Series: TypeAlias = Choice | RawArray | ZarrImage


@dataclass(frozen=True)
class Entry:
    """One image in the list of a file's."""

    name: str
    series: int | ZarrImage
    kind: Literal["image", "labels", "photograph"] = "image"
    acquisition: int | None = None
    """Of a field in a plate that was imaged several times."""
