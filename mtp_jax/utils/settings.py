"""Dataclass fields that carry their own help text and check.

`SamplingParams` and the engine's `Options` declare each of their fields with `setting`. The command
line and the server read the same fields, so nothing else lists them.
"""

import math
import operator
from collections.abc import Callable, Collection
from dataclasses import Field, field, fields
from functools import reduce
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from mtp_jax.errors import require_bool, require_choice, require_int, require_real

Check = Callable[[str, Any], Any]
"""Takes a field's name and value. It returns the value to store, or raises an InputError."""

_MAX_INT32 = 2**31 - 1


def setting(
    default: Any,
    help: str,
    *,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    choices: Collection[str] = (),
    check: Check | None = None,
    **metadata: Any,
) -> Any:
    """Declare a field. Every argument but `default` goes into the field's metadata.

    An int needs the lower bound `ge`, and must fit 32 bits unless `le` gives another upper bound.
    A float needs `ge` or `gt`. A str needs `choices`, a bool nothing, and any other type a `check`.
    None is accepted wherever the field's annotation allows it.
    """
    limits = {"ge": ge, "gt": gt, "le": le}
    bounds = {name: limit for name, limit in limits.items() if limit is not None}
    metadata.update(help=help, bounds=bounds, choices=choices, check=check)
    return field(default=default, metadata=metadata)


def allowed_types(declared: Field[Any]) -> tuple[Any, ...]:
    """The members of the union in a field's annotation, or the one type that it names."""
    if get_origin(declared.type) in (Union, UnionType):
        return get_args(declared.type)
    return (declared.type,)


def value_type(declared: Field[Any]) -> Any:
    """A field's annotation without its `| None`."""
    return reduce(operator.or_, [kind for kind in allowed_types(declared) if kind is not NoneType])


def check_settings(instance: Any) -> None:
    """Check every field of a dataclass, and store the checked values."""
    for declared in fields(instance):
        value = getattr(instance, declared.name)
        if value is not None or NoneType not in allowed_types(declared):
            setattr(instance, declared.name, _checked(declared, value))


def _checked(declared: Field[Any], value: Any) -> Any:
    name = declared.name
    bounds = declared.metadata["bounds"]
    if check := declared.metadata["check"]:
        return check(name, value)
    kind = value_type(declared)
    if kind is bool:
        return require_bool(name, value)
    if kind is str:
        return require_choice(name, value, declared.metadata["choices"])
    if kind is int:
        return require_int(name, value, bounds["ge"], bounds.get("le", _MAX_INT32))
    if kind is float:
        low = bounds["gt"] if "gt" in bounds else bounds["ge"]
        require_real(name, value, low, bounds.get("le", math.inf), above="gt" in bounds)
        return value  # Reports show a number as it was given, so 0 does not become 0.0.
    raise TypeError(f"the setting {name} is of the type {kind}, which needs a check")
