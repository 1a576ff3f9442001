"""The resume file beside an output, which records what job wrote it and how far that job came.

Users keep this file, so later releases must read this version. The names of the fields below are
its JSON keys.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtp_jax.errors import InputError
from mtp_jax.utils.atomic import write_atomically

VERSION = 1
SUFFIX = ".resume"
_MAGIC = b"mtp-jax batch journal, version "
_FIRST_LINE = b"%s%d\n" % (_MAGIC, VERSION)


@dataclass(frozen=True)
class Identity:
    """Everything that decides an output's bytes. A run resumes only if all of it is unchanged."""

    input: str  # A digest of the input file.
    model: str  # A digest of the checkpoint.
    settings: dict[str, Any]


@dataclass
class Journal:
    """A write-ahead log for the output.

    The output holds `size` bytes with this `digest`, followed by all, some or none of `pending`.
    The counts include the pending rows.
    """

    identity: Identity
    installation: str
    context: int | None = None  # The engine's max_model_len, whose default depends on the memory.
    kernels: list[str] = field(default_factory=list)  # Each set that has answered rows, in order.
    release: str = "0.1.0"  # Of mtp-jax. Only 0.1.0 wrote journals without this field.
    size: int = 0
    digest: str = ""
    rows: int = 0
    failed: int = 0
    cut_off: int = 0
    pending: bytes = field(default=b"", repr=False)

    def write(self, file: Path) -> None:
        """Write a line with the version, a line of JSON, and then the pending bytes."""
        fields = _ADAPTER.dump_json(self, exclude={"pending"})
        write_atomically(file, _FIRST_LINE + fields + b"\n" + self.pending)

    @staticmethod
    def read(file: Path) -> "Journal | None":
        """Return None if there is no such file."""
        if not os.path.lexists(file):
            return None
        with file.open("rb") as stream:
            first_line = stream.readline(100)
            if not first_line.startswith(_MAGIC):
                raise InputError(f"{file} was not written by `mtp-jax batch`; name another output")
            if first_line != _FIRST_LINE:
                raise InputError(f"{file} is from a later release of mtp-jax")
            try:
                journal = _ADAPTER.validate_json(stream.readline())
            except ValidationError as error:
                raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}") from None
            journal.pending = stream.read()
        return journal


_ADAPTER = TypeAdapter(Journal)
