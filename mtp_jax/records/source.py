"""Opens a file, a pipe or standard input as text that can be read more than once."""

import hashlib
import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mtp_jax.errors import InputError
from mtp_jax.utils.text_files import decompressed, read_text_file

MAX_RECORD = 64 << 20
_CHUNK_BYTES = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Source:
    """A plain file, perhaps in gzip. `name` is what error messages call it."""

    path: Path
    name: str
    limit: int | None = None  # The most bytes in the whole file. If None, only records are limited.

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    @property
    def longest(self) -> int:
        """The most characters that a record may have."""
        return self.limit or MAX_RECORD

    @contextmanager
    def binary(self) -> Iterator[Any]:
        """Open the file's bytes, decompressed if they are in gzip."""
        with self.path.open("rb") as file, decompressed(file, self.name) as stream:
            yield stream

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Open the file's text. Every line ending becomes a line feed, unless `newline` is empty.

        Bytes that are not UTF-8 become surrogates, so that they spoil only their own record.
        `encoding_fault` finds them.
        """
        with self.binary() as stream:
            encoding = json.detect_encoding(stream.peek(4)[:4])
            try:
                with io.TextIOWrapper(stream, encoding, "surrogateescape", newline) as text:
                    yield text
            except UnicodeError as error:
                raise InputError(f"{self} is not UTF-8 or UTF-16 text: {error}") from None

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Yield each line, less the byte-order marks that concatenated files have inside."""
        with self.text(newline) as text:
            number = 0
            while line := text.readline(self.longest + 1):
                number += 1
                self.check_length(len(line), number)
                yield line.removeprefix("\ufeff")

    def whole(self) -> str:
        return read_text_file(self.path, self.longest, self.name)

    def check_length(self, length: int, line: int) -> None:
        if length > self.longest:
            raise InputError(f"{self}, line {line} is longer than {self.longest >> 20} MiB")

    def digest(self) -> str:
        """Hash the decompressed contents, because a gzip file also stores when it was made."""
        with self.binary() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


def encoding_fault(text: str) -> str | None:
    """If text from `Source.text` holds a byte that could not be decoded, describe the problem."""
    if found := _UNDECODED.search(text):
        byte = ord(found[0]) - 0xDC00
        return f"not UTF-8 or UTF-16 text (it has the byte 0x{byte:02x}); save the file as UTF-8"
    return None


@contextmanager
def opened(file: Path, limit: int | None = None) -> Iterator[Source]:
    """Open `file`, or standard input for `-`. A pipe is first copied to a temporary file."""
    piped = str(file) == "-"
    if not piped and file.is_file():
        yield _within_limit(Source(file, str(file), limit))
        return
    with (
        nullcontext(sys.stdin.buffer) if piped else file.open("rb") as stream,
        tempfile.NamedTemporaryFile(prefix="mtp-jax-") as copy,
    ):
        while data := stream.read(_CHUNK_BYTES):
            copy.write(data)
            if limit is not None and copy.tell() > limit:
                break
        copy.flush()
        name = "standard input" if piped else str(file)
        yield _within_limit(Source(Path(copy.name), name, limit))


def _within_limit(source: Source) -> Source:
    if limit := source.limit:
        with source.binary() as stream:
            # Seeking in gzip finds the decompressed size without holding the contents.
            if source.path.stat().st_size > limit or (stream.seek(limit) and stream.read(1)):
                raise InputError(f"{source} is larger than {limit >> 20:,} MiB; split it")
    return source
