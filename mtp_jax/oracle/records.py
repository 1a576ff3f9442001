"""From a file of any of the forms that `verify` reads, to rows of our own form."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mtp_jax.errors import InputError, located
from mtp_jax.oracle.replies import Row, events, joined, rows_of
from mtp_jax.records.columns import PARAMETERS
from mtp_jax.records.layout import Layout, find_layout, head
from mtp_jax.records.source import opened

MAX_BYTES = 1 << 30
Placed = tuple[str, Any]
"""A record, after its place in words."""

_OBJECTS = re.compile(r"\s*\[?\s*\{")
_COLUMNS = ("token_ids", "text")
# Of a row from `mtp-jax batch`, whose other columns are the user's and may have any name.
_BATCH_MARKS = {"sample_index", "prompt_token_ids", "token_ids", "seed", "sampling_params"}
_BATCH_FIELDS = ("prompt_token_ids", "token_ids", "logprobs", "finish_reason", "error", *PARAMETERS)


def read_records(file: Path, *, may_be_plain: bool = False) -> list[Placed]:
    """Rows in any format, a saved stream, or else one plain text."""
    with opened(file, MAX_BYTES) as source:
        layout = find_layout(source, _COLUMNS)
        start = "" if layout.format == "parquet" else head(source)
        if re.match(r"\s*data: ?\{", start):
            text = source.whole()
            with located(source.name):
                return [(source.name, reply) for reply in joined(events(text.split("\n")))]
        plain = layout.format == "text"
        table = layout.format == "parquet" or source.suffix in (".csv", ".tsv")
        if may_be_plain and not table and (source.suffix == ".txt" or not _OBJECTS.match(start)):
            return [(source.name, {"id": file.name, "text": source.whole()})]
        records: list[Placed] = []
        for record in Layout(source, "json") if plain else layout:
            if record.fault:
                hint = "; plain text needs --prompt" * (plain and not records)
                raise InputError(f"{record.place(source)} is {record.fault}{hint}")
            records.append((record.place(source), record.value))
        return records


def to_rows(records: Iterable[Placed]) -> Iterator[tuple[str, Row]]:
    """Replies are joined with their requests: in one record, or by `custom_id` in a batch."""
    requests: dict[Any, Any] = {}
    answers: list[Placed] = []
    for place, record in records:
        with located(place):
            if not isinstance(record, Mapping):
                raise InputError(f"a record must be a JSON object, not {record!r:.60}")
            if record.keys() >= _BATCH_MARKS:
                answers += [(place, row) for row in _from_batch(record)]
            elif "custom_id" in record and "body" in record:
                requests[record["custom_id"]] = record["body"]
            elif "condition" in record and "rows" in record:  # What a sweep collected.
                answers += [(place, row) for row in record["rows"]]
            else:
                answers.append((place, record))
    for place, record in answers:
        with located(place):
            request = record.get("request") or requests.get(record.get("custom_id"), {})
            rows = list(_rows(record, request))
        yield from ((place, row) for row in rows)


def _from_batch(record: Mapping[str, Any]) -> Iterator[Row]:
    name = record.get("id")
    sample = record["sample_index"]
    name = f"{name}/{sample}" if sample else name
    for turn, row in enumerate([record, *record.get("later_turns", ())], 1):
        fields = {key: row[key] for key in _BATCH_FIELDS if key in row}
        about = {"id": f"{name}, turn {turn}" if turn > 1 else name}
        yield about | {"sampling_params": record.get("sampling_params")} | fields


def _rows(record: Mapping[str, Any], request: Mapping[str, Any]) -> Iterator[Row]:
    reply = record["response"] if isinstance(record.get("response"), Mapping) else record
    reply = reply.get("body") or reply
    if failure := record.get("error") or reply.get("error"):
        yield {"id": record.get("custom_id", record.get("id")), "error": failure}
        return
    asked = _flat(request) | _flat(record)
    if "choices" not in reply and "meta_info" not in reply:
        yield asked
        return
    rows = list(rows_of(reply))
    name = record.get("custom_id", record.get("id"))
    for index, row in enumerate(rows):
        if reply is not record and name is not None:
            row["id"] = f"{name}/{index}" if len(rows) > 1 else name
        prompts = asked.get("prompt")
        if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
            row["prompt"] = prompts[index * len(prompts) // len(rows)]
        if "meta_info" in reply:
            row["prompt"] = request.get("input_ids") or request.get("text")
        yield asked | {"logprobs": None, "text": None} | without_nulls(row)


def _flat(fields: Mapping[str, Any]) -> Row:
    """Of the fields that two levels share, such as `logprobs`, the outer one stands."""
    inner = {**(fields.get("sampling_params") or {}), **(fields.get("extra_body") or {})}
    return without_nulls(inner) | without_nulls(fields)


def without_nulls(fields: Mapping[str, Any]) -> Row:
    return {key: value for key, value in fields.items() if value is not None}
