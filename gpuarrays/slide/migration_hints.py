"""Answers for code that takes a slide for OpenSlide's, or for an array."""

from typing import TYPE_CHECKING, Any, NoReturn, Self

NOT_AN_ARRAY = "a slide is a sequence of levels, and slide[0] is the finest, as a dask array"

_ARRAY_NAMES = "astype chunks compute dtype max mean min ndim shape sum"
_HINTS = {
    "associated_images": "use slide.associated",
    "close": "it keeps no file open, so there is nothing to close",
    "color_profile": "use slide.icc_profile",
    "dimensions": "use slide[0].shape, which has the height before the width",
    "get_best_level_for_downsample": "see slide.downsamples, or give read_patches an mpp",
    "get_thumbnail": "use slide.thumbnail(size)",
    "level_count": "use len(slide)",
    "level_dimensions": "use slide[level].shape, which has the height before the width",
    "level_downsamples": "use slide.downsamples",
    "metadata": "use slide.properties",
    "resolutions": "use len(slide), slide[level].shape and slide.downsamples",
} | {name: f"{NOT_AN_ARRAY}: use slide[0].{name}" for name in _ARRAY_NAMES.split()}


class MigrationHints:
    """A base of `Slide`. It allows ``with``, and says what to use for a name that it lacks."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """No file is open."""

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        # NumPy would otherwise read every level into memory.
        raise TypeError(f"{NOT_AN_ARRAY}. For a picture, use ga.plot(slide) or slide.thumbnail().")

    if not TYPE_CHECKING:  # Or type checkers would accept any name.

        def __getattr__(self, name: str) -> Any:
            if name in _HINTS:
                raise AttributeError(f"a Slide has no attribute {name!r}; {_HINTS[name]}")
            return object.__getattribute__(self, name)
