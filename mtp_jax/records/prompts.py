"""Finds a row's prompt among its columns. `column` is the one that the user named, if any."""

import re
from collections.abc import Mapping
from typing import Any

from mtp_jax.errors import InputError, require_choice
from mtp_jax.records.columns import LIKELY_PROMPTS, PROMPTS, ListLike, normalize_name, normalize_row

# Well-known data sets keep a part of the prompt in these columns, beside one of `LIKELY_PROMPTS`.
_PASSAGES = "context", "passage"
_SYSTEM_PROMPTS = "system", "system_prompt"
_WITH_NO_USUAL_FORM = "choices", "options", "history", "contexts", "passages", "documents"
_STARTS_AS_CHAT = re.compile(r"\s*\[\s*\{\s*\W(role|content|from|value)\W\s*:")
_ALONE = "--prompt-column names the one column to send"
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}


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
        raise InputError(f"the prompt may be {' or '.join(found)}; {_ALONE}")
    if any(normalize_name(name) in wanted_columns(column) for name in row):
        raise InputError("the prompt is empty")
    missing = f"no column {column}" if column else "no prompt, messages or prompt_token_ids"
    raise InputError(f"it has {missing}; name one of {list(row)!r:.200} with --prompt-column")


def read_prompt(row: Mapping[str, Any], column: str | None) -> tuple[str, Any]:
    """Return the prompt's kind, which is one of `PROMPTS`, and its value."""
    name = prompt_column(row, column)
    if name in ("prompt_token_ids", "turns"):
        return name, row[name]
    value = chat_in(row[name], answered=False)
    first_item = value[0] if isinstance(value, list) and value else None
    kind = {dict: "messages", int: "prompt_token_ids"}.get(type(first_item), "prompt")
    if name == "messages":
        return name, value
    if column or name in PROMPTS:
        return kind, value
    return _with_companions(kind, value, name, row)


def chat_in(value: Any, *, answered: bool) -> Any:
    """If a column's value is a chat in any usual form, return its messages. Otherwise return it.

    A ShareGPT conversation ends with the data set's own answer, which stays only if `answered`.
    """
    if isinstance(value, ListLike):
        parsed = value.parsed()
        if _all_have(parsed, "role") or _all_have(parsed, "from"):
            value = parsed
        elif isinstance(parsed, str) and _STARTS_AS_CHAT.match(value):
            raise InputError(f"the cell {value!r:.60} starts as a list of messages, but is not one")
        elif isinstance(parsed, list) and set(map(type, parsed)) == {int}:
            raise InputError(
                f"the cell {value!r:.60} may be text or token ids; call its column "
                "prompt_token_ids, or give the row as JSON"
            )
    if not _all_have(value, "from") or _all_have(value, "role"):
        return value
    for turn in value:
        require_choice("a turn's from", turn["from"], _SPEAKERS)
    messages = [{"role": _SPEAKERS[turn["from"]], "content": turn.get("value")} for turn in value]
    return messages if answered or messages[-1]["role"] != "assistant" else messages[:-1]


def _all_have(items: Any, key: str) -> bool:
    return bool(items and isinstance(items, list)) and all(
        isinstance(item, dict) and key in item for item in items
    )


def _with_companions(kind: str, prompt: Any, name: str, row: Mapping[str, Any]) -> tuple[str, Any]:
    """Complete a prompt whose column was guessed, as the data sets with such columns mean it."""
    passages = (*_PASSAGES, "input") if name == "instruction" else _PASSAGES
    companions = {
        normalize_name(key): value
        for key, value in row.items()
        if normalize_name(key) in (*passages, *_SYSTEM_PROMPTS, *_WITH_NO_USUAL_FORM)
        and value not in (None, "", [], "[]")
        and value == value  # pandas writes a missing value as NaN.
    }
    if not companions or prompt in (None, ""):
        return kind, prompt
    is_text = isinstance(prompt, str)
    for key, value in companions.items():
        fits = is_text if key in passages else is_text or kind == "messages"
        if key in _WITH_NO_USUAL_FORM or not (fits and isinstance(value, str)):
            raise InputError(
                f"{key} seems to be a part of the prompt in {name}, but how to join them is not "
                f"known; write a prompt column. Otherwise {_ALONE}"
            )
    if texts := [companions[key] for key in passages if key in companions]:
        prompt = "\n\n".join([prompt, *texts] if name == "instruction" else [*texts, prompt])
    systems = [companions[key] for key in _SYSTEM_PROMPTS if key in companions]
    if not systems:
        return kind, prompt
    messages = [{"role": "user", "content": prompt}] if is_text else prompt
    return "messages", [{"role": "system", "content": "\n\n".join(systems)}, *messages]


def _candidates(row: Mapping[str, Any], column: str | None) -> list[str]:
    filled = [name for name, value in row.items() if value is not None and value != ""]
    if column:
        if column in filled:
            return [column]
        return [name for name in filled if normalize_name(name) == normalize_name(column)]
    if row.keys().isdisjoint(PROMPTS):
        # In Alpaca, `input` completes the instruction, and `text` has both with the answer.
        is_alpaca = "instruction" in row and "input" in row
        passed_over = ("input", "text") if is_alpaca else ()
        found = [name for name in LIKELY_PROMPTS if name in row and name not in passed_over]
        return [name for name in found if name != "conversations"] or found  # It often repeats one.
    return [name for name in PROMPTS if name in filled][:1]
