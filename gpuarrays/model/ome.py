"""What the reader and the writer of OME-TIFF have to agree on."""

CREATOR = "gpuarrays"
MARKS, PROPERTIES = "gpuarrays", "gpuarrays/properties"
"""The namespaces of our map annotations: one for the file, and one for each image."""
DISCRETE = "gpuarrays/discrete"
"""That of a tag on an image whose values are not to be averaged."""
VERSION = 1
