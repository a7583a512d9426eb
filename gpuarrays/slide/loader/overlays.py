"""The arguments ``mask`` and ``labels``: something that lies over each of a loader's slides."""

from collections.abc import Sequence
from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.masks import covers
from gpuarrays.graph.polygons import are_shapes
from gpuarrays.slide.dataarrays import are_dataarrays, with_dataarrays
from gpuarrays.slide.derived import Pyramid, scale_over, with_pixels
from gpuarrays.slide.metadata import Corrections


def as_overlays(name: str, given: Any, slides: Sequence[Pyramid], single: bool) -> list[Any]:
    """For each slide: None, shapes, or a pyramid over its extent."""
    values = [given] * len(slides) if single or given is None else given
    if not isinstance(values, list | tuple) or len(values) != len(slides):
        raise ArgumentError(f"{name} must be a list, with one for each of {len(slides)} slides")
    try:
        return list(map(_over, slides, values))
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None


def plane_shape(slide: Pyramid, level: int = 0) -> tuple[int, ...]:
    return tuple(slide.shapes[level][axis] for axis in slide.plane)


def _over(slide: Pyramid, value: Any) -> Any:
    if value is None or are_shapes(value):
        return value
    derive = with_dataarrays if are_dataarrays(value) else with_pixels
    other = getattr(value, "_pyramid", None) or derive(slide, value, Corrections(None, {}, None))
    scale_over(slide, other, 0)
    size, own = plane_shape(other), [plane_shape(slide, n) for n in range(len(slide.shapes))]
    if size not in own and not covers(size, own[0]):
        raise ArgumentError(f"y and x of {size} cannot cover those of {slide.name}, {own[0]}")
    return other
