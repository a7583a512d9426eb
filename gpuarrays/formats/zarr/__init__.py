"""Zarr stores: one image in them, with its metadata. zarr-python parses the structure."""

import base64
import itertools
import json
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import zarr
from zarr.storage import StorePath

from gpuarrays.errors import FormatError, GPUArraysError
from gpuarrays.formats.base import Files, UnreadableError, choose
from gpuarrays.formats.zarr import ngff, placement, transforms
from gpuarrays.formats.zarr.hierarchy import Hierarchy, key_of, labels_of, ome_of, plate_of
from gpuarrays.formats.zarr.level import read_level
from gpuarrays.formats.zarr.store import store_of
from gpuarrays.model import (
    Calibration,
    Channel,
    Choice,
    Description,
    Entry,
    FileKey,
    Layout,
    Level,
    ZarrImage,
)
from gpuarrays.model.axes import UNKNOWN, channel_count, guess_axes, letter_of
from gpuarrays.model.zarr import ATTRIBUTE, LABELS, METHODS, SYSTEMS

_OF_AN_ARRAY = re.compile(r"c|(c\.)?[\d.]+|zarr\.json|icc_profile|\..*")
_KNOWN_VERSION = re.compile(r"0\.[1-6](?!\d)")
_FIELD = re.compile(r"\w+/\w+/\w+")


def read_layout(files: Files, series: Choice | ZarrImage) -> Layout:
    file = files.main
    with _opened(files) as root:
        if isinstance(root, zarr.Array):
            choose(files, -1 if isinstance(series, ZarrImage) else series)
            return _with_extras(file, root, _plain(file, root), ngff.other_attributes(ome_of(root)))
        key = series if isinstance(series, ZarrImage) else _find(files, root, series)
        path, number = (key.group, key.multiscale) if isinstance(key, ZarrImage) else ("", key)
        group = root[path] if path else root
        layout = replace(
            _pyramid(file, group, ome_of(group)["multiscales"][number]),
            series=key_of(path, number),
            plate=plate_of(root),
        )
        above = (str(folder) for folder in PurePosixPath(path).parents[:-1])
        holders = [root, *(node for node in map(root.get, above) if node is not None), group]
        if PurePosixPath(path).parent.name == LABELS:  # The rest describe the labelled image.
            holders = [group]
        others = {k: v for each in holders for k, v in ngff.other_attributes(ome_of(each)).items()}
        if "scene" in others:
            layout = replace(layout, unread=(*layout.unread, "its place in the scene"))
        return _with_extras(file, group, layout, others)


def list_series(files: Files) -> Iterator[Entry]:
    """The label images of a lone image come last, and are left out as a TIFF's photographs are."""
    with _opened(files) as root:
        if isinstance(root, zarr.Array):
            entries: Iterator[Entry] = iter([Entry("0", 0)])
        else:
            count = len(ome_of(root).get("multiscales") or ()) or None
            entries = itertools.islice(Hierarchy(files, root).entries(), count)
    while True:
        with _explained(files):
            entry = next(entries, None)
        if entry is None:
            return
        yield entry


def label_paths(files: Files, group: str) -> dict[str, str | None]:
    with _opened(files) as root:
        labels = {} if isinstance(root, zarr.Array) else labels_of(root[group] if group else root)
        return {name: None if label is None else label.path for name, label in labels.items()}


def unread(files: Files, group: str) -> list[str]:
    with _opened(files) as root:
        if not isinstance(root, zarr.Array):
            return Hierarchy(files, root).unread(group)
    return [
        f"{name} in the store" for name in files.members("") if not _OF_AN_ARRAY.fullmatch(name)
    ]


def unlisted_level(files: Files, path: str, metadata: Any, axes: str) -> Level:
    """An array whose chunks are in a store, though its metadata is not yet."""
    array: Any = zarr.Array(zarr.AsyncArray(metadata, StorePath(store_of(files), path)))
    return read_level(files.main, array, f"array {path}", axes, ours=True, listed=False)


@contextmanager
def _opened(files: Files) -> Iterator[Any]:
    roots = files.members("") if files.main.zipped else [files.main.member]
    version: Any = 3 if "zarr.json" in roots else 2
    with _explained(files):
        yield zarr.open(store_of(files), mode="r", zarr_format=version, use_consolidated=False)


@contextmanager
def _explained(files: Files) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
            yield
    except (GPUArraysError, MemoryError):
        raise
    except UnreadableError as error:
        raise FormatError(f"{files.main.path} cannot be read: {error}") from None
    except Exception as error:  # Damaged metadata makes zarr-python, or us, fail in many ways.
        path = files.main.path
        raise FormatError(f"{path} is a Zarr store that cannot be read: {error!r}") from error


def _find(files: Files, root: zarr.Group, series: Choice) -> int | ZarrImage:
    if series is None:
        series = ome_of(root).get(ATTRIBUTE, {}).get("series")
    if isinstance(series, str) and "plate" in ome_of(root) and _FIELD.fullmatch(series):
        field = root.get(series)
        if field is not None and ome_of(field).get("multiscales"):
            return ZarrImage(series)
    seen = []
    for number, entry in enumerate(Hierarchy(files, root).entries()):
        if entry.kind == "image" if series is None else series in (number, entry.name):
            return entry.series
        seen.append(entry)
    if not seen:
        raise FormatError(
            f"{files.main.path} is a Zarr group with no image; open one of its arrays"
        )
    return seen[choose(files, series, [entry.name for entry in seen])].series


def _plain(file: FileKey, array: Any) -> Layout:
    level = _unnamed(file, array, "level 0", ours=False)
    unread = _unknown_axes(level.axes) if _dimension_names(array) else ()
    guessed = all(letter_of(name) == UNKNOWN for name in _dimension_names(array))
    return Layout(
        "zarr", (level,), edition=_edition(array), axes_are_guessed=guessed, unread=unread
    )


def _unnamed(file: FileKey, array: Any, name: str, *, ours: bool) -> Level:
    if array.ndim < 2:
        raise FormatError(f"{file.path} is an array of shape {array.shape}, which is no image")
    return read_level(
        file, array, name, guess_axes(array.shape, _dimension_names(array)), ours=ours
    )


def _dimension_names(array: Any) -> Any:
    names = getattr(array.metadata, "dimension_names", None)
    return names or array.attrs.get("_ARRAY_DIMENSIONS") or ()


def _unknown_axes(axes: str) -> tuple[str, ...]:
    return ("the names of the axes that are not t, c, z, y or x",) * (UNKNOWN in axes)


def _pyramid(file: FileKey, group: zarr.Group, multiscale: Mapping[str, Any]) -> Layout:
    ome = ome_of(group)
    version = str(ome.get("version", multiscale.get("version", "0.4")))
    if SYSTEMS in multiscale and not _KNOWN_VERSION.match(version):
        raise FormatError(f"{file.path} is OME-Zarr {version}; the newest that is read is 0.6")
    if (version.startswith("0.6") or SYSTEMS in multiscale) and not multiscale.get(SYSTEMS):
        raise FormatError(f"{file.path} is OME-Zarr {version}, but has no {SYSTEMS}")
    axes, datasets = ngff.letters_of(transforms.axes_in(multiscale)), multiscale["datasets"]
    arrays: list[Any] = [group.get(dataset["path"]) for dataset in datasets]
    for dataset, array in zip(datasets, arrays, strict=True):
        if not isinstance(array, zarr.Array) or not 1 < array.ndim == len(axes):
            raise FormatError(f"{file.path} has no array {dataset['path']!r} with axes {axes!r}")
    # A label image of ours may have nothing else to show it.
    ours = ATTRIBUTE in ome or any(multiscale.get("metadata") == m for m in METHODS.values())
    levels = tuple(
        read_level(file, array, f"level {n}", axes, ours=ours) for n, array in enumerate(arrays)
    )
    # Some writers mark a label image only by where they put it.
    among_labels = PurePosixPath(file.path, group.path).parent.name == LABELS
    is_label = "image-label" in ome or (among_labels and "omero" not in ome)
    calibrations, unplaced = placement.calibrations(multiscale, group)
    description = Description(
        name=str(multiscale.get("name") or "") or None,
        calibrations=calibrations,
        channels=ngff.channels(ome, channel_count(axes, levels[0].shape)),
        label=dict(ome.get("image-label", {})) if is_label else None,
        properties=_beside_the_levels(group, multiscale, arrays, ours=ours),
        discrete=multiscale.get("type") == "mode",
        first_view=ngff.first_view(ome),
    )
    listed = ome["omero"].get("channels") if isinstance(ome.get("omero"), dict) else None
    is_unmatched = bool(listed and not description.channels)
    unmatched = ["the list of channels, which does not match the image"] * is_unmatched
    return Layout(
        f"ome-zarr {version}",
        levels,
        description,
        factors=placement.factors(multiscale, levels, group),
        group=group.path,
        edition=_edition(group, *arrays),
        unread=(*_unknown_axes(axes), *unplaced, *unmatched),
    )


def _beside_the_levels(
    group: zarr.Group, multiscale: Mapping[str, Any], arrays: list[Any], *, ours: bool
) -> dict[str, Any]:
    """What other writers note in a pyramid's entry, on its arrays and on its list of labels."""
    found = {} if ours else {"zarr.multiscales.metadata": multiscale.get("metadata")}
    nodes: list[Any] = [node for node in (*arrays, group.get(LABELS)) if node is not None]
    for node in nodes:
        others = ngff.other_attributes(ome_of(node)).items()
        found |= {f"zarr.{node.basename}.{key}": v for key, v in others if key != node.basename}
    return {key: value for key, value in found.items() if value}


def _edition(*nodes: Any) -> int:
    documents = [(node.path, node.metadata.to_dict()) for node in nodes]
    return zlib.crc32(json.dumps(documents, sort_keys=True, default=str).encode())


def _with_extras(file: FileKey, node: Any, layout: Layout, others: Mapping[str, Any]) -> Layout:
    """Add what `to_zarr` stores beyond OME-NGFF, and other writers' attributes as properties."""
    extras, version = node.attrs.get(ATTRIBUTE, {}), node.metadata.zarr_format

    def array(path: str) -> Any:
        return zarr.open_array(node.store_path / path, mode="r", zarr_format=version)

    own = {f"zarr.{key}": value for key, value in others.items()}
    properties = (own | dict(layout.description.properties) | extras.get("properties", {})).items()
    description = replace(
        layout.description,
        properties={key: v if isinstance(v, str) else json.dumps(v) for key, v in properties},
    )
    if path := extras.get("icc_profile"):
        stored = zarr.open(node.store_path / path, mode="r", zarr_format=version)
        description = replace(description, icc_profile=(data := _profile(stored)))
        layout = replace(layout, cut_off=f"{file.path}/{stored.path}" * (data is None))
    if extras.get("discrete"):
        description = replace(description, discrete=True)
    if spacing := extras.get("spacing"):
        steps = {axis: Calibration.micrometres(float(step)) for axis, step in spacing.items()}
        description = replace(description, calibrations=steps)
    if any(names := extras.get("channel_names", ())):
        description = replace(description, channels=tuple(Channel(str(name)) for name in names))
    paths = extras.get("associated", {}).items()
    associated = {name: _unnamed(file, array(path), name, ours=True) for name, path in paths}
    return replace(layout, description=description, associated=associated)


def _profile(node: Any) -> bytes | None:
    """None if its chunk is lost."""
    if isinstance(node, zarr.Group):
        return base64.b64decode(str(node.attrs["base64"]), validate=True)
    absent: set[str] = set()
    store = node.store.watched(lambda data: 0, absent)
    values = zarr.Array(zarr.AsyncArray(node.metadata, StorePath(store, node.path)))[...]
    return None if absent else np.asarray(values).tobytes()
