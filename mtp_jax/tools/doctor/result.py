"""One line of the doctor's report."""

import traceback
from dataclasses import dataclass, field
from typing import Literal

from mtp_jax.errors import first_line

LOG_CHARACTERS = 4000


@dataclass(frozen=True)
class Result:
    check: str
    subject: str
    status: Literal["ok", "FAILED", "measured", "skipped"]
    detail: str
    figures: dict[str, float] = field(default_factory=dict)
    log: str = ""  # After a crash, the traceback or the end of what the process printed.


def judged(check: str, subject: str, passed: bool, detail: str, **figures: float) -> Result:
    return Result(check, subject, "ok" if passed else "FAILED", detail, figures)


def crashed(check: str, subject: str, error: Exception) -> Result:
    detail = f"{type(error).__name__}: {first_line(error):.300}"
    log = "".join(traceback.format_exception(error))
    return Result(check, subject, "FAILED", detail, log=log[-LOG_CHARACTERS:])
