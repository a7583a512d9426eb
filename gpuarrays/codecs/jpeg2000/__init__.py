"""JPEG 2000, Part 1. Clauses and tables that the comments name are those of ITU-T T.800."""
