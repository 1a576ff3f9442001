"""Appends to an output file in such a way that the run may be killed at any moment.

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
from mtp_jax.batch.results import Results
from mtp_jax.errors import InputError
from mtp_jax.utils.atomic import lock

_CHUNK_BYTES = 1 << 20
_MAX_UNSAVED_BYTES = 8 << 20
# In seconds. Within these bounds, the interval is chosen so that saving takes 1% of the time.
_MIN_SAVE_INTERVAL = 0.1
_MAX_SAVE_INTERVAL = 10
_HOW_TO_RESTART = "delete it to start again, or name another output"


class Output:
    """An open output file and its journal. Get one from `open_output`."""

    def __init__(self, path: Path, file: FileIO, fresh: Journal) -> None:
        self._path = path
        self._file = file
        self._journal_path = journal_path(path)
        self._hash = hashlib.sha256()
        self._unsaved = Results()
        self._due = 0.0
        self._consistent = True  # False during a save, and after one that failed.
        self.journal = replace(fresh, digest=self._hash.hexdigest())
        found = Journal.read(self._journal_path)
        if os.fstat(file.fileno()).st_size:
            if found is None:
                raise InputError(
                    f"{path} exists, and no {self._journal_path.name} shows that `mtp-jax batch` "
                    "wrote it; name another output"
                )
            self._resume(found, fresh)

    def add(self, results: Results) -> None:
        """Buffer these rows, and save the buffer if a save is due."""
        self._unsaved.add(results)
        known = self.journal.kernels
        for kernels in sorted(results.kernels.difference(known)):
            known.append(kernels)
            self._warn_of_change(known[0], kernels)
        is_due = time.monotonic() >= self._due or len(self._unsaved.lines) >= _MAX_UNSAVED_BYTES
        if self._unsaved.rows and is_due:
            self._save()

    def close(self) -> None:
        if self._consistent and self._unsaved.rows:
            self._save()
        if self._consistent and self.journal.rows:
            with self._writing():
                self.journal.write(self._journal_path)

    def _resume(self, found: Journal, fresh: Journal) -> None:
        """Check that the output is this job's and is unchanged, then finish its pending write."""
        if difference := _difference(found.identity, fresh.identity):
            raise InputError(f"{self._path} was begun with {difference}; {_HOW_TO_RESTART}")
        left = found.size
        self._file.seek(0)
        while data := self._file.read(min(left, _CHUNK_BYTES)):
            self._hash.update(data)
            left -= len(data)
        # After a power cut, what was being written may read as zeros.
        tail = self._file.read(len(found.pending) + 1).rstrip(b"\0")
        if self._hash.hexdigest() != found.digest or not found.pending.startswith(tail):
            raise InputError(
                f"{self._path} has been changed since it was written; {_HOW_TO_RESTART}"
            )
        self._warn_of_change(f"mtp-jax {found.release}", f"mtp-jax {fresh.release}")
        self._warn_of_change(found.installation, fresh.installation)
        self.journal = found
        with self._writing():
            self._append()

    def _warn_of_change(self, then: str, now: str) -> None:
        if then != now:
            warnings.warn(
                f"{self._path} was begun on {then} and continues with {now}, "
                "which may round differently",
                stacklevel=3,
            )

    def _save(self) -> None:
        start = time.monotonic()
        journal = self.journal
        with self._writing():
            results = self._unsaved
            self._unsaved = Results()
            journal.pending = bytes(results.lines)
            journal.rows += results.rows
            journal.failed += results.failed
            journal.cut_off += results.cut_off
            journal.write(self._journal_path)
            self._append()
        took = time.monotonic() - start
        self._due = start + min(max(100 * took, _MIN_SAVE_INTERVAL), _MAX_SAVE_INTERVAL)

    def _append(self) -> None:
        """Move the journal's pending bytes to the output."""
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
        journal.size += written
        journal.digest = self._hash.hexdigest()
        journal.pending = b""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._consistent = False
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise OSError(f"cannot write {self._path}: {cause}; the same command resumes") from None
        self._consistent = True


def journal_path(output: Path) -> Path:
    real = output.resolve()
    return real.with_name(real.name + SUFFIX)


@contextmanager
def open_output(path: Path, fresh: Journal) -> Iterator[Output]:
    """Lock and resume the output. An empty or absent one starts with the `fresh` journal."""
    with FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
        lock(file.fileno(), path)
        output = Output(path, file, fresh)
        try:
            yield output
        finally:
            output.close()


def _difference(then: Identity, now: Identity) -> str | None:
    """Describe the first thing that differs between two jobs, for an error message."""
    if then.input != now.input:
        return "another input"
    if then.model != now.model:
        return "another model"
    for name in sorted(then.settings | now.settings):
        was = _shown(then.settings.get(name))
        given = _shown(now.settings.get(name))
        if was != given:
            return f"--{name.replace('_', '-')} {was:.200}, not {given:.200}"
    return None


def _shown(setting: object) -> str:
    text = json.dumps(setting, sort_keys=True)
    return "unset" if text == "null" else text
