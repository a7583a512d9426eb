"""Tiled, pyramidal OME-TIFF."""
