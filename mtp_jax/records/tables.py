"""Reads Parquet, and CSV with any usual delimiter and perhaps a title above its header."""

import csv
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mtp_jax.errors import InputError, first_line, missing_extra
from mtp_jax.records import Record
from mtp_jax.records.columns import canonical_name, normalize_name, normalize_row, parse_cell
from mtp_jax.records.source import Source, encoding_fault

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For a file with one column, in which a comma is part of the cell.
_ROWS_SEARCHED = 20


@dataclass(frozen=True)
class Header:
    """A CSV file's row of column names."""

    line: int  # The number of lines above it.
    delimiter: str
    names: list[str]
    regular: bool  # Whether it has several columns, and the rows below it have as many.


def find_header(head: str, wanted: Collection[str]) -> Header | None:
    """Return the first row in `head`, the start of a file, that names a wanted column.

    A row of one cell may be only a title, so a regular header further down takes its place.
    """
    lines = [line + "\n" for line in head.split("\n")]
    starts = [at for at, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")]
    found = []
    for start in starts[:_ROWS_SEARCHED]:
        for delimiter in _DELIMITERS:
            if header := _header_at(lines, start, delimiter, wanted):
                found.append(header)
    first = min(found, key=lambda header: (header.line, -len(header.names)), default=None)
    if first is None or len(first.names) > 1:
        return first
    one_column = Header(first.line, _NO_DELIMITER, first.names, regular=False)
    return next((header for header in found if header.regular), one_column)


def csv_records(source: Source, header: Header) -> Iterator[Record]:
    names = [canonical_name(name.strip()) for name in header.names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{source}, line {header.line + 1} has two columns named {twice!r:.60}")
    rows = _reader(islice(source.lines(), header.line, None), header.delimiter, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), source.longest))
    try:
        next(rows)
    except csv.Error as error:
        raise InputError(f"{source}, line {header.line + 1} is not valid CSV ({error})") from None
    while True:
        line = header.line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"not valid CSV ({error}); write a quote inside a quoted cell twice"
            if header.line + rows.line_num > line:  # The bad cell has swallowed later rows.
                raise InputError(f"{source}, line {line} is {fault}") from None
            yield Record(line, fault=fault)
            continue
        # Files that were concatenated repeat their header.
        if not _is_blank(cells) and cells != header.names:
            yield _csv_record(line, names, cells)


def parquet_records(source: Source) -> Iterator[Record]:
    for line, row in enumerate(_parquet_rows(source), 1):
        yield Record(line, normalize_row(row))


def _header_at(
    lines: list[str], start: int, delimiter: str, wanted: Collection[str]
) -> Header | None:
    rows = (row for row in _reader(lines[start:], delimiter) if not _is_blank(row))
    try:
        names: list[str] = next(rows, [])
        if not any(normalize_name(name) in wanted for name in names):
            return None
        same_width = [len(row) == len(names) for row in islice(rows, _ROWS_SEARCHED)]
    except csv.Error:
        return None
    # The last row may have been cut off, so it counts only if it is the only one.
    regular = len(names) > 1 and bool(same_width) and all(same_width[:-1] or same_width)
    return Header(start, delimiter, names, regular)


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _csv_record(line: int, names: list[str], cells: list[str]) -> Record:
    if fault := encoding_fault("".join(cells)):
        return Record(line, fault=fault)
    if not _is_blank(cells[len(names) :]):
        counts = f"{len(cells)} cells under a header of {len(names)}"
        fault = f"not valid CSV ({counts}); quote a cell that holds the delimiter"
        return Record(line, fault=fault)
    cells = cells + [""] * (len(names) - len(cells))
    row = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name or cell:
            row[name or f"column_{number}"] = parse_cell(name, cell)
    return Record(line, normalize_row(row))


def _parquet_rows(source: Source) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("Parquet", "parquet", error) from None
    try:
        with source.binary() as stream:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for batch in file.iter_batches(256, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts="lossy")
    except InputError:
        raise
    # pyarrow raises the last two for a value that Python cannot hold, such as the year 10000.
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{source} cannot be read as Parquet: {first_line(error)}") from None
