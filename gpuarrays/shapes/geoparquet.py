"""Writes GeoParquet 1.1, with a row group for each batch.

pyarrow compresses a file on one thread. So each batch becomes a file of its own, in memory. Their
pages are laid end to end, and their footers are joined once the offsets in them have been moved.
"""

import io
import json
from collections.abc import Callable
from typing import IO, Any

_MAGIC, _LENGTH_BYTES = b"PAR1", 4
_OFFSETS = {(4, 5), (4, 1, 2), (4, 1, 3, 9), (4, 1, 3, 11)}
"""Fields of parquet.thrift: where a row group, a column, its data and its dictionary start."""
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 4, 5, 6, 8, 9, 12


def write(file: IO[bytes], schema: Any, crs: dict[str, Any], each: Callable[..., Any]) -> None:
    """`each` maps a function over the batches, which are Arrow tables."""
    import pyarrow as pa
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

    def encode(batch: Any = None, first_row: int = 0) -> bytes:
        with pq.ParquetWriter(sink := io.BytesIO(), schema, **options) as writer:
            if batch is not None:
                writer.write_table(batch)
        return sink.getvalue()

    metadata = pq.read_metadata(pa.BufferReader(encode()))
    file.write(_MAGIC)
    for part in each(encode):
        end = -_LENGTH_BYTES - len(_MAGIC)
        start = end - int.from_bytes(part[end:][:_LENGTH_BYTES], "little")
        footer = _moved(io.BytesIO(part[start:end]), file.tell() - len(_MAGIC))
        alone = _MAGIC + footer + len(footer).to_bytes(_LENGTH_BYTES, "little") + _MAGIC
        metadata.append_row_groups(pq.read_metadata(pa.BufferReader(alone)))
        file.write(part[len(_MAGIC) : start])
    metadata.write_metadata_file(ending := io.BytesIO())
    file.write(ending.getvalue()[len(_MAGIC) :])


def _moved(source: IO[bytes], by: int, kind: int = _STRUCT, path: tuple[int, ...] = ()) -> bytes:
    """Copy a value in Thrift's compact protocol, adding to the offsets that are set."""
    if kind in (_I16, _I32, _I64):
        number = _read_number(source)
        return _number(number + 2 * by * (path in _OFFSETS and number > 0))  # Bit 0 is the sign.
    if kind == _BINARY:
        return _number(size := _read_number(source)) + source.read(size)
    if kind == _LIST:
        copy = source.read(1)
        size, kind = divmod(copy[0], 16)
        if size == 15:
            copy += _number(size := _read_number(source))
        return copy + b"".join(_moved(source, by, kind, path) for _ in range(size))
    if kind != _STRUCT:
        return b"" if kind in (_TRUE, _FALSE) else source.read({3: 1, 7: 8}[kind])
    copy, field = b"", 0
    while (header := source.read(1))[0]:
        step, kind = divmod(header[0], 16)
        field = field + step if step else _read_number(source) // 2
        copy += header + _number(2 * field) * (not step) + _moved(source, by, kind, (*path, field))
    return copy + header


def _read_number(source: IO[bytes]) -> int:
    more, low = divmod(source.read(1)[0], 128)
    return low + 128 * _read_number(source) if more else low


def _number(value: int) -> bytes:
    return bytes([value % 128 + 128]) + _number(value // 128) if value > 127 else bytes([value])
