"""What a test case consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mtp_jax.ops import Numerics

Selection = Callable[[Any], list[np.ndarray]]
"""Selects some parts of a result."""

_DECODE_TOKENS = 4


@dataclass(frozen=True)
class Rerun:
    """Some of a case's tokens computed in another way, which must give them the same bits."""

    arrays: tuple[Any, ...]
    in_case: Selection  # Finds those tokens in the case's own result.
    in_rerun: Selection = jax.tree.leaves
    # This takes a `Kernels` and the arrays, and runs a prompt through decode steps. If it is None,
    # the arrays go to the case's own operation.
    decode: Callable[..., Any] | None = None

    @staticmethod
    def of_tokens(some: slice, arrays: tuple[Any, ...]) -> "Rerun":
        """For an operation whose results all have one row for each token."""
        return Rerun(arrays, lambda result: [x[some] for x in jax.tree.leaves(result)])


@dataclass(frozen=True)
class Case:
    """The arguments of one call of an operation, and how to judge its result."""

    operation: str
    about: str
    arrays: tuple[Any, ...]
    settings: tuple[Any, ...]  # The static arguments, which follow the arrays.
    live: Selection  # The parts of a result that are not padding.
    rerun: Rerun
    tolerance: float  # For differences in rounding, as a fraction of the largest value.
    traffic: int  # The fewest bytes that the operation must read and write.
    finish: Callable[[Any], Any] = lambda result: result  # Adds up any partial sums in a result.

    @property
    def exact(self) -> bool:
        return all(numerics.exact for numerics in self._numerics)

    @property
    def _numerics(self) -> list[Numerics]:
        return [setting for setting in self.settings if isinstance(setting, Numerics)]

    def __str__(self) -> str:
        text = f"{self.operation}: {self.about}"
        return f"{text}, in float32" if self._numerics and self.exact else text


Recipe = Callable[[], Case]
"""Makes a case. Some cases are large, so each is made only when its turn comes."""


def last_tokens(tokens: int) -> slice:
    """The tokens to rerun in a call of their own: at most half, and at most one decode's."""
    return slice(-min(max(tokens // 2, 1), _DECODE_TOKENS), None)


def rounding_tolerance(exact: bool) -> float:
    """Return the tolerance for a result that a kernel may round to bfloat16 unless `exact`."""
    return 1e-4 if exact else 5e-3
