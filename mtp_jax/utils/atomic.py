"""Writes that a kill, a full disk or a power cut leaves either whole or undone."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtp_jax.errors import InputError

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def write_atomically(file: Path, data: bytes) -> None:
    """The caller must be the file's only writer."""
    temporary = _temporary(file)
    try:
        with temporary.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
    _sync(file.parent)


def check_new(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already; delete it, or name another output")
    if os.path.ismount(folder):
        raise InputError(f"{folder} is a mount point, which cannot be replaced; name one inside it")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill. It is renamed to `folder` once all of it is on disk."""
    check_new(folder)
    folder = folder.resolve()
    with locked_folder(_temporary(folder), folder) as temporary:
        try:
            inner = temporary / "new"
            shutil.rmtree(inner, ignore_errors=True)  # A killed run may have left it.
            inner.mkdir()
            yield inner
            for path in [*inner.rglob("*"), inner]:
                _sync(path)
            inner.rename(folder)  # It fails if the folder has gained a file meanwhile.
            _sync(folder.parent)
        except OSError as error:
            if error.errno in _NO_ROOM:  # Its own message would name the temporary folder.
                raise OSError(f"cannot write {folder}: {error.strerror}") from None
            raise
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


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
    """Lock a file until its descriptor is closed, which happens however the process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{name} is in use by another run") from None


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.mtp-jax-draft")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
