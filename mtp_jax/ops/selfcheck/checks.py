"""Runs a test case on a backend, and compares the result with the reference's."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from traceback import format_exception
from typing import Any

import jax
import numpy as np

from mtp_jax.errors import first_line
from mtp_jax.ops import COMPILER_OPTIONS
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck.cases import Case

RACE = "RACE DETECTED"
"""The Pallas interpreter of jax 0.11 prints this when it finds a race. Later versions raise."""

# The `xla_gpu` backend rounds more than a kernel does. For example, it dequantizes to bfloat16.
_XLA_GPU_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Finding:
    """The outcome of a check. The backend passed if `fault` is None."""

    error: float | None  # The largest difference from the reference, over its largest value.
    fault: str | None  # Completes the sentence "the kernel ...".
    traceback: str = ""  # Set if the fault was an exception.


def bound(case: Case, kernels: Kernels) -> Callable[..., Any]:
    """Return the case's operation as a function of its arrays, with its static arguments bound."""
    operation = getattr(kernels, case.operation)
    return lambda *arrays: case.finish(operation(*arrays, *case.settings))


def jitted(case: Case, kernels: Kernels) -> Any:
    return jax.jit(bound(case, kernels), compiler_options=COMPILER_OPTIONS)


def check(case: Case, kernels: Kernels, runs: int = 1) -> Finding:
    """Check that `kernels` give the reference's result, within the case's tolerance.

    A compiled kernel must also give the same bits in each of `runs` runs, and give a token the
    same bits alone as in the batch.
    """
    run = jitted(case, kernels)
    is_kernel = case.operation in kernels.pallas or kernels.native
    # The interpreter multiplies with NumPy, whose bits say nothing about a tensor core's.
    is_compiled_kernel = is_kernel and (kernels.gpu or kernels.native)
    arrays = jax.device_put(case.arrays)
    alone = None
    differing_runs = 0
    # Lowering, compiling and running have no class of error in common, and a failure of any of
    # them is what this check is for. The finding keeps the traceback.
    try:
        with redirect_stdout(io.StringIO()) as printed:
            result = jax.device_get(run(*arrays))
            jax.effects_barrier()
        actual = case.live(result)
        if is_compiled_kernel:
            alone = jax.device_get(run(*case.alone))
            for _ in range(runs - 1):
                again = case.live(jax.device_get(run(*arrays)))
                differing_runs += not all(map(np.array_equal, actual, again))
    except Exception as failure:
        return _failed("failed to compile or run", failure)
    try:
        expected = jax.device_get(jitted(case, Kernels())(*arrays))
    except Exception as failure:
        return _failed("could not be checked, as its reference failed", failure)

    error = _relative_error(actual, case.live(expected))
    if not np.isfinite(error):
        return Finding(None, "gave NaN or infinity")
    if differing_runs:
        fault = f"gave different bits in {differing_runs} of {runs} runs, so it has a race"
        return Finding(error, fault)
    tolerance = case.tolerance if is_kernel or case.exact else _XLA_GPU_TOLERANCE
    if error > tolerance:
        return Finding(error, f"differs from its reference by {error:.1e}, above {tolerance:.0e}")
    if RACE in printed.getvalue():
        return Finding(error, "has a race")
    if alone is not None and not _same_bits_alone(case, result, alone):
        return Finding(error, "gives a token different bits alone than in a batch")
    return Finding(error, None)


def _failed(fault: str, failure: Exception) -> Finding:
    cause = f"{type(failure).__name__}: {first_line(failure):.200}"
    return Finding(None, f"{fault} ({cause})", "".join(format_exception(failure)))


def _relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    errors = [
        np.abs(ours - right).max() / np.abs(right).max()
        for ours, right in zip(actual, expected, strict=True)
    ]
    return float(np.max(errors))  # Unlike Python's `max`, this propagates NaN.


def _same_bits_alone(case: Case, result: Any, alone: Any) -> bool:
    in_batch = jax.tree.leaves(result)[-1][case.place]
    by_itself = jax.tree.leaves(alone)[-1][(0,) * len(case.place)]
    return np.array_equal(in_batch, by_itself)
