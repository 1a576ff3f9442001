"""Turns the ways in which Orbax reports a full disk or a damaged file into one error."""

import errno
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from mtp_jax.errors import first_line

# TensorStore, with which Orbax reads and writes, raises ValueErrors that start with a status.
_STORAGE_STATUS = re.compile(
    "(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|PERMISSION_DENIED|RESOURCE_EXHAUSTED): "
)
_ERRNO = re.compile(r"os_error_code='(\d+)'")


@contextmanager
def writing(folder: Path, size: int) -> Iterator[None]:
    """Wrap a save of `size` bytes, so that a failure is an OSError and prints nothing.

    A save that cannot fit is not begun, because Orbax does not wait for the rest of its writes
    after one of them has failed.
    """
    if shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    _silence_failed_writes()
    try:
        yield
    except ValueError as error:
        if not is_storage_error(error):
            raise
        if code := _ERRNO.search(str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise OSError(f"{first_line(error):.300}") from None


def is_storage_error(error: BaseException) -> bool:
    """Tell a full disk or a damaged file from a bug, such as a state of the wrong structure."""
    if isinstance(error, json.JSONDecodeError) or _STORAGE_STATUS.match(str(error)):
        return True
    return error.__cause__ is not None and is_storage_error(error.__cause__)


@cache
def _silence_failed_writes() -> None:
    """Each of Orbax's threads logs the error, and each late write finds its event loop closed.

    Both may happen after the save has raised, so the filters stay.
    """
    report_unraisable = sys.unraisablehook

    def unless_late_write(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report_unraisable(unraisable)

    def is_news(record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        return not (error and is_storage_error(error))

    sys.unraisablehook = unless_late_write
    logging.getLogger("absl").addFilter(is_news)
