"""Slides. The names here wait for their first use, so that `metadata` loads without them."""

from typing import TYPE_CHECKING

from gpuarrays._util.lazy import on_first_use

__all__ = ["Batch", "Patches", "Slide", "from_raw", "open", "patches"]

if TYPE_CHECKING:
    from gpuarrays.slide.loader.batches import Batch, Patches
    from gpuarrays.slide.opening import open
    from gpuarrays.slide.raw import from_raw
    from gpuarrays.slide.slide import Slide, patches
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "loader.batches": "Batch Patches",
            "opening": "open",
            "raw": "from_raw",
            "slide": "Slide patches",
        },
    )
