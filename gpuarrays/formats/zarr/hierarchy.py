"""The images in a Zarr store: one alone, a bioformats2raw layout, a plate, a well or a scene."""

import itertools
import math
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import zarr
from zarr.core.sync import sync

from gpuarrays.errors import FormatError
from gpuarrays.formats import photographs, text, xml
from gpuarrays.formats.base import Files, UnreadableError, series_names
from gpuarrays.formats.zarr import ngff, placement, transforms
from gpuarrays.model import Entry, Plate, ZarrImage
from gpuarrays.model.zarr import (
    ATTRIBUTE,
    INDEX,
    LABELS,
    LAYOUT,
    OME_XML,
    ROOT_FILES,
    SYSTEMS,
    TRANSFORMS,
)


def ome_of(node: Any) -> Mapping[str, Any]:
    """OME-NGFF 0.5 nests its attributes, though not every writer does."""
    attributes: dict[str, Any] = dict(node.attrs)
    nested = attributes.pop("ome", {})
    return attributes | dict(nested)


def key_of(group: str, multiscale: int) -> int | ZarrImage:
    return ZarrImage(group, multiscale) if group else multiscale


def plate_of(root: zarr.Group) -> Plate | None:
    if (plate := ome_of(root).get("plate")) is None:
        return None
    with suppress(KeyError, TypeError):
        return Plate(*(tuple(str(e["name"]) for e in plate[key]) for key in ("rows", "columns")))
    return Plate((), ())


def labels_of(image: zarr.Group) -> dict[str, zarr.Group | None]:
    """None stands for one that is listed, and not there."""
    group = _group(image, LABELS)
    names = () if group is None else ome_of(group).get(LABELS, ())
    return {name: _group(group, name) for name in names}


class Hierarchy:
    """Groups are opened only as far as they are asked for, since a plate has thousands."""

    def __init__(self, files: Files, root: zarr.Group) -> None:
        self._files, self._root = files, root
        self._folders: set[str] = set()
        self._known: set[str] = set()
        self._absent: list[str] = []

    def entries(self) -> Iterator[Entry]:
        """In the order of their numbers, in which labels follow their image."""
        return self._below(self._root, None)

    def unread(self, group: str) -> list[str]:
        """What is in a group's folder beside the images, and what its metadata lists in vain."""
        top = _group(self._root, group) if group else self._root
        assert top is not None
        list(self._below(top, None))
        strays, unlisted = [], False
        for folder in sorted(self._folders):
            names = self._files.members(folder)
            unlisted |= not names
            paths = (
                posixpath.join(folder, n) for n in names if n not in ROOT_FILES and n[0] != "."
            )
            strays += [path for path in paths if path not in self._known]
        return [
            *(f"{path} in the store" for path in strays),
            *(f"{path}, which the store lists and does not hold" for path in self._absent),
            *["whatever else is in the store, which cannot be listed"] * unlisted,
        ]

    def _below(self, group: zarr.Group, name: str | None) -> Iterator[Entry]:
        """`name` is that of the group's image, if its path is not."""
        ome = ome_of(group)
        self._note(group.path, is_folder=True)
        if multiscales := ome.get("multiscales"):
            yield from self._image(group, multiscales, name or group.path)
        elif listed := ome.get("plate", {}).get("wells") or ome.get("well", {}).get("images"):
            for item in listed:
                number = item.get("acquisition")
                for child in self._child(group, item["path"]):
                    for entry in self._below(child, None):
                        yield replace(entry, acquisition=number) if type(number) is int else entry
        elif LAYOUT in ome:
            yield from self._collection(group)
        elif scene := ome.get("scene"):
            links = itertools.product(scene[TRANSFORMS], ("input", "output"))
            for path in dict.fromkeys(transforms.end_of(*each)[0] for each in links):
                if path and PurePosixPath(path).parent.name != LABELS:
                    for child in self._child(group, path):
                        yield from self._below(child, None)

    def _image(self, group: zarr.Group, multiscales: Any, name: str) -> Iterator[Entry]:
        extras: Any = group.attrs.get(ATTRIBUTE, {})
        arrays = [dataset["path"] for each in multiscales for dataset in each.get("datasets", ())]
        if SYSTEMS in multiscales[0]:  # Parameters, which are read or named.
            arrays.append(TRANSFORMS)
        if extras:  # Our XML says nothing that the image does not.
            arrays.append(INDEX)
        for path in (*arrays, extras.get("icc_profile"), *extras.get("associated", {}).values()):
            if path:
                self._note(posixpath.join(group.path, path), is_folder=False)
        titles = series_names([str(each.get("name") or "") for each in multiscales])
        for number, title in enumerate(titles):
            own = f"{name} ({title})" if name and number else name or title
            yield Entry(own, key_of(group.path, number))
        for label, child in labels_of(group).items():
            path = posixpath.join(group.path, LABELS, label)
            if child is None:
                self._absent.append(path)
            elif child.path != group.path:
                yield from (replace(entry, kind="labels") for entry in self._below(child, None))

    def _collection(self, group: zarr.Group) -> Iterator[Entry]:
        index = _group(group, INDEX)
        if paths := index is not None and ome_of(index).get("series"):
            children = [child for path in paths for child in self._child(group, path)]
        else:
            numbered = (_group(group, str(number)) for number in itertools.count())
            children = list(iter(lambda: next(numbered), None))
        if ATTRIBUTE in group.attrs:  # Ours says nothing that the images do not.
            self._note(posixpath.join(group.path, INDEX), is_folder=False)
        titles = [
            str((ome_of(c).get("multiscales") or [{}])[0].get("name") or "") for c in children
        ]
        if not all(titles) and len(described := _names_in_xml(group)) == len(titles):
            titles = [title or other for title, other in zip(titles, described, strict=True)]
        roles: list[str | None] = [None] * len(titles)
        if any(map(photographs.may_name_one, titles)):
            roles = photographs.roles_of([*map(_sketch, children, titles)])
        for child, role, name in zip(children, roles, series_names(titles), strict=True):
            for entry in self._below(child, name):
                yield replace(entry, kind="photograph") if role else entry

    def _child(self, parent: zarr.Group, path: str) -> Iterator[zarr.Group]:
        """Parts of plates are passed round, but a conversion of ours wrote all that it lists."""
        if (child := _group(parent, path)) is None:
            path = posixpath.join(parent.path, path)
            if ATTRIBUTE in self._root.attrs:
                raise FormatError(f"{self._files.main.path} is not whole: it has lost {path}")
            self._absent.append(path)
        elif child.path != parent.path:
            yield child

    def _note(self, path: str, *, is_folder: bool) -> None:
        """The folders between the first that was noted and this path are the hierarchy's too."""
        above = [str(folder) for folder in PurePosixPath(path).parents[:-1]]
        between = itertools.takewhile(lambda f: f not in self._folders, above)
        folders = [*(between if self._folders else ()), *[path] * is_folder]
        self._folders.update(folders)
        self._known.update([path, *folders])


def _group(parent: Any, path: str) -> zarr.Group | None:
    return found if isinstance(found := parent.get(path), zarr.Group) else None


def _sketch(image: zarr.Group, name: str) -> photographs.Sketch:
    """Whatever is wrong with an image is reported when it is opened."""
    with suppress(LookupError, TypeError, ValueError, UnreadableError):
        multiscale = ome_of(image)["multiscales"][0]
        array: Any = image[multiscale["datasets"][0]["path"]]
        axes = ngff.letters_of(transforms.axes_in(multiscale))
        lengths = dict(zip(axes, array.shape, strict=True))
        y, x, c = lengths.pop("y"), lengths.pop("x"), lengths.pop("c", 1)
        is_calibrated = placement.calibrations(multiscale, image)[0]["x"].step != 1
        planes = math.prod(lengths.values())
        return photographs.Sketch(name, y, x, c, planes, array.dtype.name, is_calibrated)
    return photographs.Sketch(name, 0, 0, 0, 0, "", is_calibrated=False)


def _names_in_xml(group: zarr.Group) -> list[str]:
    """Early versions of bioformats2raw name an image, even the label's photograph, only there."""
    if (data := sync((group.store_path / INDEX / OME_XML).get())) is not None:
        with suppress(xml.InvalidXmlError):
            root = xml.parse(text.decode(data.to_bytes()))
            return [image.get("Name", "") for image in root.iterfind("Image")]
    return []
