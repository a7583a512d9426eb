"""The values of attributes. One that is damaged counts as absent.

Text is split and stripped here, since pydicom warns of every UID or number that bends the standard.
"""

from contextlib import suppress
from typing import Any

from pydicom.charset import decode_bytes
from pydicom.datadict import dictionary_VR
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence
from pydicom.tag import Tag
from pydicom.valuerep import ALLOW_BACKSLASH, STR_VR, TEXT_VR_DELIMS

from gpuarrays.formats import text


def value_of(dataset: Dataset, name: str) -> Any:
    with suppress(Exception):  # pydicom parses a value on first use, and fails in many ways.
        return dataset.get(name)
    return None


def items(dataset: Dataset, name: str) -> list[Dataset]:
    value = value_of(dataset, name)
    return list(value) if isinstance(value, Sequence) else []


def item(dataset: Dataset, *names: str) -> Dataset:
    """The first item of a sequence, of a sequence in that, and so on. It may be empty."""
    for name in names:
        dataset = next(iter(items(dataset, name)), Dataset())
    return dataset


def strings(dataset: Dataset, name: str) -> list[str]:
    """Each value of an attribute that holds text or numbers."""
    if (element := dataset.get_item(Tag(name), keep_deferred=True)) is None:
        return []
    if isinstance(element.value, bytes) and (kind := dictionary_VR(name)) in STR_VR:
        whole = _decode(element.value, dataset)
        parts = [whole] if kind in ALLOW_BACKSLASH else whole.split("\\")
        return [part.strip("\0 ") for part in parts]
    if (value := value_of(dataset, name)) is None or isinstance(value, bytes | Sequence):
        return []
    return [*map(str, value if isinstance(value, MultiValue | list) else [value])]


def string(dataset: Dataset, name: str) -> str:
    return next(iter(strings(dataset, name)), "")


def integer(dataset: Dataset, name: str, default: int = 0) -> int:
    return int(text.number(string(dataset, name)) or default)


def _decode(data: bytes, dataset: Dataset) -> str:
    declared = dataset.original_character_set or "latin_1"
    encodings = [declared] if isinstance(declared, str) else list(declared)
    return decode_bytes(data, encodings, TEXT_VR_DELIMS)
