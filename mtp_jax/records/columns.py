"""The columns that mean something here: how they may be spelled, and the types of their cells."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mtp_jax.errors import InputError

PROMPTS = ("prompt_token_ids", "prompt", "messages", "turns")
"""Of those that a row has, the first is its prompt."""
LIKELY_PROMPTS = ("question", "instruction", "input", "query", "problem", "text", "prompts")

_WHOLE = {"n", "max_tokens", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs"}
_REAL = {
    *("temperature", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_TRUTH = {"ignore_eos", "include_stop_str_in_output", "skip_special_tokens"}
_NESTED = {
    *("prompt_token_ids", "token_ids", "messages", "turns", "tools", "chat_template_kwargs"),
    *("sampling_params", "stop_token_ids", "logit_bias", "body"),
}
PARAMETERS = frozenset({*_WHOLE, *_REAL, *_TRUTH, "stop", "stop_token_ids", "logit_bias"})
_TYPED = PARAMETERS | _NESTED
_KNOWN = {*_TYPED, *PROMPTS, *LIKELY_PROMPTS, "id", "question_id", "category", "finish_reason"}


@lru_cache(1024)
def folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def spelled(name: str) -> str:
    """A known column's own name, however it was typed. Any other keeps its spelling."""
    return folded(name) if folded(name) in _KNOWN else name


def tidied(row: Mapping[str, Any]) -> dict[str, Any]:
    """With known columns under their own names, and whole numbers that pandas widened restored."""
    tidy = {}
    for key, value in row.items():
        name = key if spelled(key) in row or spelled(key) in tidy else spelled(key)
        if isinstance(value, float) and name in _TYPED | {"id"}:
            whole = name not in _REAL and value.is_integer() and abs(value) < 2**53
            value = None if value != value else int(value) if whole else value
        tidy[name] = value
    return tidy


def typed(name: str, cell: str) -> Any:
    """A CSV cell's value. One that cannot be read stays text, for its user to refuse by name."""
    text = cell.strip()
    if name == "stop" and not text.startswith("["):
        return cell or None
    if name not in _TYPED:
        return cell
    if not text:
        return None
    if name in _REAL or (name in _WHOLE and re.fullmatch(r"-?\d+(,0)?", text)):
        text = text.replace(",", ".")
    with suppress(ValueError):
        if name in _WHOLE | _REAL:
            return int(text) if re.fullmatch(r"[-+]?\d+", text) else _unambiguous(name, text)
    if name in _TRUTH:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), cell)
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python does.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(text), list | dict):
                return value
    return cell


def _unambiguous(name: str, text: str) -> float:
    """As a count, 1.000 may be one or a thousand, and 1.2E+15 is a seed that was rounded."""
    if name in _WHOLE and not re.fullmatch(r"-?\d+\.00?", text):
        raise InputError(text)
    return float(text)
