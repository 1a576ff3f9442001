"""What a batch is asked to do, and the rows that it does it to."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from mtp_jax.checkpoint.fingerprint import fingerprint
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_int
from mtp_jax.records import Record
from mtp_jax.records.layout import Layout
from mtp_jax.records.prompts import as_row, prompt_column
from mtp_jax.sampling.params import SamplingParams

# By the promise, no other option of the engine can change an answer.
_DECISIVE = (
    *("dtype", "kernels", "tensor_parallel_size", "max_model_len"),
    *("logprobs_mode", "load_format", "hf_overrides"),
)
_OWN = ("seed", "prompt_column", "chat", "system", "chat_template_kwargs")
_IDS = ("custom_id", "id", "question_id")


@dataclass(frozen=True)
class Job:
    """`sampling` holds the parameters of rows that give none of their own."""

    engine: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    prompt_column: str | None = None
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    openai: bool = False  # The file is an OpenAI batch, and is answered as one.

    def __post_init__(self) -> None:
        Options(**self.engine)
        replace(SamplingParams(max_tokens=None), **self.sampling)
        require_int("--seed", self.seed, -(2**63), 2**64 - 1)

    def model_digest(self) -> str:
        options = Options(**self.engine)
        return fingerprint(options.model, weights=options.load_format != "dummy")

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the output, apart from the input and the checkpoint."""
        options = Options(**self.engine)
        own = {name: getattr(self, name) for name in _OWN}
        return {**self.sampling, **own, **{name: getattr(options, name) for name in _DECISIVE}}


@dataclass(frozen=True)
class Row:
    id: Any
    line: int
    seed: int
    columns: dict[str, Any]
    fault: str | None


@dataclass(frozen=True)
class Survey:
    rows: int
    openai: bool


def survey(layout: Layout, column: str | None) -> Survey:
    """Read the whole file, so that what would end a run ends it before the model loads."""
    count = 0
    first = None
    fault = None
    for record in layout:
        count += 1
        if first is None:
            first, cause = _columns(record, column)
            try:
                if cause is None and not _is_openai(first):
                    prompt_column(first, column)
            except ValueError as error:
                cause = str(error)
            if cause:
                first = None
                fault = fault or f"{record.place(layout.source)}: {cause}"
    if first is None:
        raise InputError(f"no row has a prompt; {fault}" if count else f"{layout.source} is empty")
    return Survey(count, _is_openai(first))


def rows(layout: Layout, job: Job) -> Iterator[Row]:
    """A row is known by its id, or else its index, and by how many before it had the same.

    Those counts go to a nameless database on disk, since there may be no room for them in memory.
    """
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        for index, record in enumerate(layout):
            columns, fault = _columns(record, job.prompt_column)
            given = (columns.get(name) for name in _IDS[not job.openai :])
            name = next((x for x in given if x is not None and x != ""), index)
            key = ascii(str(name))
            try:
                (count,) = seen.execute(
                    "SELECT count FROM seen WHERE id = ?", [key]
                ).fetchone() or [0]
                seen.execute("REPLACE INTO seen VALUES (?, ?)", [key, count + 1])
            except sqlite3.Error as error:
                raise OSError(f"cannot write to the temporary folder: {error}") from None
            yield Row(name, record.line, row_seed(job.seed, str(name), count), columns, fault)


def row_seed(seed: int, name: str, repeat: int) -> int:
    """It has 53 bits, which any JSON reader keeps. Runs are resumed, so this must never change."""
    digest = hashlib.sha256(json.dumps([seed % 2**64, name, repeat]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 11


def _columns(record: Record, column: str | None) -> tuple[dict[str, Any], str | None]:
    try:
        return ({}, record.fault) if record.fault else (as_row(record.value, column), None)
    except ValueError as error:
        return {}, str(error)


def _is_openai(columns: Mapping[str, Any]) -> bool:
    return "custom_id" in columns and "body" in columns
