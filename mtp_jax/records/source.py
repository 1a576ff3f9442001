"""A file, a pipe or standard input, as text that can be read more than once."""

import gzip
import hashlib
import io
import json
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mtp_jax.errors import InputError

MAX_RECORD = 64 << 20
_PIECE = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Source:
    path: Path
    name: str
    limit: int | None = None  # Of the whole, in bytes. Without one, each record has its own.

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    @property
    def longest(self) -> int:
        """The most characters in a record."""
        return self.limit or MAX_RECORD

    @contextmanager
    def binary(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(f"{self} is a cut-off or damaged gzip file: {error}") from None

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Every line ends in a line feed. Bytes that are not UTF-8 are left for `undecoded`."""
        with self.binary() as stream:
            encoding = json.detect_encoding(stream.peek(4)[:4])
            try:
                with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
                    yield text
            except UnicodeError as error:
                raise InputError(f"{self} is not UTF-8 or UTF-16 text: {error}") from None

    def lines(self) -> Iterator[str]:
        """Files that were joined have byte-order marks inside, which are dropped."""
        with self.text() as text:
            for number, line in enumerate(iter(lambda: text.readline(self.longest + 1), ""), 1):
                self.check_length(len(line), number)
                yield line.removeprefix("\ufeff")

    def whole(self) -> str:
        text = "".join(self.lines())
        if fault := undecoded(text):
            raise InputError(f"{self} is {fault}")
        return text

    def check_length(self, length: int, line: int) -> None:
        if length > self.longest:
            raise InputError(f"{self}, line {line} is longer than {self.longest >> 20} MiB")

    def digest(self) -> str:
        """Of what it holds, since gzip also stores when it ran."""
        with self.binary() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


def undecoded(text: str) -> str | None:
    if found := _UNDECODED.search(text):
        byte = ord(found[0]) - 0xDC00
        return f"not UTF-8 or UTF-16 text (it has the byte 0x{byte:02x}); save the file as UTF-8"
    return None


@contextmanager
def opened(file: Path, limit: int | None = None) -> Iterator[Source]:
    """`-` is standard input. What is not a plain file is first copied to a temporary one."""
    piped = str(file) == "-"
    if not piped and file.is_file():
        yield _within_limit(Source(file, str(file), limit))
        return
    with (
        nullcontext(sys.stdin.buffer) if piped else file.open("rb") as stream,
        tempfile.NamedTemporaryFile(prefix="mtp-jax-") as copy,
    ):
        while (limit is None or copy.tell() <= limit) and (data := stream.read(_PIECE)):
            copy.write(data)
        copy.flush()
        name = "standard input" if piped else str(file)
        yield _within_limit(Source(Path(copy.name), name, limit))


def _within_limit(source: Source) -> Source:
    if limit := source.limit:
        with source.binary() as stream:
            # A seek stops at the end of gzip's contents, and passes that of a plain file.
            if source.path.stat().st_size > limit or (stream.seek(limit) and stream.read(1)):
                raise InputError(f"{source} is larger than {limit >> 20:,} MiB; split it")
    return source
