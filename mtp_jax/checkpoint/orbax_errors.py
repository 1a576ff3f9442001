"""Turns the ways in which Orbax reports a full disk or a damaged file into one error."""

import asyncio
import errno
import json
import logging
import os
import re
import shutil
from collections.abc import Awaitable, Iterator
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

    A save that cannot fit is not begun, so that it does not fill the disk for other programs.
    """
    if shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fail_cleanly()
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
def fail_cleanly() -> None:
    """Make a failed read or write wait for the others, and leave the reporting to its caller.

    Orbax closes its event loop at the first error. The tasks that it abandons print tracebacks, and
    go on writing into a folder that we are deleting. It has no setting for this, so we wrap the
    function that runs all of its loops.
    """
    from orbax.checkpoint._src import asyncio_utils  # Importing Orbax takes a second.

    run_sync = asyncio_utils.run_sync
    asyncio_utils.run_sync = lambda work: run_sync(_without_abandoning_tasks(work))
    logging.getLogger("absl").addFilter(_is_news)


async def _without_abandoning_tasks(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except Exception:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*others, return_exceptions=True)
        raise


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs the error that the caller is about to get."""
    error = record.exc_info and record.exc_info[1]
    return not (error and is_storage_error(error))
