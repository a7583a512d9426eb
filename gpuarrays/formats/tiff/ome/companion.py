"""A file of bare OME-XML, usually ``*.companion.ome``, that names the TIFF files of its images."""

from gpuarrays.formats.base import Files
from gpuarrays.formats.tiff.ome import image
from gpuarrays.formats.tiff.ome.dataset import Dataset, read_xml
from gpuarrays.model import Layout


def read_layout(files: Files, series: int) -> Layout:
    return image.read_layout(Dataset(files, read_xml(files, files.main), files.main, None), series)
