"""Reads Parquet, and CSV with any usual delimiter and perhaps a title above its header."""

import csv
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from mtp_jax.errors import InputError, first_line, missing_extra
from mtp_jax.records import Record
from mtp_jax.records.columns import (
    canonical_name,
    is_structured,
    normalize_name,
    normalize_row,
    parse_cell,
)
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
    spaced: bool = False  # Whether a space follows each delimiter, as when a person types a table.
    titled: bool = False  # Whether there is any text above it.


def find_header(head: str, wanted: Collection[str]) -> Header | None:
    """Return the row of `head`, the start of a file, that names a wanted column.

    It is the first row, unless no row above it could be the header of a table.
    """
    lines = [line + "\n" for line in head.split("\n")]
    starts = [at for at, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")]
    for count, start in enumerate(starts[:_ROWS_SEARCHED]):
        if header := _widest_header_at(lines, start, wanted):
            above = [lines[at] for at in starts[:count]]
            if any(_could_be_header(line, header) for line in above):
                return None
            return replace(header, titled=bool(above))
    return None


def first_columns(head: str) -> list[str]:
    """The cells of the first row, under the delimiter that gives the most."""
    line = head.strip().partition("\n")[0]
    return max((_cells(line, delimiter) for delimiter in _DELIMITERS), key=len)


def _widest_header_at(lines: list[str], start: int, wanted: Collection[str]) -> Header | None:
    """A title such as "Prompts" is told from a header by the empty line and the table below it."""
    found = [_header_at(lines, start, delimiter, wanted) for delimiter in _DELIMITERS]
    header = max(filter(None, found), key=lambda one: len(one.names), default=None)
    if header is None or len(header.names) > 1:
        return header
    if start + 2 < len(lines) and not lines[start + 1].strip():
        below = (_header_at(lines, start + 2, delimiter, wanted) for delimiter in _DELIMITERS)
        if table := next((one for one in below if one and one.regular), None):
            return table
    return Header(start, _NO_DELIMITER, header.names, regular=False)


def _could_be_header(line: str, header: Header) -> bool:
    """A title is a phrase in the first cell, or has too few cells for the rows below it."""
    if len(header.names) == 1:
        return True
    if line.startswith("sep="):  # Excel reads the delimiter from such a line.
        return False
    for delimiter in set(_DELIMITERS) - {header.delimiter}:
        if len(_cells(line, delimiter)) > 1 and f"{delimiter} " not in line:
            return True
    first, *others = _cells(line, header.delimiter)
    if not others:  # Under a header of one column, the delimiter would be ordinary text.
        return len(first.split()) == 1
    return any(map(str.strip, others)) and 1 + len(others) >= len(header.names)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter), [""])
    except csv.Error:
        return [line]


def csv_records(source: Source, header: Header) -> Iterator[Record]:
    names = [canonical_name(name.strip()) for name in header.names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{source}, line {header.line + 1} has two columns named {twice!r:.60}")
    last_line = ""

    def lines() -> Iterator[str]:
        """A line break inside a quoted cell is a part of its text, so it is left as it is."""
        nonlocal last_line
        for last_line in islice(source.lines(newline=""), header.line, None):  # noqa: UP028
            yield last_line

    rows = csv.reader(
        lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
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
        if cells != header.names:
            if not _is_blank(cells) or '"' in last_line:  # Quotes mark an empty cell as meant.
                yield _csv_record(line, names, cells)
        elif len(cells) == 1:
            yield Record(line, fault="the header again, or a row; delete it, or add a column")
        else:  # Files that were concatenated repeat their header.
            warnings.warn(f"{source} repeats its header, which is left out", stacklevel=2)


def parquet_records(source: Source) -> Iterator[Record]:
    for line, row in enumerate(_parquet_rows(source), 1):
        row = normalize_row(row)
        for name in filter(is_structured, row):
            value = row[name]  # Data sets often hold JSON as text, which needs no common type.
            row[name] = parse_cell(name, value) if isinstance(value, str) else _unpadded(value)
        yield Record(line, normalize_row(row))


def _unpadded(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, with null as values."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return list(map(_unpadded, value)) if isinstance(value, list) else value


def _header_at(
    lines: list[str], start: int, delimiter: str, wanted: Collection[str]
) -> Header | None:
    later_cells = _cells(lines[start], delimiter)[1:]
    spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced)
    rows = (row for row in reader if not _is_blank(row))
    try:
        names: list[str] = next(rows, [])
        if not any(normalize_name(name) in wanted for name in names):
            return None
        same_width = [len(row) == len(names) for row in islice(rows, _ROWS_SEARCHED)]
    except csv.Error:
        return None
    # The last row may have been cut off, so it counts only if it is the only one.
    regular = len(names) > 1 and bool(same_width) and all(same_width[:-1] or same_width)
    return Header(start, delimiter, names, regular, spaced)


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
