"""What formats and codecs both need to know of a tile's bytes.

These are the parsers of its headers, and the few calls of host decoders that both layers make.
Formats cannot take those from `gpuarrays.codecs`, which imports the GPU runtime.
"""
