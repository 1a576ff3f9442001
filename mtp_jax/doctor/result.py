"""One line of the doctor's table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from mtp_jax.errors import first_line


@dataclass(frozen=True)
class Result:
    check: str
    subject: str
    status: Literal["ok", "FAILED", "measured", "skipped"]
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


def judged(check: str, subject: str, passed: bool, detail: str, **figures: float) -> Result:
    return Result(check, subject, "ok" if passed else "FAILED", detail, figures)


def guarded(check: str, subject: str, run: Callable[[], Iterable[Result]]) -> Iterator[Result]:
    """A crash is a finding too, and the other checks go on."""
    try:
        yield from run()
    except Exception as error:
        yield judged(check, subject, False, f"{type(error).__name__}: {first_line(error):.300}")
