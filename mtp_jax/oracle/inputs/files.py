"""Reads the files that `verify` accepts, and converts their records into rows.

A *record* is one JSON value or table row, as the file has it. It may be a row already, a server's
reply, a request of an OpenAI batch, or a line that `mtp-jax batch` or `mtp-jax sweep` wrote.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mtp_jax.errors import InputError, located
from mtp_jax.oracle.inputs.replies import (
    OutputFields,
    is_llama_cpp_native,
    is_reply,
    is_sglang_native,
    replies_in_stream,
    rows_of,
)
from mtp_jax.records.columns import with_integers
from mtp_jax.records.layout import Layout, find_layout, head
from mtp_jax.records.source import opened
from mtp_jax.utils.json_fields import (
    JsonObject,
    optional_id,
    optional_list,
    optional_object,
    require_object,
    require_objects,
    without_nulls,
)

MAX_BYTES = 1 << 30
LocatedRecord = tuple[str, Any]
"""Where a record is, in words for an error message, and the record itself."""

_STARTS_AS_JSON = re.compile(r"\s*\[?\s*\{")
_STARTS_AS_STREAM = re.compile(r"\s*data: ?\{")
_OUTPUT_COLUMNS = ("token_ids", "text")
# These keys identify a row from `mtp-jax batch`. Only the listed fields are read from such a row,
# because its other columns are the user's own and may have any name.
_BATCH_KEYS = {"sample_index", "prompt_token_ids", "token_ids", "seed", "sampling_params"}
_BATCH_FIELDS = ("prompt_token_ids", "token_ids", "logprobs", "finish_reason", "error", "seed")


def read_records(file: Path, *, may_be_plain: bool = False) -> list[LocatedRecord]:
    """Read a table, JSON or a saved stream. With `may_be_plain`, other text is one output."""
    with opened(file, MAX_BYTES) as source:
        layout = find_layout(source, _OUTPUT_COLUMNS, when_unsure="text")
        start = "" if layout.format == "parquet" else head(source)
        if _STARTS_AS_STREAM.match(start):
            text = source.whole()
            with located(source.name):
                return [(source.name, reply) for reply in replies_in_stream(text)]

        is_table = layout.format == "parquet" or source.suffix in (".csv", ".tsv")
        looks_plain = source.suffix == ".txt" or not _STARTS_AS_JSON.match(start)
        if may_be_plain and looks_plain and not is_table:
            return [(source.name, {"id": file.name, "text": source.whole()})]

        format_is_unknown = layout.format == "text"
        if format_is_unknown:
            layout = Layout(source, "json")
        records: list[LocatedRecord] = []
        for record in layout:
            if record.fault:
                message = f"{record.place(source)} is {record.fault}"
                if format_is_unknown and not records:
                    message += "; plain text needs --prompt"
                raise InputError(message)
            records.append((record.place(source), record.value))
        return records


def to_rows(records: Iterable[LocatedRecord]) -> Iterator[tuple[str, OutputFields]]:
    """Yield each output as a row, after its location.

    A reply takes its prompt and sampling parameters from its request, which is either in the same
    record or, in an OpenAI batch, in another record with the same `custom_id`.
    """
    requests: dict[str | int | None, Any] = {}
    results: list[tuple[str, JsonObject]] = []
    for place, value in records:
        with located(place):
            record = require_object("a record", value)
            if record.keys() >= _BATCH_KEYS:
                results += [(place, row) for row in _batch_rows(record)]
            elif "custom_id" in record and "body" in record:
                requests[optional_id(record, "custom_id")] = record["body"]
            elif "condition" in record and "rows" in record:  # A line from `sweep --save`.
                results += [(place, row) for row in require_objects("rows", record["rows"])]
            else:
                results.append((place, record))
    for place, record in results:
        with located(place):
            request = record.get("request") or requests.get(optional_id(record, "custom_id"), {})
            rows = _result_rows(record, request)
        for row in rows:
            yield place, row


def _batch_rows(record: JsonObject) -> Iterator[OutputFields]:
    """Yield a row for each turn of a record from `mtp-jax batch`."""
    name = record.get("id")
    if record["sample_index"]:
        name = f"{name}/{record['sample_index']}"
    later_turns = require_objects("later_turns", optional_list(record, "later_turns"))
    for number, turn in enumerate([record, *later_turns], 1):
        row = {key: turn[key] for key in _BATCH_FIELDS if key in turn}
        row["id"] = f"{name}, turn {number}" if number > 1 else name
        row["engine"] = "mtp-jax"
        row["sampling_params"] = record["sampling_params"]
        yield row


def _result_rows(record: JsonObject, request: object) -> list[OutputFields]:
    """Convert a record that is a row, is a reply, or wraps a reply in `response` or `body`."""
    response = record.get("response")
    # Given several prompts, the engines' own routes return a list of replies.
    several = response if isinstance(response, list) and response else []
    if not all(isinstance(one, Mapping) and is_reply(one) for one in several):
        several = []
    reply = several[0] if several else response if isinstance(response, Mapping) else record
    reply = optional_object(reply, "body") or reply
    name = record.get("custom_id", record.get("id"))
    if error := record.get("error") or reply.get("error"):
        return [{"id": name, "error": error}]

    request = _flattened(require_object("its request", request))
    request |= without_nulls(optional_object(reply, "generation_settings"))
    requested = [*request, *_nested(record)]
    if not is_reply(reply):
        return [request | _flattened(record) | {"request_fields": requested}]

    # What lies beside a reply's own fields is the user's. llama.cpp's `stop` is no parameter.
    is_bare = reply is record and is_llama_cpp_native(reply)
    beside = _nested(record) if is_bare else _flattened(record)
    given = request | beside
    rows = [row for one in several or [reply] for row in rows_of(one)]
    prompts = given.get("prompt")
    if is_sglang_native(reply):
        prompts = request.get("input_ids") or request.get("text") or prompts
    for index, row in enumerate(rows):
        row["choice_index"] = index
        if reply is not record and name is not None:
            row["id"] = f"{name}/{index}" if len(rows) > 1 else name
        if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
            # A request with several prompts has the same number of choices for each.
            row["prompt"] = prompts[index * len(prompts) // len(rows)]
            row["choice_index"] %= max(len(rows) // len(prompts), 1)
        elif prompts is not None:
            row["prompt"] = prompts
    # In a request, `logprobs` and `text` are a count and a prompt, so the rows must not get them.
    given |= {"logprobs": None, "text": None, "request_fields": requested, "is_reply": True}
    return [given | without_nulls(row) for row in rows]


def _nested(fields: JsonObject) -> OutputFields:
    extra = optional_object(fields, "extra_body")
    return without_nulls(with_integers({**optional_object(fields, "sampling_params"), **extra}))


def _flattened(fields: JsonObject) -> OutputFields:
    """Lift nested parameters to the top level. Where both levels have a key, the outer one wins."""
    return _nested(fields) | without_nulls(with_integers(fields))
