"""Checks the source's shape annotations while the tests run, through jaxtyping's import hook.

Only annotations that mention an array are checked. The others are mypy's job, and the tests of bad
input break them on purpose.
"""

import dataclasses
import inspect
import sys
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, get_args

from beartype import beartype
from beartype.door import die_if_unbearable
from beartype.vale import Is
from jaxtyping import AbstractArray, install_import_hook, jaxtyped

from testkit import ROOT


def install():
    """Instrument every module that has shape annotations. None may have been imported yet."""
    assert "mtp_jax" not in sys.modules
    modules = [
        ".".join(file.relative_to(ROOT).with_suffix("").parts)
        for file in (ROOT / "mtp_jax").rglob("*.py")
        if "from jaxtyping import" in file.read_text()
    ]
    install_import_hook(modules, "testkit.shapes.check")


def check(function):
    """The type checker that the hook applies to a stand-in with each function's signature."""
    # JAX rebuilds a pytree around any leaves, so its fields are checked only when it is passed on.
    hints = {} if _decorating_a_class() else function.__annotations__
    function.__annotations__ = {name: _checked_part(hint) for name, hint in hints.items()}
    if all(hint is Any for hint in function.__annotations__.values()):
        return function
    return beartype(function)


def _decorating_a_class():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "jaxtyped" and inspect.isclass(frame.f_locals.get("fn")):
            return True
        if frame.f_code.co_name == "<module>":
            return False
    return False


def _checked_part(hint):
    if _mentions_array(hint):
        return hint
    if inspect.isclass(hint) and _array_fields(hint):
        return Annotated[hint, Is[_fields_agree]]
    return Any


def _mentions_array(hint):
    if inspect.isclass(hint) and not get_args(hint):
        return issubclass(hint, AbstractArray)
    return any(map(_mentions_array, get_args(hint)))


@cache
def _array_fields(kind):
    """The annotations to check in a dataclass or a named tuple."""
    if not (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
        return {}
    hints = {name: _checked_part(hint) for name, hint in inspect.get_annotations(kind).items()}
    return {name: _of_any_array(hint) for name, hint in hints.items() if hint is not Any}


def _of_any_array(hint):
    """The host fills the same pytrees with NumPy arrays that the device fills with JAX's."""
    if type(None) in get_args(hint):
        return reduce(or_, map(_of_any_array, get_args(hint)))
    is_array = inspect.isclass(hint) and not get_args(hint) and issubclass(hint, AbstractArray)
    return hint.dtype[Any, hint.dim_str] if is_array else hint


def _fields_agree(value):
    """The fields of one object share their axis names with each other, and not with the caller."""
    with jaxtyped("context"):
        for name, hint in _array_fields(type(value)).items():
            where = f"{type(value).__name__}.{name}: "
            die_if_unbearable(getattr(value, name), hint, exception_prefix=where)
    return True
