"""A Zarr store as a folder."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import Any, ClassVar

from gpuarrays.errors import ArgumentError
from gpuarrays.model.zarr import ATTRIBUTE, OME_XML
from gpuarrays.writing.container import Container, StoredPyramid, WriteShards
from gpuarrays.writing.staging import Attempt, digest
from gpuarrays.writing.store import Store, parsed
from gpuarrays.writing.zarr import groups, ngff
from gpuarrays.writing.zarr.arrays import ZarrArray
from gpuarrays.writing.zarr.output import Output

OTHER_FORMATS = (
    *(".ozx", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"),
    *(".tif", ".tiff", ".btf", ".qptiff", ".svs", ".ndpi", ".scn", ".mrxs", ".dcm", ".czi", ".nd2"),
    *(".png", ".jpg", ".jpeg", ".jp2", ".h5", ".hdf5", ".ims", ".n5", ".nc", ".npy", ".npz"),
    *(".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".mrc"),
)


class Zarr(Container[ZarrArray]):
    name = "Zarr"
    suffixes = (".zarr",)
    largest_shard = 256 << 20
    """A few of this size keep a GPU busy, and readers cope with them."""
    codecs: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "0.5": ("zstd", "gzip", "none", "copy"),
        "0.6": ("zstd", "gzip", "none", "copy"),
        # Of the compressors, Bio-Formats reads only Blosc and zlib, and ngff-zarr all but zlib.
        "0.4": ("blosc", "zlib", "zstd", "gzip", "none"),
        "array": ("zstd", "gzip", "none"),
    }
    holds_volumes = True

    @classmethod
    def recognises(cls, store: Store) -> bool:
        return bool(store.root())

    @classmethod
    def check_name(cls, destination: Store) -> None:
        if destination.name.lower().endswith(OTHER_FORMATS) and not destination.root():
            raise ArgumentError(
                f"{destination} is named as another format. Use NAME.ome.zarr for a Zarr folder, "
                "NAME.ozx for a zip file, or ga.to_tiff for NAME.ome.tif"
            )

    @classmethod
    def job_of(cls, store: Store) -> str | None:
        return _marks(store).get("job")

    @property
    def images(self) -> list[list[StoredPyramid[ZarrArray]]]:
        return [output.pyramids for output in self._outputs]

    def write(self, attempt: Attempt, job: str | None, write_shards: WriteShards) -> None:
        attempt.add_metadata(self._finished(attempt, job, write_shards(None)))

    def is_whole(self, store: Store) -> bool:
        keys = [key for key in self._documents({}, {}) if not key.endswith(OME_XML)]
        has_chunks = _marks(store).get("files") == self._inventory(store.sizes())
        return has_chunks and all(map(_is_json, store.read(keys)))

    @cached_property
    def _outputs(self) -> Sequence[Output]:
        members, options = self.collection.members.items(), self.options
        return [Output(each, options, path, self.scales(each, options)) for path, each in members]

    def _finished(
        self, attempt: Attempt, job: str | None, notes: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The metadata files, once all the shards are there."""
        marks = {"job": job, "files": self._inventory(attempt.image.sizes())} if job else {}
        return self._documents(notes, marks)

    def _documents(self, notes: Mapping[str, Any], marks: Mapping[str, Any]) -> dict[str, Any]:
        """The metadata files by their paths, the root's last."""
        above = groups.documents(self.collection, self.options, marks)
        is_lone = "" in self.collection.members
        documents: dict[str, Any] = {}
        for output in self._outputs:
            extremes = _merged(notes.get(name, ()) for name in output.main.levels[0].shard_names())
            documents |= output.documents(extremes, marks if is_lone else {})
        return above | documents if is_lone else documents | above

    def _inventory(self, sizes: Mapping[str, int]) -> str:
        """A digest of the names and sizes of the chunks. Labels may be added beside them."""
        arrays = {PurePosixPath(array.path) for array in self.levels}
        is_inside = cache(lambda folder: bool(arrays & {*PurePosixPath(folder, "0").parents}))
        parts = ((item, *item[0].rpartition("/")) for item in sorted(sizes.items()))
        return digest([item for item, at, _, name in parts if name.isdigit() and is_inside(at)])


def _marks(store: Store) -> dict[str, Any]:
    extras = store.attributes().get(ATTRIBUTE)
    return extras if isinstance(extras, dict) else {}


def _is_json(text: bytes | None) -> bool:
    return bool(parsed(text)) or text == b"{}"


def _merged(notes: Iterable[Any]) -> ngff.Extremes:
    extremes: dict[int, tuple[float, float]] = {}
    for channel, (low, high) in (entry for entries in notes for entry in entries):
        least, greatest = extremes.get(channel, (low, high))
        extremes[channel] = min(low, least), max(high, greatest)
    return extremes
