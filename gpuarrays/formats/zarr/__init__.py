"""Zarr stores: the images in them, and their metadata. zarr-python parses the structure."""

import itertools
import json
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import zarr
from zarr.storage import StorePath

from gpuarrays.errors import FormatError, GPUArraysError
from gpuarrays.formats.base import Files, check_series
from gpuarrays.formats.zarr import ngff
from gpuarrays.formats.zarr.level import read_level
from gpuarrays.formats.zarr.store import store_of
from gpuarrays.model import Calibration, Channel, Description, FileKey, Layout, Level
from gpuarrays.model.axes import channel_count, guess_axes
from gpuarrays.model.zarr import ATTRIBUTE, LABELS

_UNDERSTOOD = (ATTRIBUTE, "ome", "multiscales", "omero", "image-label", "_ARRAY_DIMENSIONS")
"""Other attributes become properties."""


def read_layout(files: Files, series: int) -> Layout:
    file = files.main
    with _opened(files) as root:
        images: Any = iter([(root, {})]) if isinstance(root, zarr.Array) else _images(root)
        found = list(itertools.islice(images, max(0, series) + 1))
        if not found:
            raise FormatError(f"{file.path} is a Zarr group with no image; open one of its arrays")
        if not 0 <= series < len(found):
            check_series(files, series, len(found) + len(list(images)))
        node, multiscale = found[series]
        layout = _pyramid(file, node, multiscale) if multiscale else _plain(file, node)
        return _with_extras(file, node, layout)


def label_paths(files: Files, group: str) -> dict[str, str]:
    with _opened(files) as root:
        if isinstance(root, zarr.Array):
            return {}
        return {name: label.path for name, label in _labels(root[group] if group else root)}


def unlisted_level(files: Files, path: str, metadata: Any, axes: str) -> Level:
    """An array whose chunks are in a store, though its metadata is not yet."""
    array: Any = zarr.Array(zarr.AsyncArray(metadata, StorePath(store_of(files), path)))
    return read_level(files.main, array, f"array {path}", axes)


@contextmanager
def _opened(files: Files) -> Iterator[Any]:
    try:
        with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
            yield zarr.open(store_of(files), mode="r", use_consolidated=False)
    except (GPUArraysError, MemoryError):
        raise
    except Exception as error:  # Damaged metadata makes zarr-python, or us, fail in many ways.
        path = files.main.path
        raise FormatError(f"{path} is a Zarr store that cannot be read: {error!r}") from error


def _ome(group: zarr.Group) -> Mapping[str, Any]:
    """OME-NGFF 0.5 nests its attributes, though not every writer does."""
    attributes: dict[str, Any] = dict(group.attrs)
    return attributes | dict(attributes.get("ome", {}))


def _images(group: zarr.Group) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Each image under a group, with its ``multiscales`` entry. Labels follow their image."""
    ome = _ome(group)
    if multiscales := ome.get("multiscales"):
        yield from ((group, multiscale) for multiscale in multiscales)
        children: Any = (label for _, label in _labels(group))
    elif listed := ome.get("plate", {}).get("wells") or ome.get("well", {}).get("images"):
        children = (group.get(entry["path"]) for entry in listed)
    elif "bioformats2raw.layout" in ome:
        numbered = (group.get(str(number)) for number in itertools.count())
        paths = (
            _ome(index).get("series") if isinstance(index := group.get("OME"), zarr.Group) else []
        )
        children = map(group.get, paths) if paths else iter(lambda: next(numbered), None)
    else:
        children = ()
    for child in children:
        if isinstance(child, zarr.Group) and child.path != group.path:
            yield from _images(child)


def _labels(image: zarr.Group) -> Iterator[tuple[str, zarr.Group]]:
    if isinstance(group := image.get(LABELS), zarr.Group):
        for name in _ome(group).get("labels", ()):
            if isinstance(label := group.get(name), zarr.Group):
                yield name, label


def _plain(file: FileKey, array: Any) -> Layout:
    return Layout("zarr", (_unnamed(file, array, "level 0"),), edition=_edition(array))


def _unnamed(file: FileKey, array: Any, name: str) -> Level:
    if array.ndim < 2:
        raise FormatError(f"{file.path} is an array of shape {array.shape}, which is no image")
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return read_level(file, array, name, guess_axes(array.shape, names or ()))


def _pyramid(file: FileKey, group: zarr.Group, multiscale: Mapping[str, Any]) -> Layout:
    ome = _ome(group)
    version = str(ome.get("version", multiscale.get("version", "0.4")))
    if "coordinateSystems" in multiscale:
        raise FormatError(f"{file.path} is OME-Zarr {version}; the newest that is read is 0.5")
    axes, datasets = ngff.axes_of(multiscale), multiscale["datasets"]
    arrays: list[Any] = [group.get(dataset["path"]) for dataset in datasets]
    for dataset, array in zip(datasets, arrays, strict=True):
        if not isinstance(array, zarr.Array) or not 1 < array.ndim == len(axes):
            raise FormatError(f"{file.path} has no array {dataset['path']!r} with axes {axes!r}")
    levels = tuple(read_level(file, array, f"level {n}", axes) for n, array in enumerate(arrays))
    # Some writers mark a label image only by where they put it.
    among_labels = PurePosixPath(file.path, group.path).parent.name == LABELS
    is_label = "image-label" in ome or (among_labels and "omero" not in ome)
    description = Description(
        name=str(multiscale.get("name") or "") or None,
        calibrations=ngff.calibrations(multiscale, axes),
        channels=ngff.channels(ome, channel_count(axes, levels[0].shape)),
        label=dict(ome.get("image-label", {})) if is_label else None,
    )
    downsamples = ngff.downsamples(multiscale, levels)
    return Layout(
        f"ome-zarr {version}",
        levels,
        description,
        {},
        downsamples,
        group.path,
        _edition(group, *arrays),
    )


def _edition(*nodes: Any) -> int:
    documents = [(node.path, node.metadata.to_dict()) for node in nodes]
    return zlib.crc32(json.dumps(documents, sort_keys=True, default=str).encode())


def _with_extras(file: FileKey, node: Any, layout: Layout) -> Layout:
    """Add what `to_zarr` stores beyond OME-NGFF."""
    extras = node.attrs.get(ATTRIBUTE, {})

    def array(path: str) -> Any:
        return zarr.open_array(node.store_path / path, mode="r")

    profile = extras.get("icc_profile")
    own = {f"zarr.{key}": value for key, value in node.attrs.items() if key not in _UNDERSTOOD}
    properties = (own | extras.get("properties", {})).items()
    description = replace(
        layout.description,
        properties={key: v if isinstance(v, str) else json.dumps(v) for key, v in properties},
        icc_profile=array(profile)[...].tobytes() if profile else None,
    )
    if spacing := extras.get("spacing"):
        steps = {axis: Calibration.micrometres(float(step)) for axis, step in spacing.items()}
        description = replace(description, calibrations=steps)
    if any(names := extras.get("channel_names", ())):
        description = replace(description, channels=tuple(Channel(str(name)) for name in names))
    paths = extras.get("associated", {})
    associated = {name: _unnamed(file, array(path), name) for name, path in paths.items()}
    return replace(layout, description=description, associated=associated)
