"""The rows of a file of prompts, each with an id and a seed that follows from that id."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from mtp_jax.errors import InputError, require_int
from mtp_jax.records import Record
from mtp_jax.records.layout import Layout
from mtp_jax.records.prompts import as_row, read_prompt
from mtp_jax.sampling.params import SamplingParams

_ID_COLUMNS = ("id", "question_id")
_OPENAI_ID_COLUMNS = ("custom_id", *_ID_COLUMNS)


@dataclass(frozen=True)
class RowOptions:
    """The flags that say how a row becomes a request.

    `sampling` and `chat_template_kwargs` are defaults, which a row's own values override.
    """

    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    prompt_column: str | None = None
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # This validates the flags. A row may raise max_tokens, so it must not limit min_tokens.
        replace(SamplingParams(max_tokens=None), **self.sampling)
        require_int("--seed", self.seed, -(2**63), 2**64 - 1)


@dataclass(frozen=True)
class Row:
    """One row of the file. If it could not be read, `fault` says why and `columns` is empty."""

    id: Any
    line: int
    seed: int
    columns: dict[str, Any]
    fault: str | None


@dataclass(frozen=True)
class Survey:
    """The number of rows in a file, and whether it is in the format of OpenAI's Batch API."""

    rows: int
    openai: bool


def survey(layout: Layout, column: str | None) -> Survey:
    """Read the whole file once, so that an unusable one is refused before the model loads."""
    count = 0
    first_usable = None
    first_fault = None
    for record in layout:
        count += 1
        if first_usable is not None:
            continue
        columns, fault = _read_columns(record, column)
        fault = fault or _prompt_fault(columns, column)
        if fault is None:
            first_usable = columns
        elif first_fault is None:
            first_fault = f"{record.place(layout.source)}: {fault}"
    if count == 0:
        raise InputError(f"{layout.source} is empty")
    if first_usable is None:
        raise InputError(f"no row has a prompt; {first_fault}")
    return Survey(count, _is_openai(first_usable))


def read_rows(layout: Layout, options: RowOptions, *, openai: bool = False) -> Iterator[Row]:
    """Yield the file's rows. A row with no id takes its index as one.

    A row's seed depends on its id and on how many earlier rows had the same id. Those counts are
    kept in a temporary database on disk, because they may not fit in memory.
    """
    id_columns = _OPENAI_ID_COLUMNS if openai else _ID_COLUMNS
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        for index, record in enumerate(layout):
            columns, fault = _read_columns(record, options.prompt_column)
            ids = (columns.get(name) for name in id_columns)
            row_id = next((value for value in ids if value not in (None, "")), index)
            repeat = _count_repeat(seen, str(row_id))
            seed = row_seed(options.seed, str(row_id), repeat)
            yield Row(row_id, record.line, seed, columns, fault)


def row_seed(seed: int, row_id: str, repeat: int) -> int:
    """Derive a row's seed. It has 53 bits, so that any JSON reader keeps it exactly.

    Stored runs are resumed with these seeds, so the definition must never change.
    """
    digest = hashlib.sha256(json.dumps([seed % 2**64, row_id, repeat]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 11


def _count_repeat(seen: sqlite3.Connection, row_id: str) -> int:
    """Record one more row with this id, and return how many there were before it."""
    key = ascii(row_id)
    try:
        found = seen.execute("SELECT count FROM seen WHERE id = ?", [key]).fetchone()
        earlier: int = found[0] if found else 0
        seen.execute("REPLACE INTO seen VALUES (?, ?)", [key, earlier + 1])
    except sqlite3.Error as error:
        raise OSError(f"cannot write to the temporary folder: {error}") from None
    return earlier


def _read_columns(record: Record, column: str | None) -> tuple[dict[str, Any], str | None]:
    """Return a record's columns, or else the reason why it is not a row."""
    if record.fault:
        return {}, record.fault
    try:
        return as_row(record.value, column), None
    except InputError as error:
        return {}, str(error)


def _prompt_fault(columns: Mapping[str, Any], column: str | None) -> str | None:
    """Return the reason why a row has no prompt, or None if it has one."""
    if _is_openai(columns):
        return None
    try:
        read_prompt(columns, column)
    except InputError as error:
        return str(error)
    return None


def _is_openai(columns: Mapping[str, Any]) -> bool:
    return "custom_id" in columns and "body" in columns
