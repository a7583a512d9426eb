"""The widget that `view` returns. Importing this imports anywidget."""

import math
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer, as_number
from gpuarrays.viewer.image import Image
from gpuarrays.viewer.layer import Layer
from gpuarrays.viewer.server import Server

_FRONT = files("gpuarrays.viewer") / "front"
_SCRIPTS = ("store", "paint", "layer", "camera", "controls", "screen")
"""They share one scope, since a widget is one module and there is no build step."""


class View(anywidget.AnyWidget):
    """A pan-and-zoom view. `gpuarrays.view` describes it."""

    _esm = "\n".join((_FRONT / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    _css = (_FRONT / "view.css").read_text("utf-8")

    opacity = traitlets.Any(0.5).tag(sync=True)
    region = traitlets.Any().tag(sync=True)
    _height = traitlets.Int().tag(sync=True)
    _image = traitlets.Dict().tag(sync=True)
    _overlay = traitlets.Any().tag(sync=True)

    def __init__(
        self,
        image: Image,
        overlay: Any,
        overlay_downsample: float | None,
        opacity: float,
        region: Any,
        height: int,
        limit: int,
    ) -> None:
        self._server, self._base = Server(self.send, limit), Layer.of(image)
        self.overlay_downsample = overlay_downsample
        # Everything is checked before the browser hears of the widget.
        state = {
            "opacity": as_number("opacity", opacity, 0, 1),
            "region": self._as_region(region),
            "_height": as_integer("height", height, 100),
            "_image": self._base.describe(),
            "_overlay": self._lay(overlay),
        }
        super().__init__(**state)
        self.on_msg(lambda _, message, __: self._server.receive(message))

    def __repr__(self) -> str:
        width, height = self._base.image.size()
        return f"<View of {width} x {height} pixels; it needs a running notebook with anywidget>"

    # It is no trait, because comparing the old array with the new would compute both.
    @property
    def overlay(self) -> Any:
        """What lies over the image, or None. Setting it keeps the place."""
        return self._given

    @overlay.setter
    def overlay(self, value: Any) -> None:
        self._overlay = self._lay(value)

    def close(self) -> None:
        """Remove the view, and drop its work."""
        self._server.show()
        self._given = None
        super().close()

    def _lay(self, value: Any) -> dict[str, Any] | None:
        image = self._base.image
        layers = [] if value is None else [Layer.over(image, value, self.overlay_downsample)]
        self._server.show(self._base, *layers)
        self._given = value
        return layers[0].describe() if layers else None

    @traitlets.validate("opacity")
    def _check_opacity(self, proposal: Any) -> float:
        return as_number("opacity", proposal["value"], 0, 1)

    @traitlets.validate("region")
    def _check_region(self, proposal: Any) -> tuple[float, ...]:
        return self._as_region(proposal["value"])

    def _as_region(self, region: Any) -> tuple[float, ...]:
        try:
            x, y, width, height = (0, 0, *self._base.image.size()) if region is None else region
            numbers = tuple(as_number("region", n, -math.inf) for n in (x, y, width, height))
        except (TypeError, ValueError):
            numbers = (0,)
        if min(numbers[-2:]) <= 0:
            raise ArgumentError(f"region must be (x, y, width, height) in pixels, not {region!r}")
        return tuple(int(n) if n.is_integer() else n for n in numbers)
