"""Runs a test case on a backend, and compares the result with the reference's."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from traceback import format_exception
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtp_jax.errors import first_line
from mtp_jax.ops import COMPILER_OPTIONS
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.selfcheck.case import Case, Selection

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


def jitted_rerun(case: Case, kernels: Kernels) -> Any:
    if case.rerun.decode is None:
        return jitted(case, kernels)
    return jax.jit(partial(case.rerun.decode, kernels), compiler_options=COMPILER_OPTIONS)


def check(case: Case, kernels: Kernels, runs: int = 1) -> Finding:
    """Check that `kernels` give the reference's result, within the case's tolerance.

    A compiled kernel must also give the same bits in each of `runs` runs, and in the case's rerun.
    """
    is_kernel = case.operation in kernels.pallas or kernels.native
    # The interpreter multiplies with NumPy, whose bits say nothing about a tensor core's.
    is_compiled_kernel = is_kernel and (kernels.gpu or kernels.native)
    # Where decode has fallen back, there is no kernel that prefill's could agree with.
    has_partner = case.operation != "delta_prefill" or "delta_step" in kernels.pallas
    arrays = jax.device_put(case.arrays)
    rerun = None
    # Lowering, compiling and running have no class of error in common, and a failure of any of
    # them is what this check is for. The finding keeps the traceback.
    try:
        with redirect_stdout(io.StringIO()) as printed:
            run = jitted(case, kernels)
            result, differing = _repeat(run, arrays, case.live, runs if is_compiled_kernel else 1)
            jax.effects_barrier()
        if is_compiled_kernel and (has_partner or kernels.native) and not differing:
            run = jitted_rerun(case, kernels)
            rerun, differing = _repeat(run, case.rerun.arrays, case.rerun.in_rerun, runs)
    except Exception as failure:
        return _failed("failed to compile or run", failure)
    try:
        expected = jax.device_get(jitted(case, Kernels())(*arrays))
    except Exception as failure:
        return _failed("could not be checked, as its reference failed", failure)

    error = _relative_error(case.live(result), case.live(expected))
    if not np.isfinite(error):
        return Finding(None, "gave NaN or infinity")
    if differing:
        return Finding(error, f"did not give the same bits in all of {runs} runs, so it has a race")
    tolerance = case.tolerance if is_kernel or case.exact else _XLA_GPU_TOLERANCE
    if error > tolerance:
        return Finding(error, f"differs from its reference by {error:.1e}, above {tolerance:.0e}")
    if RACE in printed.getvalue():
        return Finding(error, "has a race")
    if rerun is None or _same_bits(case.rerun.in_case(result), case.rerun.in_rerun(rerun)):
        return Finding(error, None)
    if case.rerun.decode:
        return Finding(error, "gives a token different bits in prefill than in decode")
    return Finding(error, "gives a token different bits alone than in a batch")


def _repeat(run: Any, arrays: tuple[Any, ...], select: Selection, runs: int) -> tuple[Any, bool]:
    """Return the first run's result, and whether the selected parts differ in any later run.

    Results hold whole pools and states, so the device gathers the changes, and two are fetched.
    """
    arrays = jax.device_put(arrays)
    first = changed = run(*arrays)
    for _ in range(runs - 1):
        changed = jax.block_until_ready(_with_changes(changed, first, run(*arrays)))
    first, changed = jax.device_get((first, changed))
    return first, not _same_bits(select(first), select(changed), equal_nan=True)


@jax.jit
def _with_changes(changed: Any, first: Any, latest: Any) -> Any:
    """Copy into `changed` each element whose bits in `latest` are not those in `first`."""

    def bits(x: Array) -> Array:
        return x.view(f"uint{8 * x.dtype.itemsize}")

    return jax.tree.map(
        lambda old, a, b: jnp.where(bits(a) == bits(b), old, b), changed, first, latest
    )


def _failed(fault: str, failure: Exception) -> Finding:
    cause = f"{type(failure).__name__}: {first_line(failure):.200}"
    return Finding(None, f"{fault} ({cause})", "".join(format_exception(failure)))


def _relative_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    errors = [
        np.abs(ours - right).max() / np.abs(right).max()
        for ours, right in zip(actual, expected, strict=True)
    ]
    return float(np.max(errors))  # Unlike Python's `max`, this propagates NaN.


def _same_bits(ours: list[np.ndarray], theirs: list[np.ndarray], equal_nan: bool = False) -> bool:
    return all(np.array_equal(x, y, equal_nan) for x, y in zip(ours, theirs, strict=True))
