"""The columns that have a meaning here: how they may be spelled, and the types of their cells."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mtp_jax.sampling.params import PARAMETER_TYPES
from mtp_jax.sampling.structured import REQUEST_FIELDS

PROMPTS = ("prompt_token_ids", "prompt", "messages", "turns")
"""The first of these columns that a row has is its prompt."""

LIKELY_PROMPTS = (
    *("question", "instruction", "input", "query", "problem", "text", "prompts"),
    "conversations",
)
"""In a row with none of `PROMPTS`, one of these is the prompt, if the row has only one."""

PARAMETERS = frozenset(PARAMETER_TYPES)
"""The sampling parameters that a row may set."""

OPENAI_PARAMETERS = frozenset({"max_completion_tokens", *REQUEST_FIELDS})
"""The other spellings that a request to OpenAI's or vLLM's API has for some of them."""

# A CSV cell in one of these columns is parsed. In any other column it stays text.
_CELL_TYPES: dict[str, Any] = {
    **PARAMETER_TYPES,
    "max_completion_tokens": int,
    "parallel_tool_calls": bool,
    "guided_json_object": bool,
    "guided_choice": list,
    **dict.fromkeys(["response_format", "tool_choice", "guided_json"], dict),
    "prompt_token_ids": list,
    "token_ids": list,
    "messages": list,
    "conversations": list,
    "turns": list,
    "tools": list,
    "chat_template_kwargs": dict,
    "sampling_params": dict,
    "body": dict,
}
_LABELS = ("id", "question_id", "category", "finish_reason")
_KNOWN = {*_CELL_TYPES, *OPENAI_PARAMETERS, *PROMPTS, *LIKELY_PROMPTS, *_LABELS}
_ID_LISTS = ("prompt_token_ids", "token_ids", "stop_token_ids", "allowed_token_ids")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class ListLike(str):
    """The text of a CSV cell that may stand for a list, in a column that has no fixed type."""

    def parsed(self) -> Any:
        """The list, or else the text."""
        return _parse_collection(self.strip()) or str(self)


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Turn a name such as " Max Tokens" into "max_tokens"."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def canonical_name(name: str) -> str:
    """Return a known column's name however it was typed. Any other column keeps its spelling."""
    normalized = normalize_name(name)
    return normalized if normalized in _KNOWN else name


def normalize_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Give known columns their canonical names, and undo pandas' conversions to float."""
    normalized = {}
    for key, value in row.items():
        name = canonical_name(key)
        if name in row or name in normalized:
            name = key
        normalized[name] = value
    return with_integers(normalized)


def with_integers(row: Mapping[str, Any]) -> dict[str, Any]:
    """Undo pandas' conversions to float, in a row and in the parameters that it nests."""
    restored = dict(row)
    for name, value in row.items():
        if isinstance(value, float) and (name in _CELL_TYPES or name == "id"):
            restored[name] = _restore_from_float(name, value)
        elif name in _ID_LISTS and isinstance(value, list) and float in set(map(type, value)):
            restored[name] = [int(x) if type(x) is float and x.is_integer() else x for x in value]
        elif name == "sampling_params" and isinstance(value, Mapping) and name not in value:
            restored[name] = with_integers(value)
    return restored


def is_structured(name: str) -> bool:
    """Whether a known column holds lists or objects."""
    return _CELL_TYPES.get(name, int) not in (int, float, bool) and name != "stop"


def parse_cell(name: str, cell: str) -> Any:
    """Return a CSV cell's value.

    A cell that cannot be parsed stays text, so that the check of its parameter refuses it by name.
    """
    text = cell.strip()
    if name == "stop" and not text.startswith("["):
        return cell or None
    if name not in _CELL_TYPES:
        return ListLike(cell) if text.startswith("[") else cell
    if not text:
        return None
    kind = _CELL_TYPES[name]
    if kind is bool:
        return _BOOLEANS.get(text.lower(), cell)
    if kind in (int, float):
        number = _parse_number(text, kind)
        if number is not None:
            return number
    collection = _parse_collection(text)
    return cell if collection is None else collection


def _restore_from_float(name: str, value: float) -> float | int | None:
    """pandas stores a missing value as NaN, which turns a column of integers into floats."""
    if value != value:
        return None
    if _CELL_TYPES.get(name) is not float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _parse_number(text: str, kind: type) -> float | int | None:
    """Spreadsheets in many locales write a decimal comma, which is accepted too."""
    if kind is float or re.fullmatch(r"-?\d+,0", text):
        text = text.replace(",", ".")
    is_integer = re.fullmatch(r"[-+]?\d+", text)
    # As an integer, 1.000 may be one or a thousand, and 1.2E+15 is a seed that has been rounded.
    if kind is int and not is_integer and not re.fullmatch(r"-?\d+\.00?", text):
        return None
    try:
        return int(text) if is_integer else float(text)
    except ValueError:
        return None


def _parse_collection(text: str) -> list[Any] | dict[Any, Any] | None:
    """Parse a list or a dict, as JSON or in Python's syntax, which is what pandas writes."""
    for parse in (json.loads, _python_literal):
        # `literal_eval` is documented to raise any of these on malformed input.
        with suppress(
            ValueError,
            SyntaxError,
            TypeError,
            OverflowError,
            RecursionError,
            MemoryError,
            tokenize.TokenError,
        ):
            value = parse(text)
            repr(value)  # It fails on a hexadecimal integer too long to show in a message.
            if isinstance(value, list | dict):
                return value
    return None


def _python_literal(text: str) -> Any:
    """NumPy puts no commas between an array's items, and Python would join two such strings."""
    words: list[str] = []
    has_ended = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if not token.string.strip():
            continue
        is_value = token.type in (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)
        if has_ended and (is_value or token.string in ("[", "{", "-")):
            words.append(",")
        words.append(token.string)
        has_ended = is_value or token.string in ("]", "}")
    return ast.literal_eval(" ".join(words))
