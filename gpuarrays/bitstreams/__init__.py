"""Parsers of the headers of compressed tiles, which formats and codecs share."""
