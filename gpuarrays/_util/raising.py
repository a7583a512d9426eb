"""Raising our error in place of another library's."""

from typing import NoReturn


def raise_alone(error: Exception) -> NoReturn:
    """``from None`` only hides the other, which may hold credentials, or not load on a client."""
    try:
        raise error from None
    finally:
        error.__context__ = None
