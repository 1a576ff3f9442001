"""`jax.jit` for the functions that launch kernels, so that the layers of a model share a trace."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def jit(
    *static_argnames: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Decorate with `jax.jit`, but keep the function's signature, which that hides from mypy."""
    return lambda function: jax.jit(function, static_argnames=static_argnames)
