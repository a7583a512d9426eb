"""Reads annotations, in whichever format a file's content shows."""

import os
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

from gpuarrays._util.optional import require
from gpuarrays.errors import FormatError, GPUArraysError
from gpuarrays.formats.base import UnreadableError
from gpuarrays.shapes import annotation_xml, qupath
from gpuarrays.shapes.drawn import repaired
from gpuarrays.storage.location import files_round, key_of

_EXTRA = "gpuarrays[shapes]"
_COLUMNS = ("geometry", "classification", "name", "objectType")
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
_START = 4096
_OPENING = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*([<{[])")
"""The first character of XML or JSON, in any of those encodings."""
_UNKNOWN = "it is not GeoJSON, GeoParquet, or the XML of ASAP or Aperio"


def read(path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Read annotations from QuPath's GeoJSON, GeoParquet, ASAP's XML or Aperio's XML.

    An outline that crosses itself is repaired, and keeps all the area that it goes round.

    Parameters
    ----------
    path
        A file or a URL. Its content tells the format.
    storage_options
        For a URL, as in `gpuarrays.open`.

    Returns
    -------
    A GeoDataFrame in pixels of level 0, with no CRS. It has the columns "geometry",
    "classification", "name" and "objectType", and one for each measurement. Cells from QuPath add
    "nucleusGeometry", and shapes that are not on the first plane add "z", "t" or "c". A file that
    has them adds "objectID", "isLocked", "color" and "classificationColor".

    Raises
    ------
    FormatError
        If the file has another format or is damaged. The message names the place.

    Examples
    --------
    >>> regions = ga.shapes.read("notes.geojson")
    >>> tumour = regions[regions.classification == "Tumor"]
    """
    geopandas, file = require("geopandas", _EXTRA), key_of(path, storage_options)
    try:
        if file.folder:
            raise UnreadableError("it is a folder")
        with files_round(file).open(file) as stream:
            start = stream.read(_START)
            stream.seek(0)
            if start.startswith(b"PAR1"):
                return _from_parquet(geopandas, stream)
            # A slide that is passed by mistake is not read to its end.
            if not (opening := _OPENING.match(start)):
                packed = start.startswith((b"PK", b"\x1f\x8b"))
                raise UnreadableError("it is compressed; unpack it" if packed else _UNKNOWN)
            text = _decoded(stream.read())
        rows = annotation_xml.rows_of(text) if opening[1] == b"<" else qupath.rows_of(text)
        table = require("pandas", _EXTRA).DataFrame(rows)
    except (UnreadableError, UnicodeError) as error:
        raise FormatError(f"cannot read annotations from {file.path}: {error}") from None
    table = table.reindex(columns=[*dict.fromkeys([*_COLUMNS, *table.columns])])
    for name in {"geometry", qupath.NUCLEUS} & {*table.columns}:
        table[name] = repaired(geopandas.GeoSeries(table[name].astype(object)))
    return geopandas.GeoDataFrame(table.astype(dict.fromkeys(_COLUMNS[1:], object)))


def _decoded(data: bytes) -> str:
    found = require("charset_normalizer", _EXTRA).from_bytes(data, cp_isolation=_ENCODINGS).best()
    if found is None:
        raise UnreadableError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(found)


def _from_parquet(geopandas: Any, stream: BinaryIO) -> Any:
    pyarrow, shapely = require("pyarrow", _EXTRA), require("shapely", _EXTRA)
    faults = ValueError, OSError, LookupError, TypeError, AttributeError, RuntimeError
    try:
        table = geopandas.read_parquet(stream)
    except (*faults, pyarrow.ArrowException, shapely.errors.ShapelyError) as error:
        if isinstance(error, GPUArraysError | MemoryError):
            raise
        raise UnreadableError(f"it is not valid GeoParquet ({error})") from None
    if table.active_geometry_name != "geometry" and "geometry" not in table:
        table = table.rename_geometry("geometry")
    # A file that states no CRS would be in degrees, by GeoParquet's default.
    for name in table.columns[table.dtypes == "geometry"]:
        table[name].array.crs = None
    return table.assign(**{name: None for name in _COLUMNS if name not in table})
