"""Reads JSON values that follow one another, as in JSON Lines, or the items of JSON arrays.

Either may be indented. A bad line of JSON Lines spoils only its own record. Inside an array or an
indented value nothing shows where the next record starts, so an error there ends the reading.
"""

import json
import re
from collections.abc import Iterator
from typing import IO

from mtp_jax.errors import InputError
from mtp_jax.records import Record
from mtp_jax.records.source import Source, encoding_fault

_SPACE = re.compile(r"[\s\ufeff]*")
_PIECE = 1 << 16  # The fewest characters that are read at once.
_decode = json.JSONDecoder().raw_decode


def json_records(source: Source) -> Iterator[Record]:
    with source.text() as stream:
        cursor = _Cursor(source, stream)
        while first := cursor.peek():
            if first == "[" and not cursor.in_json_lines:
                yield from cursor.items()
                continue
            record = cursor.value()
            if isinstance(record.value, list):
                for item, value in enumerate(record.value):
                    yield Record(record.line, value, item=item)
            else:
                yield record


class _Cursor:
    """A position in a stream of JSON. It buffers little more than the value being read."""

    def __init__(self, source: Source, stream: IO[str]) -> None:
        self._source = source
        self._stream = stream
        self._text = ""
        self._at = 0
        self._line = 1
        self.in_json_lines = False  # Whether a value has been read outside any array.

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[Record]:
        """Read the array that starts here, one item at a time."""
        item = 0
        self._move(self._at + 1)
        while self.peek() != "]":
            yield self.value(item)
            item += 1
            following = self.peek()
            if following == ",":
                self._move(self._at + 1)
            elif following != "]":
                raise self._fatal("the array needs a comma or its end here")
        self._move(self._at + 1)

    def value(self, item: int | None = None) -> Record:
        """Read the value that starts here. `item` is its index, if it is inside an array."""
        line = self._line
        self.in_json_lines |= item is None
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error on the buffer's last line may only mean that the buffer ends too soon.
                if self._text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                return self._skip_line(error.msg.removesuffix(" at"), error.pos, item)
            except (ValueError, RecursionError) as error:  # Too many digits, or too many levels.
                return self._skip_line(str(error), self._at, item)
            if end < len(self._text) or not self._read_more():  # A number might go on.
                break
        if not isinstance(value, dict | list | str) and item is None:
            return self._skip_line("Expecting an object", self._at, item)
        fault = encoding_fault(self._text[self._at : end])
        self._move(end)
        return Record(line, fault=fault, item=item) if fault else Record(line, value, item=item)

    def _skip_line(self, cause: str, where: int, item: int | None) -> Record:
        """Turn the rest of the line into a bad record, if the reading can go on after it."""
        offset = where - self._at  # Reading more moves the buffer.
        end = self._text.find("\n", self._at)
        while end < 0 and item is None and self._read_more():
            end = self._text.find("\n", self._at)
        rest = self._text[self._at : end if end >= 0 else None]
        if item is not None or rest.strip() in ("{", "["):
            self._move(self._at + offset)
            raise self._fatal(cause)
        self._move(self._at + len(rest))
        return Record(self._line, fault=encoding_fault(rest) or f"not valid JSON ({cause})")

    def _fatal(self, cause: str) -> InputError:
        return InputError(f"{self._source}, line {self._line} is not valid JSON ({cause})")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Drop what has been consumed and double the rest. Return False at the end of the file."""
        held = len(self._text) - self._at
        self._source.check_length(held, self._line)
        more = self._stream.read(max(min(held, self._source.longest + 1 - held), _PIECE))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)
