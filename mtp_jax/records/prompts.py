"""Finds the column that holds a row's prompt. `column` is the one that the user named, if any."""

from collections.abc import Mapping
from typing import Any

from mtp_jax.errors import InputError
from mtp_jax.records.columns import LIKELY_PROMPTS, PROMPTS, normalize_name, normalize_row


def wanted_columns(column: str | None) -> tuple[str, ...]:
    """Return the normalised names that a prompt's column may have."""
    return (normalize_name(column),) if column else (*PROMPTS, *LIKELY_PROMPTS)


def as_row(value: Any, column: str | None = None) -> dict[str, Any]:
    """Return a record's columns. A line of text, or a JSON string, is a row with only a prompt."""
    if isinstance(value, str):
        return {column or "prompt": value}
    if not isinstance(value, Mapping):
        raise InputError(f"a row must be a JSON object or a string, not {value!r:.60}")
    return normalize_row(value)


def prompt_column(row: Mapping[str, Any], column: str | None) -> str:
    """Return the name of the prompt's column, or raise InputError if there is not exactly one."""
    found = _candidates(row, column)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"the prompt may be {' or '.join(found)}; say which with --prompt-column")
    if any(normalize_name(name) in wanted_columns(column) for name in row):
        raise InputError("the prompt is empty")
    missing = f"no column {column}" if column else "no prompt, messages or prompt_token_ids"
    raise InputError(f"it has {missing}; name one of {list(row)!r:.200} with --prompt-column")


def read_prompt(row: Mapping[str, Any], column: str | None) -> tuple[str, Any]:
    """Return the prompt's kind, which is one of `PROMPTS`, and its value."""
    name = prompt_column(row, column)
    value = row[name]
    if name in PROMPTS and name != "prompt":
        return name, value
    first_item = value[0] if isinstance(value, list) and value else None
    if type(first_item) is dict:
        return "messages", value
    if type(first_item) is int:
        return "prompt_token_ids", value
    return "prompt", value


def _candidates(row: Mapping[str, Any], column: str | None) -> list[str]:
    filled = [name for name, value in row.items() if value is not None and value != ""]
    if column:
        if column in filled:
            return [column]
        return [name for name in filled if normalize_name(name) == normalize_name(column)]
    if row.keys().isdisjoint(PROMPTS):
        return [name for name in LIKELY_PROMPTS if name in row]
    return [name for name in PROMPTS if name in filled][:1]
