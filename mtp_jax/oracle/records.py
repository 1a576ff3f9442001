"""From a file of any of the forms that `verify` reads, to rows of our own form."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtp_jax.oracle.replies import Row, events, joined, rows_of

MAX_BYTES = 1 << 30
Placed = tuple[str, Any]
"""A record, after its place in words."""

_SPACE = re.compile(r"[\s\ufeff]*")


def read_text(file: Path) -> str:
    """It may be a pipe."""
    too_large = file.is_file() and file.stat().st_size > MAX_BYTES
    with file.open("rb") as stream:
        if too_large or len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{file} is larger than {MAX_BYTES >> 30} GiB; split it")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise ValueError(f"{file} is not UTF-8 or UTF-16 text: {error}") from None


def read_records(file: Path, *, may_be_plain: bool = False) -> list[Placed]:
    """JSON values one after another, a list of them, a saved stream, or else one plain text."""
    text = read_text(file)
    if re.match(r"\s*data: ?\{", text):
        with located(str(file)):
            return [(str(file), reply) for reply in joined(events(text.split("\n")))]
    if may_be_plain and (file.suffix.lower() == ".txt" or not re.match(r"\s*\[?\s*\{", text)):
        return [(str(file), {"id": file.name, "text": text.replace("\r\n", "\n")})]
    records: list[Placed] = []
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (at := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            hint = "; plain text needs --prompt" * (at == 0 and text[0] not in "[{")
            raise ValueError(f"{file}, line {line} is not valid JSON ({error}){hint}") from None
        place = f"{file}, line {line}"
        if isinstance(value, list):
            records += [(f"{place}, item {index}", item) for index, item in enumerate(value)]
        else:
            records.append((place, value))
    return records


def to_rows(records: Iterable[Placed]) -> Iterator[tuple[str, Row]]:
    """Replies are joined with their requests: in one record, or by `custom_id` in a batch."""
    requests, answers = {}, []
    for place, record in records:
        with located(place):
            if not isinstance(record, Mapping):
                raise ValueError(f"a record must be a JSON object, not {record!r:.60}")
            if "custom_id" in record and "body" in record:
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
    rows, name = list(rows_of(reply)), record.get("custom_id", record.get("id"))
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


@contextmanager
def located(place: str) -> Iterator[None]:
    """Any fault in reading a record, as one that says where."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{place} is not in a form that is known here ({error!r:.100})") from None
