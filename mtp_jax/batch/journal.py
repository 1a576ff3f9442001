"""The file beside an output that says whose it is and how far it has come.

Users keep it, so a later release must read this version.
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


@dataclass(frozen=True)
class Identity:
    """What decides an output's bytes."""

    input: str  # A digest, as is `model`.
    model: str
    settings: dict[str, Any]


@dataclass
class Journal:
    """The output is `size` bytes with this `digest`, and then `pending` or some start of it.

    The counts include the rows that are pending.
    """

    identity: Identity
    installation: str
    context: int | None = None  # The engine's max_model_len, whose default depends on the memory.
    kernels: list[str] = field(default_factory=list)  # All that have answered, the first first.
    size: int = 0
    digest: str = ""
    rows: int = 0
    failed: int = 0
    cut_off: int = 0
    pending: bytes = field(default=b"", repr=False)

    def write(self, file: Path) -> None:
        """A line with the version, a line of JSON, and the pending bytes."""
        about = _ADAPTER.dump_json(self, exclude={"pending"})
        write_atomically(file, b"%s%d\n%s\n%s" % (_MAGIC, VERSION, about, self.pending))

    @staticmethod
    def read(file: Path) -> "Journal | None":
        if not os.path.lexists(file):
            return None
        with file.open("rb") as stream:
            if not (first := stream.readline(100)).startswith(_MAGIC):
                raise InputError(f"{file} was not written by `mtp-jax batch`; name another output")
            if first != b"%s%d\n" % (_MAGIC, VERSION):
                raise InputError(f"{file} is from a later release of mtp-jax")
            try:
                journal = _ADAPTER.validate_json(stream.readline())
            except ValidationError as error:
                raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}") from None
            journal.pending = stream.read()
        return journal


_ADAPTER = TypeAdapter(Journal)
