"""Turns the bytes of a request into one of the schema's bodies, in a bounded time."""

import json
from collections.abc import Mapping
from itertools import count
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from mtp_serve import limits
from mtp_serve.errors import ApiError, invalid_body

Body = TypeVar("Body", bound=BaseModel)


def parse_body(model: type[Body], raw: bytes, content_type: str) -> Body:
    """A web page can post other types of content to any address, so those are refused."""
    media_type = content_type.partition(";")[0].strip().lower()
    is_json = media_type.startswith("application/") and media_type.endswith(("/json", "+json"))
    fields = _parse_json(raw) if is_json else None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object, sent as application/json")
    return validated(model, fields)


def validated(model: type[Body], fields: Mapping[str, Any]) -> Body:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise invalid_body(error.errors(include_url=False, include_input=False)) from None


def _parse_json(raw: bytes) -> Any:
    """The hooks for numbers also let other threads run."""
    decimals = count(1)

    def integer(text: str) -> int:
        _require_at_most(len(text), limits.MAX_DIGITS, "digits in a number")
        return int(text)

    def decimal(text: str) -> float:
        _require_at_most(next(decimals), limits.MAX_DECIMALS, "numbers that are not integers")
        return float(text)

    try:
        text = raw.decode(json.detect_encoding(raw))
        _check_structure(text.encode())
        return json.loads(text, parse_int=integer, parse_float=decimal)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None


def _check_structure(text: bytes) -> None:
    """Count the punctuation outside the strings. NumPy releases the GIL while it does."""
    unescaped = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = unescaped[~np.logical_xor.accumulate(unescaped == ord('"'))]
    opens = (outside == ord("[")) | (outside == ord("{"))
    closes = (outside == ord("]")) | (outside == ord("}"))
    _require_at_most(np.count_nonzero(outside == ord(":")), limits.MAX_KEYS, "keys")
    _require_at_most(np.count_nonzero(outside == ord(",")), limits.MAX_VALUES, "values")
    _require_at_most(np.count_nonzero(opens), limits.MAX_CONTAINERS, "arrays and objects")
    brackets = opens[opens | closes][: 2 * limits.MAX_CONTAINERS]
    depth = np.where(brackets, 1, -1).cumsum().max(initial=0)
    _require_at_most(depth, limits.MAX_DEPTH, "levels of nesting")


def _require_at_most(found: Any, most: int, what: str) -> None:
    if found > most:
        raise ApiError(400, f"the body's JSON has more than {most:,} {what}")
