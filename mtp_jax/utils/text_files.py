"""Reading the whole of a user's text file, up to a limit on its size."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from mtp_jax.errors import InputError

_CHUNK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"


def read_text_file(file: Path, limit: int, name: str | None = None) -> str:
    """Return the text of a file, a pipe, or standard input if `file` is `-`.

    The file may be in gzip, and in UTF-8, UTF-16 or UTF-32. Every line ending becomes a line feed.
    A byte-order mark at the start of any line is dropped, since files that were joined have them.

    Raises:
        InputError: It is not text, or it has more than `limit` bytes before or after
            decompression. The message calls it `name`, which is its path by default.
        OSError: It cannot be read.
    """
    piped = str(file) == "-"
    name = name or ("standard input" if piped else str(file))
    with nullcontext(sys.stdin.buffer) if piped else file.open("rb") as stream:
        data = _read_at_most(stream, limit, name)
    with decompressed(io.BufferedReader(io.BytesIO(data)), name) as stream:
        data = _read_at_most(stream, limit, name)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise InputError(
            f"{name} is not UTF-8 or UTF-16 text (it has the byte 0x{byte:02x}); "
            "save the file as UTF-8"
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix(_BYTE_ORDER_MARK).replace("\n" + _BYTE_ORDER_MARK, "\n")


@contextmanager
def decompressed(file: io.BufferedReader, name: str) -> Iterator[Any]:
    """Yield a stream of the file's bytes, decompressed if they are in gzip."""
    try:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a cut-off or damaged gzip file: {error}") from None


def _read_at_most(stream: IO[bytes], limit: int, name: str) -> bytearray:
    data = bytearray()
    while chunk := stream.read(_CHUNK_BYTES):
        data += chunk
        if len(data) > limit:
            raise InputError(f"{name} is larger than {limit >> 20:,} MiB")
    return data
