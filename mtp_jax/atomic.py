"""Writes that a kill, a full disk or a power cut leaves either whole or undone."""

import fcntl
import os
from pathlib import Path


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


def lock(descriptor: int, name: object) -> None:
    """It ends when the descriptor is closed, and so with the process, however that ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"{name} is in use by another run") from None


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.mtp-jax-draft")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
