"""What a user says about a file that has no header."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class RawArray:
    """Values in C order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """In the file's byte order."""
    offset: int
