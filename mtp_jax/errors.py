"""Errors that name a mistake in what the user supplied, and the checks that raise them."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """The user's arguments, options or files are at fault. Any other error is a bug of ours."""


class CheckpointError(InputError):
    """A checkpoint is missing, damaged or of a kind that is not supported."""


def require_int(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    """Return `value` as an int if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, not {value!r:.60}")
    return int(value)


def require_real(
    name: str, value: object, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` as a float if it is finite and from `low` (or `above` it) to `high`."""
    number: Any = value
    if isinstance(value, Real) and not isinstance(value, bool) and abs(number) < 1e38:
        number = float(number)
        if low <= number <= high and not (above and number == low):
            return number
    bounds = f"{'above' if above else 'at least'} {low:g}"
    if high != math.inf:
        bounds += f" and at most {high:g}"
    raise InputError(f"{name} must be a finite number {bounds}, not {value!r:.60}")


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
    return value


def require_bool(name: str, value: object) -> bool:
    """Return `value` if it is True or False."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r:.60}")
    return value


def first_line(error: BaseException) -> str:
    """The cause alone, since libraries often follow it with pages of advice."""
    return str(error).strip().partition("\n")[0]


def missing_extra(purpose: str, extra: str, error: ImportError) -> InputError:
    return InputError(
        f"{purpose} needs the `{extra}` extra, as in pip install '.[{extra}]': {error}"
    )


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefix an InputError with where the mistake is. Any other error is a bug, and passes."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
