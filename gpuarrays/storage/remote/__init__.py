"""Files at fsspec URLs: what is there, and ranges of it in few requests."""
