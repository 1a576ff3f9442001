"""JSON values one after another, as in JSON Lines, or the items of arrays. Either may be indented.

A bad line spoils only its own record. Inside an array or an indented value nothing shows where the
next record starts, so a fault there ends the reading.
"""

import json
import re
from collections.abc import Iterator
from typing import IO

from mtp_jax.errors import InputError
from mtp_jax.records import Record
from mtp_jax.records.source import Source, undecoded

_SPACE = re.compile(r"[\s\ufeff]*")
_PIECE = 1 << 16
_decode = json.JSONDecoder().raw_decode


def json_records(source: Source) -> Iterator[Record]:
    with source.text() as stream:
        cursor = _Cursor(source, stream)
        while first := cursor.peek():
            if first == "[" and not cursor.among_lines:
                yield from cursor.items()
            else:
                record = cursor.value()
                yield from _flattened(record) if isinstance(record.value, list) else [record]


def _flattened(record: Record) -> Iterator[Record]:
    return (Record(record.line, value, item=item) for item, value in enumerate(record.value))


class _Cursor:
    def __init__(self, source: Source, stream: IO[str]) -> None:
        self._source = source
        self._stream = stream
        self._text = ""
        self._at = 0
        self._line = 1
        self.among_lines = False  # Something other than an array has been read.

    def peek(self) -> str:
        """The next character after any space; none at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[Record]:
        item = 0
        self._move(self._at + 1)
        while self.peek() != "]":
            yield self.value(item)
            item += 1
            if (following := self.peek()) == ",":
                self._move(self._at + 1)
            elif following != "]":
                raise self._fatal("the array needs a comma or its end here")
        self._move(self._at + 1)

    def value(self, item: int | None = None) -> Record:
        line = self._line
        self.among_lines |= item is None
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if self._text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                return self._skip_line(error.msg.removesuffix(" at"), error.pos, item)
            except (ValueError, RecursionError) as error:
                return self._skip_line(str(error), self._at, item)
            if end < len(self._text) or not self._read_more():  # A number might go on.
                break
        if not isinstance(value, dict | list | str) and item is None:
            return self._skip_line("Expecting an object", self._at, item)
        fault = undecoded(self._text[self._at : end])
        self._move(end)
        return Record(line, fault=fault, item=item) if fault else Record(line, value, item=item)

    def _skip_line(self, cause: str, where: int, item: int | None) -> Record:
        where -= self._at
        while (end := self._text.find("\n", self._at)) < 0 and item is None and self._read_more():
            pass
        rest = self._text[self._at : end if end >= 0 else None]
        if item is not None or rest.strip() in ("{", "["):
            self._move(self._at + where)
            raise self._fatal(cause)
        self._move(self._at + len(rest))
        return Record(self._line, fault=undecoded(rest) or f"not valid JSON ({cause})")

    def _fatal(self, cause: str) -> ValueError:
        return InputError(f"{self._source}, line {self._line} is not valid JSON ({cause})")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        self._source.check_length(held, self._line)
        more = self._stream.read(max(min(held, self._source.longest + 1 - held), _PIECE))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)
