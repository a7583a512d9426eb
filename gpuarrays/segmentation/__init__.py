"""Finds objects, such as nuclei, and keeps those that touch apart.

Each function returns labels: integers with 0 for the background, and a number for each object. They
depend on neither the chunks nor the device.
"""

from typing import TYPE_CHECKING

from gpuarrays._util.lazy import on_first_use

__all__ = ["expand_labels", "map_instances", "nuclei", "remove_small_objects", "watershed"]

if TYPE_CHECKING:
    from gpuarrays.segmentation.detection import nuclei
    from gpuarrays.segmentation.expansion import expand_labels
    from gpuarrays.segmentation.flooding import watershed
    from gpuarrays.segmentation.instances import map_instances
    from gpuarrays.segmentation.sizes import remove_small_objects
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "detection": "nuclei",
            "flooding": "watershed",
            "expansion": "expand_labels",
            "instances": "map_instances",
            "sizes": "remove_small_objects",
        },
    )
