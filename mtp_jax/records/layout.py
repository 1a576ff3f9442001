"""Detects a file's format from its suffix, or failing that from its first lines."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from mtp_jax.errors import InputError, require_choice
from mtp_jax.records import Record
from mtp_jax.records.json_values import json_records
from mtp_jax.records.source import Source, encoding_fault
from mtp_jax.records.tables import Header, csv_records, find_header, first_columns, parquet_records

FORMATS = ("json", "csv", "parquet", "text")
_SUFFIXES = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
}
_UNSUPPORTED_MAGIC = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
}
# The start of an object, of an array of objects or of an array of strings.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|\})|\s*\[\s*("(\\.|[^"\\])*"\s*)?[,\]]\s*("|$)')
_JSON_OBJECT_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_HEAD_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Layout:
    """A file and its format. Each iteration reads its records from the start."""

    source: Source
    format: str
    header: Header | None = None

    def __iter__(self) -> Iterator[Record]:
        if self.header:
            return csv_records(self.source, self.header)
        readers = {"json": json_records, "parquet": parquet_records, "text": _text_records}
        return readers[self.format](self.source)


def find_layout(
    source: Source,
    wanted: Collection[str],
    file_format: str | None = None,
    hint: str = "",
    when_unsure: str | None = None,
) -> Layout:
    """Detect the format, unless `file_format` gives it.

    A CSV file's header is recognised by a `wanted` column. If it has none, `hint` ends the error.
    A file that may or may not be plain text is refused, unless `when_unsure` gives a format.
    """
    with source.binary() as stream:
        magic = stream.read(8)
    if file_format is not None:
        require_choice("the format", file_format, FORMATS)
    for start, kind in _UNSUPPORTED_MAGIC.items():
        if magic.startswith(start):
            advice = "give JSON, CSV, Parquet or text, plain or in gzip"
            raise InputError(f"{source} is {kind}; {advice}")
    named = file_format or _SUFFIXES.get(source.suffix)
    if named == "parquet" or (file_format is None and magic.startswith(b"PAR1\x15")):
        return Layout(source, "parquet")
    text = head(source)
    if named == "json" or (named is None and _JSON_START.match(text)):
        return Layout(source, "json")
    if file_format == "text" or not text.strip():
        return Layout(source, "text")
    header = find_header(text, wanted)
    if named == "csv":
        if header is None:
            raise InputError(
                f"{source} has the columns {first_columns(text)!r:.200}, and none of them is "
                f"{' or '.join(wanted)}{hint}"
            )
        return Layout(source, "csv", header)
    # In a sentence, a space follows each comma.
    is_table = header and header.regular and not (header.spaced and (named or header.titled))
    if header and is_table and not (named or header.spaced or header.titled):
        return Layout(source, "csv", header)
    if when_unsure:
        return Layout(source, when_unsure)
    if is_table or (header and not named and len(header.names) == 1):
        raise _ambiguous(source, "csv")
    if _JSON_OBJECT_START.match(text) and any(f'"{name}"' in text for name in wanted):
        raise _ambiguous(source, "json")
    return Layout(source, "text")


def _ambiguous(source: Source, other: str) -> InputError:
    return InputError(
        f"{source} may be plain text or {other.upper()}; give --format text or --format {other}",
    )


def head(source: Source) -> str:
    """Return the start of the file's text."""
    with source.text() as text:
        return text.read(_HEAD_CHARACTERS).lstrip("\ufeff")


def _text_records(source: Source) -> Iterator[Record]:
    for number, line in enumerate(source.lines(), 1):
        if fault := encoding_fault(line):
            yield Record(number, fault=fault)
        elif line.strip():
            yield Record(number, line.removesuffix("\n"))
