"""The result of one check, which is one line of `doctor`'s report."""

import traceback
from dataclasses import dataclass, field
from typing import Literal

from mtp_jax.errors import first_line


@dataclass(frozen=True)
class Result:
    check: str  # The name that `--only` takes.
    subject: str  # The kernel, program or checkpoint that was checked.
    status: Literal["ok", "FAILED", "measured", "skipped"]
    detail: str
    figures: dict[str, float] = field(default_factory=dict)
    log: str = ""  # The traceback of an exception, or the last output of a process that died.


def ok_or_failed(check: str, subject: str, passed: bool, detail: str, **figures: float) -> Result:
    return Result(check, subject, "ok" if passed else "FAILED", detail, figures)


def failure_from(check: str, subject: str, error: Exception) -> Result:
    """Report a check that raised an exception, with the whole traceback."""
    detail = f"{type(error).__name__}: {first_line(error):.300}"
    log = "".join(traceback.format_exception(error))
    return Result(check, subject, "FAILED", detail, log=log)
