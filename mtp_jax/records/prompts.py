"""Which of a row's columns is its prompt."""

from collections.abc import Mapping
from typing import Any

from mtp_jax.errors import InputError
from mtp_jax.records.columns import LIKELY_PROMPTS, PROMPTS, folded, tidied


def wanted_columns(column: str | None) -> tuple[str, ...]:
    return (folded(column),) if column else (*PROMPTS, *LIKELY_PROMPTS)


def as_row(value: Any, column: str | None = None) -> dict[str, Any]:
    """A line of text, or a JSON string, is a row with only a prompt."""
    if isinstance(value, str):
        return {column or "prompt": value}
    if not isinstance(value, Mapping):
        raise InputError(f"a row must be a JSON object or a string, not {value!r:.60}")
    return tidied(value)


def prompt_column(row: Mapping[str, Any], column: str | None) -> str:
    filled = [name for name, value in row.items() if value is not None and value != ""]
    if column:
        found = [name for name in filled if folded(name) == folded(column)]
        found = [column] if column in found else found
    else:
        found = [name for name in PROMPTS if name in filled][:1]
        if row.keys().isdisjoint(PROMPTS):
            found = [name for name in LIKELY_PROMPTS if name in row]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"the prompt may be {' or '.join(found)}; say which with --prompt-column")
    if any(folded(name) in wanted_columns(column) for name in row):
        raise InputError("the prompt is empty")
    hint = f"no column {column}" if column else "no prompt, messages or prompt_token_ids"
    raise InputError(f"it has {hint}; name one of {list(row)!r:.200} with --prompt-column")


def read_prompt(row: Mapping[str, Any], column: str | None) -> tuple[str, Any]:
    """Its kind, which is one of `PROMPTS`, and its value."""
    name = prompt_column(row, column)
    value = row[name]
    if name in PROMPTS and name != "prompt":
        return name, value
    first = value[0] if isinstance(value, list) and value else None
    return {dict: "messages", int: "prompt_token_ids"}.get(type(first), "prompt"), value
