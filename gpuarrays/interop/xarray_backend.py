"""``engine="gpuarrays"``. xarray imports this whenever it opens anything, so it imports little."""

from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

from gpuarrays._util.settings import choice


class Backend(BackendEntrypoint):
    """It takes the options of `gpuarrays.open`, and is never chosen unless it is named."""

    description = "Open microscopy slides and volumes lazily, and decode them on the GPU"
    open_dataset_parameters = ("filename_or_obj", "drop_variables")
    supports_groups = True

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str = "scale0",
        **options: Any,
    ) -> xr.Dataset:
        slide = _open(filename_or_obj, options)
        groups = tuple(f"scale{n}" for n in range(len(slide)))
        level = groups.index(choice("group", str(group).strip("/"), groups))
        return _dataset(slide.to_xarray(level), drop_variables)

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        **options: Any,
    ) -> dict[str, xr.Dataset]:
        slide = _open(filename_or_obj, options)
        levels = (_dataset(slide.to_xarray(n), drop_variables) for n in range(len(slide)))
        return {"/": xr.Dataset()} | {f"/scale{n}": level for n, level in enumerate(levels)}

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **options))


def _open(path: Any, options: dict[str, Any]) -> Any:
    from gpuarrays.slide import opening

    return opening.open(path, **options)


def _dataset(image: xr.DataArray, dropped: str | Iterable[str] | None) -> xr.Dataset:
    encoding = {"preferred_chunks": dict(image.chunksizes)}
    variable = _Level(image.dims, image.data, image.attrs, encoding)
    return xr.Dataset({image.name: variable}, image.coords).drop_vars(
        dropped or (), errors="ignore"
    )


class _Level(xr.Variable):
    """It refuses the wrappers in which xarray puts a backend's data, and keeps its dask array.

    Through them, `chunks` would turn every block into NumPy's, and `compute` would not compute.
    """

    __slots__ = ()

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, value: Any) -> None:
        if not hasattr(value, "get_duck_array"):
            xr.Variable.data.fset(self, value)  # type: ignore[attr-defined]

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        """Each new block reads its own part of the file."""
        from gpuarrays.graph import with_chunks

        cut = super().chunk(*args, **kwargs)
        data = with_chunks(self.data, cut.chunks) if self.chunks else cut.data
        return xr.Variable(cut.dims, data, cut.attrs, cut.encoding)
