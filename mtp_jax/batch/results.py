"""What a worker hands to the output: JSON Lines that any strict reader accepts, and counts."""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

# Control characters, line separators, direction marks and surrogates. Unescaped, they could split
# a line, act on a terminal or fail to encode.
_ESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class Results:
    """The output lines of zero or more consecutive rows, and the work done since the last ones."""

    lines: bytearray = field(default_factory=bytearray)
    kernels: frozenset[str] = frozenset()  # Describes the kernels and hardware that made them.
    rows: int = 0
    failed: int = 0  # Rows with an error.
    cut_off: int = 0  # Samples that ended at a length limit.
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    def add(self, more: "Results") -> None:
        self.lines += more.lines
        self.kernels |= more.kernels
        self.rows += more.rows
        self.failed += more.failed
        self.cut_off += more.cut_off
        self.tokens += more.tokens
        self.drafted += more.drafted
        self.accepted += more.accepted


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
