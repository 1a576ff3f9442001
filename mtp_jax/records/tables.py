"""CSV, with any usual delimiter and perhaps a title above its header; and Parquet."""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mtp_jax.errors import InputError, first_line, missing_extra
from mtp_jax.records import Record
from mtp_jax.records.columns import folded, spelled, tidied, typed
from mtp_jax.records.source import Source, undecoded

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # With one column, a comma is part of the cell.
_ROWS_SEARCHED = 20


@dataclass(frozen=True)
class Header:
    line: int  # Lines before it.
    delimiter: str
    names: list[str]
    regular: bool  # It has several columns, and the rows below it have as many.


def find_header(head: str, wanted: Collection[str]) -> Header | None:
    """The first row of a file's `head` that names a wanted column, unless that is just a title."""
    found = []
    lines = [line + "\n" for line in head.split("\n")]
    starts = [at for at, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")]
    for at in starts[:_ROWS_SEARCHED]:
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                rows = (row for row in _reader(lines[at:], delimiter) if "".join(row).strip())
                names: list[str] = next(rows, [])
                if any(folded(name) in wanted for name in names):
                    below = [len(row) == len(names) for row in islice(rows, _ROWS_SEARCHED)]
                    regular = len(names) > 1 and bool(below) and all(below[:-1] or below)
                    found.append(Header(at, delimiter, names, regular))
    first = min(found, key=lambda x: (x.line, -len(x.names)), default=None)
    if first is None or len(first.names) > 1:
        return first
    alone = Header(first.line, _NO_DELIMITER, first.names, regular=False)
    return next((x for x in found if x.regular), alone)


def csv_records(source: Source, header: Header) -> Iterator[Record]:
    names = [spelled(name.strip()) for name in header.names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{source}, line {header.line + 1} has two columns named {twice!r:.60}")
    rows = _reader(islice(source.lines(), header.line, None), header.delimiter, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), source.longest))
    next(rows)
    while True:
        line = header.line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"not valid CSV ({error}); write a quote inside a quoted cell twice"
            if header.line + rows.line_num > line:  # It has swallowed the rows after it.
                raise InputError(f"{source}, line {line} is {fault}") from None
            yield Record(line, fault=fault)
            continue
        if "".join(cells).strip() and cells != header.names:
            yield _record(line, names, cells)


def _reader(lines: Any, delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _record(line: int, names: list[str], cells: list[str]) -> Record:
    if fault := undecoded("".join(cells)):
        return Record(line, fault=fault)
    if "".join(cells[len(names) :]).strip():
        counts = f"{len(cells)} cells under a header of {len(names)}"
        return Record(
            line, fault=f"not valid CSV ({counts}); quote a cell that holds the delimiter"
        )
    cells = cells + [""] * (len(names) - len(cells))
    row = {
        name or f"column_{at + 1}": typed(name, cell)
        for at, (name, cell) in enumerate(zip(names, cells, strict=False))
        if name or cell
    }
    return Record(line, tidied(row))


def parquet_records(source: Source) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("Parquet", "parquet", error) from None
    try:
        with source.binary() as stream:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            batches = file.iter_batches(256, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            yield from (Record(line, tidied(row)) for line, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{source} cannot be read as Parquet: {first_line(error)}") from None
