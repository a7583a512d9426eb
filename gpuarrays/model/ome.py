"""What the reader and the writer of OME-TIFF have to agree on."""

CREATOR = "gpuarrays"
MARKS, PROPERTIES = "gpuarrays", "gpuarrays/properties"
"""The namespaces of our map annotations: one for the file, and one for each image."""
DISCRETE = "gpuarrays/discrete"
"""That of a tag on an image whose values are not to be averaged."""
PHOTOGRAPH = "gpuarrays/photograph"
"""That of a tag on a photograph, which has its name as its value."""
VERSION = 1
