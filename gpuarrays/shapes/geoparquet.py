"""Writes GeoParquet 1.1, with a row group for each batch."""

import json
from collections.abc import Callable
from typing import IO, Any


def write(file: IO[bytes], schema: Any, crs: dict[str, Any], each: Callable[..., Any]) -> None:
    """`each` maps a function over the batches, which are Arrow tables."""
    import pyarrow.parquet as pq

    # Without "crs", readers would take pixels for longitude and latitude.
    columns = {
        name: {"encoding": "WKB", "geometry_types": [], "crs": system and system.to_json_dict()}
        for name, system in crs.items()
    }
    geo = {"version": "1.1.0", "primary_column": next(iter(crs)), "columns": columns}
    schema = schema.with_metadata(schema.metadata | {b"geo": json.dumps(geo)})
    others = [name for name in schema.names if name not in crs]
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": others}

    with pq.ParquetWriter(file, schema, **options) as writer:
        for batch in each(lambda batch, first_row: batch):
            writer.write_table(batch)
