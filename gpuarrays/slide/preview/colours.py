"""From the values of channels to the colours of a still picture."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Channel
from gpuarrays.model.layout import CHANNEL_COLOURS, RGB_NAMES

Window = tuple[float, float]

_FEW = 4
"""More channels than this, each at full contrast, add up to white."""
_PERCENTILES = (0.1, 99.9)


def shown_of(count: int) -> int:
    """How many of some channels a picture has room for."""
    return count if count <= _FEW else _FEW - 1


def completed(
    known: Sequence[Channel], count: int, dtype: np.dtype[Any], axes: str
) -> tuple[tuple[Channel, ...], bool]:
    """Channels that each have a name and a colour, and whether the first three are RGB.

    Only a few stay active. A window that holds no values is dropped.
    """
    known = known if len(known) == count else [Channel()] * count
    names = tuple((channel.name or "").lower() for channel in known[:3])
    interleaved = axes.endswith("c") and not any(names) and not any(c.colour for c in known)
    rgb = count in (3, 4) and (names == RGB_NAMES or interleaved)
    colours = CHANNEL_COLOURS if count > 1 else ("FFFFFF",)
    whole = (0, 1) if dtype.kind == "b" else (0, 255) if rgb and dtype == np.uint8 else None
    windows = [_usable(channel.window) for channel in known]
    active = [n for n, channel in enumerate(known) if channel.active]
    most = len(CHANNEL_COLOURS) if any(windows) else shown_of(len(active))
    active = [0, 1, 2] if rgb else active[:most] or [0]
    channels = tuple(
        Channel(
            channel.name or ((*RGB_NAMES, "alpha")[n] if rgb else f"channel {n}"),
            channel.colour or colours[n % len(colours)],
            windows[n] or whole,
            n in active,
        )
        for n, channel in enumerate(known)
    )
    return channels, rgb


def _usable(window: Window | None) -> Window | None:
    return window if window and -math.inf < window[0] < window[1] < math.inf else None


def shown(channels: Sequence[Channel], *, rgb: bool) -> list[int]:
    """The indices of those that a picture has by default."""
    return [0, 1, 2] if rgb else [n for n, each in enumerate(channels) if each.active] or [0]


def windows_of(pixels: NDArray[Any], channels: Sequence[Channel], *, rgb: bool) -> list[Window]:
    """For each channel of (y, x, c), its own window, or else one that suits these pixels."""
    own = [channel.window for channel in channels]
    if rgb and not all(own):  # Windows that differed would change the hues.
        low, high = _found(pixels)
        return [(min(0, low), high)] * len(channels)
    return [window or _found(pixels[..., n]) for n, window in enumerate(own)]


def _found(values: NDArray[Any]) -> Window:
    """Percentiles, or the extremes of an image that is nearly all one value."""
    values = values[np.isfinite(values)].astype(np.float64)
    if not values.size:
        return 0, 1
    low, high = np.percentile(values, _PERCENTILES).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    return (low, high) if low < high else (min(low, 0), max(high, 0) if high else 1)


def rgb_of(channel: Channel) -> NDArray[np.float64]:
    return np.array([byte / 255 for byte in bytes.fromhex(channel.colour or "FFFFFF")])


def blend(
    pixels: NDArray[Any], channels: Sequence[Channel], windows: Sequence[Window]
) -> NDArray[np.uint8]:
    """(y, x, c) as RGBA. The channels' colours add up, and a pixel that is all NaN is clear."""
    low, high = np.array(windows, np.float64).T
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(((pixels - low) / (high - low)).clip(0, 1))
    colours = (shares @ np.array([rgb_of(channel) for channel in channels])).clip(0, 1)
    return np.asarray(np.rint(255 * np.dstack([colours, ~np.isnan(pixels).all(-1)])), np.uint8)
