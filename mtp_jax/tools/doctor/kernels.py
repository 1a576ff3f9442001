"""Checks a kernel against its XLA reference, and times it against the memory roofline.

Both checks are tasks for a worker process. Each first yields the name of its case, so that a crash
can be attributed, and then a result.
"""

import timeit
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mtp_jax.ops import COMPILER_OPTIONS
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import build
from mtp_jax.ops.selfcheck.bandwidth import read_bandwidth
from mtp_jax.ops.selfcheck.case import Case, Recipe
from mtp_jax.ops.selfcheck.checks import bound, check, jitted
from mtp_jax.tools.doctor.result import Result

# A race that shows in one run of 30 escapes 200 runs about once in 900 times.
_GPU_RUNS = 200
_CPU_RUNS = 20
# The arguments that each of these operations updates in place. They are its first results.
_IN_PLACE = {"attention_step": [0], "delta_prefill": [0], "delta_step": [0, 2], "delta_keep": [0]}
_bandwidth = cache(read_bandwidth)


def compare_with_reference(
    check_name: str, recipe: Recipe, kernels: Kernels
) -> Iterator[str | Result]:
    case = _make_case(recipe, kernels)
    yield str(case)
    runs = _GPU_RUNS if kernels.gpu else _CPU_RUNS
    finding = check(case, kernels, runs)
    figures = {} if finding.error is None else {"error": finding.error}
    if finding.fault:
        yield Result(check_name, str(case), "FAILED", finding.fault, figures, finding.traceback)
        return
    detail = f"within {finding.error:.0e} of the reference"
    if kernels.gpu and kernels.pallas:
        alike = "in decode as in prefill" if case.rerun.decode else "alone as in a batch"
        detail += f"; the same bits {alike}, and in all {runs} runs"
    else:
        detail += f"; backend: {kernels}"
    yield Result(check_name, str(case), "ok", detail, figures)


def time_against_roofline(
    check_name: str, recipe: Recipe, kernels: Kernels
) -> Iterator[str | Result]:
    """Time the whole operation, which includes the XLA operations around the kernel itself."""
    bandwidth = _bandwidth()
    case = _make_case(recipe, kernels)
    yield str(case)
    seconds = seconds_per_call(case, kernels)
    roofline_seconds = case.traffic / bandwidth
    backend = str(kernels)
    if kernels.native and "@mtp_jax_" not in jitted(case, kernels).lower(*case.arrays).as_text():
        backend = str(Kernels())  # No C++ kernel handles this case, so XLA ran it.
    detail = (
        f"{backend}: {seconds * 1e6:,.0f} us, "
        f"{seconds / roofline_seconds:.1f}x the time of its memory traffic"
    )
    figures = {"seconds": seconds, "floor": roofline_seconds}
    yield Result(check_name, str(case), "measured", detail, figures)


def seconds_per_call(case: Case, kernels: Kernels) -> float:
    loop, iterations = timing_loop(case, kernels)
    arrays = jax.tree.map(jnp.array, case.arrays)

    def trial() -> None:
        nonlocal arrays
        arrays, _ = jax.block_until_ready(loop(arrays))

    return min(timeit.repeat(trial, number=1, repeat=4)) / iterations


def timing_loop(case: Case, kernels: Kernels) -> tuple[Any, int]:
    """Return a program that repeats the case's operation on the device, and how often it does."""
    operation = bound(case, kernels)
    iterations = 50 if kernels.gpu else 2
    updated = _IN_PLACE.get(case.operation, [])

    def iteration(_: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        # The barrier ties each iteration to the one before, so XLA can neither hoist nor drop it.
        arrays, _ = lax.optimization_barrier(carry)
        result = operation(*arrays)
        results = list(result) if isinstance(result, tuple) else [result]
        arrays = list(arrays)
        for index in updated:
            arrays[index] = results.pop(0)
        return tuple(arrays), results

    def loop(arrays: Any) -> Any:
        _, shapes = jax.eval_shape(iteration, 0, (arrays, None))
        results = jax.tree.map(jnp.zeros_like, shapes)
        return lax.fori_loop(0, iterations, iteration, (arrays, results))

    return jax.jit(loop, donate_argnums=0, compiler_options=COMPILER_OPTIONS), iterations


def _make_case(recipe: Recipe, kernels: Kernels) -> Case:
    """Make the case, after loading the C++ kernels into this process if it needs them."""
    unavailable = build.load() if kernels.native else None
    if unavailable:
        raise RuntimeError(f"the C++ kernels need {unavailable.reason}")
    return recipe()
