"""A slide as a notebook shows it.

Notebooks get passed on, so the label, the macro image and the properties are left out: they may
name a patient.
"""

import base64
import html
import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import imagecodecs
from dask.utils import format_bytes

from gpuarrays import codecs, reader
from gpuarrays._util.printing import listed, printable
from gpuarrays.errors import GPUArraysError
from gpuarrays.graph import LevelSource
from gpuarrays.model import Level, TiledLevel
from gpuarrays.model.axes import channel_count
from gpuarrays.slide.derived import Pyramid
from gpuarrays.slide.preview import colours
from gpuarrays.slide.preview.picture import SECONDS, read_preview
from gpuarrays.slide.preview.plan import EDGE, NoPictureError
from gpuarrays.slide.stored import Stored

_LONGEST_TEXT, _MOST_NAMES = 300, 64
_LEFT = 'style="text-align:left;padding:0.2em 0.6em"'
_NO_MATHEMATICS = 'class="mathjax_ignore tex2jax_ignore"'
_TRANSPORTS = {
    "auto": "GPUDirect Storage if it is on, else pinned staging",
    "gds": "GPUDirect Storage",
    "staged": "pinned staging",
}


def as_html(slide: Pyramid) -> str:
    if isinstance(slide, Stored):
        summary = slide.summary_with(partial(_route, slide.source(0)))
        picture, series = _picture(slide), _series(slide)
    else:
        summary, series = slide.summary() | {"format": "derived"}, ""
        picture = "<p>Nothing is computed yet. <code>ga.plot(slide)</code> draws it.</p>"
    tables = _facts(slide, summary, series) + _levels(summary["levels"])
    return (
        f"<div {_NO_MATHEMATICS}><p><b>{_quoted(slide.name)}</b></p>"
        '<div style="display:flex;flex-wrap:wrap;gap:0 1.5em;align-items:flex-start">'
        f'<div style="max-width:{EDGE}px">{picture}</div><div>{tables}</div></div></div>'
    )


def _route(source: LevelSource, level: Level) -> str:
    """Proving that GDS is on would start CUDA, and a client cannot answer for its workers."""
    file, stored = source.file, level.as_stored
    on_gpu = source.device == "cuda"
    if on_gpu and isinstance(stored, TiledLevel) and not codecs.why_not_on_device(stored):
        transport = _TRANSPORTS[source.options.transport]
        fetched = "range requests and pinned staging" if file.url else transport
        return f"{fetched}, decoded on the GPU"
    return reader.describe_route(file, level, source.device)


def _picture(slide: Stored) -> str:
    layout = slide.layout
    try:
        pixels, notes = read_preview(slide.file, layout)
    except (NoPictureError, GPUArraysError, OSError) as error:
        advice = ". <code>thumbnail()</code> makes one, however long it takes"
        return f"<p>No picture: {_quoted(error)}{advice * isinstance(error, NoPictureError)}</p>"
    base = layout.levels[0]
    count = channel_count(base.axes, base.shape)
    channels, rgb = colours.completed(layout.description.channels, count, base.dtype, base.axes)
    read = pixels.shape[-1]
    picked = colours.shown(channels, rgb=rgb) if read == count else list(range(read))
    pixels, chosen = pixels[..., picked], [channels[n] for n in picked]
    picture = colours.blend(pixels, chosen, colours.windows_of(pixels, chosen, rgb=rgb))
    data = base64.b64encode(imagecodecs.png_encode(picture, level=1)).decode()
    # A tiny image is enlarged by a whole factor, so that its pixels stay square.
    height, width = (n * max(1, EDGE // max(picture.shape[:2])) for n in picture.shape[:2])
    return (
        f'<img src="data:image/png;base64,{data}" width="{width}" height="{height}" '
        'alt="The whole slide" style="image-rendering:pixelated">'
        f"<p><small>From {_plain('; '.join(notes))}</small></p>"
    )


def _series(slide: Stored) -> str:
    """Nothing for a lone image. A large plate at a URL would take minutes to list."""
    names: list[str] = []
    own, deadline = None, time.monotonic() + SECONDS
    try:
        for entry in slide.entries():
            if time.monotonic() > deadline:
                return f"{_names(names[:_MOST_NAMES])} and more"
            names.append(entry.name)
            own = entry.name if entry.series == slide.series else own
    except (GPUArraysError, OSError) as error:
        return _quoted(error)
    this = f"; this is {_quoted(own)}" if own else ""
    return f"{_names(names)}{this}" if len(names) > 1 else ""


def _facts(slide: Pyramid, summary: Mapping[str, Any], series: str) -> str:
    shape, mpp = slide.shapes[0], slide.mpp
    height, width = (shape[axis] for axis in slide.plane)
    size = f"{width:,} &times; {height:,} pixels"
    pixel = "unknown"
    if mpp:
        size += f", {_rounded(3, width * mpp[0] / 1e3, height * mpp[1] / 1e3)} mm"
        pixel = f"{_rounded(4, *mpp)} &micro;m"
    if depth := summary["spacing"].get("z"):
        pixel += f"; {_rounded(4, depth)} &micro;m along z"
    if interval := summary["spacing"].get("t"):
        pixel += f"; {_rounded(4, interval)} s along t"
    stored = format_bytes(math.prod(shape) * slide.dtype.itemsize)
    clustered = isinstance(slide, Stored) and slide.clustered
    facts = {
        "Format": _quoted(summary["format"]),
        "Series": series,
        "Size": size,
        "Array": f"{_quoted(summary['axes'])} of {summary['dtype']}, {stored} decoded",
        "Pixel size": pixel,
        "Channels": _names(summary["channel_names"] or ()) or channel_count(slide.axes, shape),
        "Orientation": summary.get("orientation"),
        "Associated": _names(summary.get("associated", ())),
        "Device": slide.device + ", on the cluster's workers" * clustered,
    }
    return _table(
        f"<th {_LEFT}>{name}</th>{_cells([value])}" for name, value in facts.items() if value
    )


def _levels(levels: Sequence[Mapping[str, Any]]) -> str:
    """Neighbours that have the same route share its cell."""
    titles = ("Level", "Shape", "Downsample", "Tiles", "Route")
    is_stored = "route" in levels[0]
    rows = ["".join(f"<th {_LEFT}>{title}</th>" for title in titles[: None if is_stored else 3])]
    values = [[n, level["shape"], f"{level['downsample']:.4g}"] for n, level in enumerate(levels)]
    if not is_stored:
        return _table([*rows, *map(_cells, values)])
    for route, group in itertools.groupby(enumerate(levels), lambda pair: pair[1]["route"]):
        run = list(group)
        shared = f'<td rowspan="{len(run)}" {_LEFT}>{_plain(route)}</td>'
        for n, level in run:
            tiles = (
                f"{_quoted(level['encoding'])} {' &times; '.join(map(str, level['tile_shape']))}"
            )
            cells = _cells([*values[n], tiles])
            rows.append(cells + shared * (n == run[0][0]))
    return _table(rows)


def _rounded(digits: int, *sizes: float) -> str:
    return " &times; ".join(f"{float(f'{size:.{digits}g}'):,g}" for size in sizes)


def _table(rows: Iterable[str]) -> str:
    return '<table style="margin-left:0">' + "".join(f"<tr>{r}</tr>" for r in rows) + "</table>"


def _cells(values: Iterable[object]) -> str:
    return "".join(f"<td {_LEFT}>{value}</td>" for value in values)


def _names(names: Sequence[str]) -> str:
    return listed([*map(_quoted, names)], _MOST_NAMES)


def _quoted(value: object) -> str:
    """As code, which MathJax leaves alone: it would typeset what lies between dollar signs."""
    return f"<code>{_plain(str(value))}</code>"


def _plain(text: str) -> str:
    return html.escape(printable(text[:_LONGEST_TEXT])) + "..." * (len(text) > _LONGEST_TEXT)
