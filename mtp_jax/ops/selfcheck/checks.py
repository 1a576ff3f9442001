"""Holding an operation's form against the XLA form that defines it."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mtp_jax.errors import first_line
from mtp_jax.ops import COMPILER_OPTIONS
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck.cases import Case

RACE = "RACE DETECTED"
"""What the interpreter of jax 0.11 prints, where later ones raise."""


@dataclass(frozen=True)
class Finding:
    error: float | None  # The largest, as a share of the largest value.
    fault: str | None  # Reads on from "the kernel".


def bound(case: Case, kernels: Kernels) -> Callable[..., Any]:
    """The case's operation, as a function of its arrays."""
    return lambda *arrays: case.finish(kernels[case.operation](*arrays, *case.settings))


def jitted(case: Case, kernels: Kernels) -> Any:
    return jax.jit(bound(case, kernels), compiler_options=COMPILER_OPTIONS)


def check(case: Case, kernels: Kernels, runs: int = 1) -> Finding:
    """Unless interpreted, a kernel must also give the same bits in all `runs`, and alone."""
    tried = jitted(case, kernels)
    is_kernel = case.operation in kernels.pallas or kernels.native
    # The interpreter multiplies with NumPy, whose bits say nothing of a tensor core's.
    real = is_kernel and (kernels.gpu or kernels.native)
    arrays = jax.device_put(case.arrays)
    try:
        with redirect_stdout(io.StringIO()) as printed:
            result = jax.device_get(tried(*arrays))
            jax.effects_barrier()
        alone = jax.device_get(tried(*case.alone)) if real else None
        first = case.live(result)
        again = (case.live(jax.device_get(tried(*arrays))) for _ in range(runs - 1 if real else 0))
        differing = sum(not all(map(np.array_equal, first, other)) for other in again)
    except Exception as failure:  # Lowering, compiling and running share no class of error.
        return Finding(None, f"failed to compile or run ({_cause(failure)})")
    try:
        expected = jax.device_get(jitted(case, Kernels())(*arrays))
    except Exception as failure:
        return Finding(None, f"could not be checked, as its twin failed ({_cause(failure)})")

    pairs = zip(first, case.live(expected), strict=True)
    error = float(
        np.max([np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs])
    )
    if not np.isfinite(error):
        return Finding(None, "gave NaN or infinity")
    if differing:
        return Finding(error, f"gave other bits in {differing} of {runs} runs, so it has a race")
    # XLA's forms for a GPU round more than a kernel does: FP8 weights to bfloat16, for one.
    tolerance = case.tolerance if is_kernel or case.exact else 2e-2
    if error > tolerance:
        return Finding(error, f"differs from its twin by {error:.1e}, above {tolerance:.0e}")
    if RACE in printed.getvalue():
        return Finding(error, "has a race")
    if alone is not None and not same_bits(case, result, alone):
        return Finding(error, "gives a token other bits alone than in a batch")
    return Finding(error, None)


def _cause(failure: Exception) -> str:
    return f"{type(failure).__name__}: {first_line(failure):.200}"


def same_bits(case: Case, result: Any, alone: Any) -> bool:
    among, lone = (jax.tree.leaves(one)[-1] for one in (result, alone))
    return np.array_equal(among[case.place], lone[(0,) * len(case.place)])
