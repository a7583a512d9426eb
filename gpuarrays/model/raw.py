"""What a user says about a file that has no header."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np


@dataclass(frozen=True)
class RawArray:
    """Values in C order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """In the file's byte order."""
    offset: int


Choice: TypeAlias = int | str | None
"""An image of a file, by its number or its name. None is the one that the named file holds."""
Series: TypeAlias = Choice | RawArray
