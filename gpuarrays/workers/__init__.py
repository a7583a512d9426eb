"""All that touches the workers of a dask cluster, whoever started them."""
