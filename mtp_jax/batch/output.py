"""Appending to an output so that a run may die at any moment.

Rows go to the journal, which is replaced atomically, before they go to the output. So a run that
resumes can tell a torn write of its own from someone else's change, and it finishes the write.
"""

import hashlib
import json
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import FileIO
from pathlib import Path

from mtp_jax.batch.journal import SUFFIX, Identity, Journal
from mtp_jax.batch.tasks import Work
from mtp_jax.errors import InputError
from mtp_jax.utils.atomic import lock

_PIECE = 1 << 20
_MOST_UNSAVED = 8 << 20
_SHORTEST_WAIT = 0.1
_LONGEST_WAIT = 10  # Seconds. Between them, saving takes 1% of the time.
_AFRESH = "delete it to start again, or name another output"


class Output:
    def __init__(self, path: Path, file: FileIO, fresh: Journal) -> None:
        self._path = path
        self._file = file
        self._journal_path = journal_path(path)
        self._hash = hashlib.sha256()
        self._unsaved = Work()
        self._due = 0.0
        self._sound = True  # False from the start of a save to its end.
        self.journal = replace(fresh, digest=self._hash.hexdigest())
        found = Journal.read(self._journal_path)
        if os.fstat(file.fileno()).st_size:
            if found is None:
                raise InputError(
                    f"{path} exists, and no {self._journal_path.name} shows that `mtp-jax batch` "
                    "wrote it; name another output"
                )
            self._resume(found, fresh)

    def add(self, work: Work) -> None:
        self._unsaved.add(work)
        for kernels in sorted(work.kernels.difference(known := self.journal.kernels)):
            known.append(kernels)
            self._warn_of_change(known[0], kernels)
        if self._unsaved.rows and (
            time.monotonic() >= self._due or len(self._unsaved.lines) >= _MOST_UNSAVED
        ):
            self._save()

    def close(self) -> None:
        if self._sound and self._unsaved.rows:
            self._save()
        if self._sound and self.journal.rows:
            with self._writing():
                self.journal.write(self._journal_path)

    def _resume(self, found: Journal, fresh: Journal) -> None:
        if difference := _difference(found.identity, fresh.identity):
            raise InputError(f"{self._path} was begun with {difference}; {_AFRESH}")
        left = found.size
        self._file.seek(0)
        while left and (data := self._file.read(min(left, _PIECE))):
            self._hash.update(data)
            left -= len(data)
        # After a power cut, what was being written may read as zeros.
        tail = self._file.read(len(found.pending) + 1).rstrip(b"\0")
        if self._hash.hexdigest() != found.digest or not found.pending.startswith(tail):
            raise InputError(f"{self._path} has been changed since it was written; {_AFRESH}")
        self._warn_of_change(found.installation, fresh.installation)
        self.journal = found
        with self._writing():
            self._append()

    def _warn_of_change(self, then: str, now: str) -> None:
        if then != now:
            warnings.warn(
                f"{self._path} was begun on {then} and goes on with {now}, "
                "which may round otherwise",
                stacklevel=3,
            )

    def _save(self) -> None:
        start = time.monotonic()
        journal = self.journal
        with self._writing():
            work = self._unsaved
            self._unsaved = Work()
            journal.pending = bytes(work.lines)
            journal.rows += work.rows
            journal.failed += work.failed
            journal.cut_off += work.cut_off
            journal.write(self._journal_path)
            self._append()
        took = time.monotonic() - start
        self._due = start + min(max(100 * took, _SHORTEST_WAIT), _LONGEST_WAIT)

    def _append(self) -> None:
        journal = self.journal
        written = 0
        self._file.seek(journal.size)
        try:
            while written < len(journal.pending):
                written += self._file.write(journal.pending[written:])
            os.fsync(self._file.fileno())
        except BaseException:
            with suppress(OSError):
                self._file.truncate(journal.size)  # Leave no half row.
            raise
        self._hash.update(journal.pending)
        journal.size = journal.size + written
        journal.digest = self._hash.hexdigest()
        journal.pending = b""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._sound = False
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise OSError(f"cannot write {self._path}: {cause}; the same command resumes") from None
        self._sound = True


def journal_path(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(real.name + SUFFIX)


@contextmanager
def open_output(path: Path, fresh: Journal) -> Iterator[Output]:
    """An output that is empty or absent is begun afresh, with the `fresh` journal."""
    with FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
        lock(file.fileno(), path)
        output = Output(path, file, fresh)
        try:
            yield output
        finally:
            output.close()


def _difference(then: Identity, now: Identity) -> str | None:
    if then.input != now.input:
        return "another input"
    if then.model != now.model:
        return "another model"
    for name in sorted(then.settings | now.settings):
        was, given = (json.dumps(x.settings.get(name), sort_keys=True) for x in (then, now))
        if was != given:
            was, given = ("unset" if x == "null" else x for x in (was, given))
            return f"--{name.replace('_', '-')} {was:.200}, not {given:.200}"
    return None
