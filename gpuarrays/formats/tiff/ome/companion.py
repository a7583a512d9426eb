"""A file of bare OME-XML, usually ``*.companion.ome``, that names the TIFF files of its images."""

from gpuarrays.formats.base import Files
from gpuarrays.formats.tiff import holes
from gpuarrays.formats.tiff.ome import image
from gpuarrays.formats.tiff.ome.dataset import Dataset, read_document
from gpuarrays.model import Choice, Layout


def read_layout(files: Files, series: Choice) -> Layout:
    dataset = Dataset(files, read_document(files, files.main), files.main, None)
    return holes.mended(image.read_layout(dataset, series))
