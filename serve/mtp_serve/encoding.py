"""Writes JSON. The output is ASCII, so no text can fail to encode or break a stream's lines."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_ITEMS_AT_ONCE = 1024
_CHUNK_CHARACTERS = 1 << 20


def in_pieces(value: Any) -> Iterator[str]:
    """The same as `encode`, which holds the GIL for seconds on a large answer."""
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{encode(str(key))}:"
            yield from in_pieces(item)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + encode(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    elif isinstance(value, list) and value and _is_choice(value[0]):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from in_pieces(item)
        yield "]"
    else:
        yield encode(value)


def in_chunks(pieces: Iterable[str]) -> list[bytes]:
    """Join the pieces into chunks that the event loop can each send in a moment."""
    chunks = [bytearray()]
    for piece in pieces:
        if len(chunks[-1]) > _CHUNK_CHARACTERS:
            chunks.append(bytearray())
        chunks[-1] += piece.encode()
    return [bytes(chunks.pop(0)) for _ in range(len(chunks))]


def _is_choice(value: Any) -> bool:
    return isinstance(value, dict) and "finish_reason" in value
