"""A value as one line of strict JSON, which no reader splits and no terminal acts on."""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

_ESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def json_lines(values: Iterable[Any]) -> bytearray:
    text = "".join(_line(value) + "\n" for value in values)
    return bytearray(_ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode())


def _spelled(value: Any) -> str:
    """Parquet also has bytes, dates and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_spelled
).encode


def _line(value: Any) -> str:
    try:
        return _encode(value)
    except (ValueError, TypeError):
        return _encode(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {x if isinstance(x, str) else _spelled(x): _plain(y) for x, y in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
