"""What has been parsed of a file, kept so that opening each of its series does not repeat it."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Generic, TypeVar

from gpuarrays.model import FileKey

T = TypeVar("T")


class Memo(Generic[T]):
    """One value for each of the last `most` files. Threads that ask together may each make it."""

    def __init__(self, most: int) -> None:
        self._slot: Callable[[FileKey], list[T]] = lru_cache(most)(lambda _: [])

    def get(self, file: FileKey, make: Callable[[], T]) -> T:
        # The edition differs from one series to the next.
        if not (slot := self._slot(replace(file, edition=0) if file.edition else file)):
            slot.append(make())
        return slot[0]
