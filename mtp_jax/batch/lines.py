"""Writes values as JSON Lines that any strict reader accepts."""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

# Control characters, line separators, direction marks and surrogates. Unescaped, they could split
# a line, act on a terminal or fail to encode.
_ESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def json_lines(values: Iterable[Any]) -> bytearray:
    text = "".join(_line(value) + "\n" for value in values)
    return bytearray(_ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode())


def _as_text(value: Any) -> str:
    """Represent what Parquet has and JSON lacks: bytes, dates and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_text
).encode


def _line(value: Any) -> str:
    try:
        return _encode(value)
    except (ValueError, TypeError):  # This is rare, so the value is not copied beforehand.
        return _encode(_sanitized(value))


def _sanitized(value: Any) -> Any:
    """Copy a value, with every key as text and with null for NaN and infinity."""
    if isinstance(value, Mapping):
        return {_as_text(key): _sanitized(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_sanitized, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
