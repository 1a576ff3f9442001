"""Writes that a kill, a full disk or a power cut leaves either whole or undone."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtp_jax.errors import InputError


def write_atomically(file: Path, data: bytes) -> None:
    """The caller must be the file's only writer."""
    draft = _draft(file)
    try:
        with draft.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    _sync(file.parent)


def check_new(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already; delete it, or name another output")
    if os.path.ismount(folder):
        raise InputError(f"{folder} is a mount point, which cannot be replaced; name one inside it")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a draft to fill, which takes the folder's name once all of it is on the disk."""
    check_new(folder)
    folder = folder.resolve()
    with locked_folder(_draft(folder), folder) as draft:
        try:
            shutil.rmtree(inner := draft / "new", ignore_errors=True)  # A killed run's.
            inner.mkdir()
            yield inner
            for path in [*inner.rglob("*"), inner]:
                _sync(path)
            inner.rename(folder)  # It fails if the folder has gained a file meanwhile.
            _sync(folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def locked_folder(folder: Path, name: object) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock(descriptor, name)
        yield folder
    finally:
        os.close(descriptor)


def lock(descriptor: int, name: object) -> None:
    """It ends when the descriptor is closed, and so with the process, however that ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{name} is in use by another run") from None


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.mtp-jax-draft")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
