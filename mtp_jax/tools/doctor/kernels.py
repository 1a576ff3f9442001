"""Each kernel against its twin, and against the time that its memory traffic alone would take."""

import timeit
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import jax
from jax import lax

from mtp_jax.checkpoint.formats import FP8
from mtp_jax.ops import COMPILER_OPTIONS, Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import build
from mtp_jax.ops.selfcheck import cases, sampler_cases, step_cases
from mtp_jax.ops.selfcheck.cases import Case, Recipe
from mtp_jax.ops.selfcheck.checks import bound, check
from mtp_jax.tools.bench.floor import read_bandwidth
from mtp_jax.tools.doctor.result import Result, judged

# A race that shows in one run of 30 escapes 200 runs about once in 900 times.
_GPU_RUNS = 200
_CPU_RUNS = 20
_IN_PLACE = {"attention_step", "delta_prefill", "delta_step", "delta_keep"}
_bandwidth = cache(read_bandwidth)

_BF16 = "bfloat16"
_DECODE = Numerics(exact=False, prefill=False)
_PREFILL = Numerics(exact=False, prefill=True)
_EXACT_DECODE = Numerics(exact=True, prefill=False)
_EXACT_PREFILL = Numerics(exact=True, prefill=True)
_NEXT_DELTA = (16, 32, 128, 128)
_NEXT_HEADS = (16, 2, 256)
_NEXT_ROUTER = Router(10, renormalise=True)
_NEXT_PROJECTIONS = (8192, 4096, 32, 32)

SMALL: list[Recipe] = [
    partial(cases.linear_case, 3, (200, 256), _BF16, _DECODE),
    partial(cases.linear_case, 70, (192, 256), FP8, _EXACT_PREFILL),
    partial(step_cases.linears_case, 4, 128, (1, 48, 128), FP8, _DECODE, gated=64),
    partial(step_cases.add_norm_case, 3, 256, narrow=True),
    partial(cases.experts_case, 11, 2, (3, 128, 64), FP8, _PREFILL),
    partial(step_cases.mixture_case, 11, Router(2, True), (3, 128, 64), FP8, _DECODE),
    partial(step_cases.attention_step_case, 257, 3, (4, 2, 256), _DECODE, first=1),
    partial(cases.attention_case, 140, 3, (2, 1, 256), _PREFILL),
    partial(cases.delta_prefill_case, 3, (1, 1, 128, 128), _PREFILL),
    partial(step_cases.delta_step_case, 2, 3, (1, 2, 128, 128), _DECODE),
    partial(step_cases.delta_keep_case, 2, 2, 3, (1, 2, 128, 128)),
    partial(step_cases.shortlist_case, 2, (256, 128), _BF16, _DECODE, whole=False),
    partial(sampler_cases.draw_case, 3, 2100),
    partial(sampler_cases.score_case, 2, 2100),
]
"""Sizes that the interpreter gets through in seconds."""

NATIVE: list[Recipe] = [
    partial(cases.linear_case, 13, (200, 2080), _BF16, _EXACT_DECODE),
    partial(cases.linear_case, 70, (200, 1056), _BF16, _PREFILL),
    partial(cases.experts_case, 21, 3, (7, 256, 96), _BF16, _DECODE),
    partial(cases.attention_case, 578, 4, _NEXT_HEADS, _DECODE),
    partial(cases.delta_prefill_case, 3, (1, 2, 128, 128), _PREFILL),
    partial(step_cases.delta_step_case, 2, 3, (1, 2, 128, 128), _DECODE),
]
"""Work for each of a CPU's kernels."""

TIMED: list[Recipe] = [
    partial(cases.linear_case, 4, (151936, 2048), _BF16, _DECODE),
    partial(cases.linear_case, 4, (17408, 5120), FP8, _DECODE),
    partial(cases.linear_case, 2048, (8192, 2048), FP8, _PREFILL),
    partial(step_cases.linears_case, 4, 2048, _NEXT_PROJECTIONS, FP8, _DECODE),
    partial(step_cases.add_norm_case, 4, 2048, narrow=True),
    partial(step_cases.mixture_case, 4, _NEXT_ROUTER, (125, 2048, 512), FP8, _DECODE),
    partial(cases.experts_case, 512, 10, (128, 2048, 512), _BF16, _PREFILL),
    partial(step_cases.attention_step_case, 65536, 4, _NEXT_HEADS, _DECODE),
    partial(cases.attention_case, 8192, 4, _NEXT_HEADS, _PREFILL),
    partial(cases.delta_prefill_case, 32, _NEXT_DELTA, _PREFILL),
    partial(step_cases.delta_step_case, 32, 4, _NEXT_DELTA, _DECODE),
    partial(step_cases.delta_keep_case, 12, 32, 4, _NEXT_DELTA),
    partial(step_cases.shortlist_case, 1, (151936, 2048), _BF16, _DECODE, whole=False),
    partial(sampler_cases.draw_case, 1, 151936),
    partial(sampler_cases.score_case, 4, 151936),
]
"""Qwen3-Next-80B's and the 27B's shapes, mostly with more traffic than a card's cache holds."""

REAL: list[Recipe] = [
    *TIMED,
    partial(cases.linear_case, 144, (2048, 4096), FP8, _DECODE),
    partial(cases.linear_case, 130, (1, 2048), _BF16, _EXACT_PREFILL),
    partial(cases.experts_case, 130, 10, (32, 2048, 512), FP8, _EXACT_PREFILL),
    partial(step_cases.linears_case, 64, 2048, (512, 1), FP8, _DECODE, gated=512),
    partial(step_cases.mixture_case, 130, _NEXT_ROUTER, (32, 2048, 512), FP8, _EXACT_DECODE),
    partial(step_cases.attention_step_case, 4099, 9, (24, 4, 256), _EXACT_DECODE, first=1),
    partial(cases.delta_prefill_case, 4, (16, 48, 128, 128), _EXACT_PREFILL),
    partial(step_cases.linears_case, 80, 5120, (), FP8, _DECODE, gated=17408),
    partial(sampler_cases.draw_case, 24, 248320),
]


def against_twin(check_name: str, recipe: Recipe, kernels: Kernels) -> Iterator[str | Result]:
    case = _made(recipe, kernels)
    yield str(case)
    runs = _GPU_RUNS if kernels.gpu else _CPU_RUNS
    finding = check(case, kernels, runs)
    figures = {} if finding.error is None else {"error": finding.error}
    detail = finding.fault or f"within {finding.error:.0e}; " + (
        f"the same bits alone and in {runs} runs"
        if kernels.gpu and kernels.pallas
        else str(kernels)
    )
    yield judged(check_name, str(case), finding.fault is None, detail, **figures)


def timing_loop(case: Case, kernels: Kernels) -> tuple[Any, int]:
    """A program that runs the case's operation several times on its arrays, and how many times."""
    operation = bound(case, kernels)
    turns = 50 if kernels.gpu else 2

    def turn(_: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        # The barrier ties each turn to the last, so that none can be hoisted or dropped.
        arrays, _ = lax.optimization_barrier(carry)
        result = operation(*arrays)
        if case.operation in _IN_PLACE:
            return (result[0], *arrays[1:]), result[1:]
        return arrays, result

    def loop(arrays: Any) -> Any:
        return lax.fori_loop(1, turns, turn, turn(0, (arrays, None)))

    return jax.jit(loop, donate_argnums=0, compiler_options=COMPILER_OPTIONS), turns


def against_floor(check_name: str, recipe: Recipe, kernels: Kernels) -> Iterator[str | Result]:
    """Timed in a loop on the device, with the XLA operations around the kernel itself."""
    floor_speed = _bandwidth()
    case = _made(recipe, kernels)
    yield str(case)
    run, turns = timing_loop(case, kernels)
    arrays = jax.tree.map(jax.numpy.array, case.arrays)

    def trial() -> None:
        nonlocal arrays
        arrays, _ = jax.block_until_ready(run(arrays))

    seconds = min(timeit.repeat(trial, number=1, repeat=4)) / turns
    floor = case.traffic / floor_speed
    if kernels.native and "@mtp_jax_" not in run.lower(arrays).as_text():
        kernels = Kernels()  # The C++ leaves this work to XLA.
    detail = f"{kernels}: {seconds * 1e6:,.0f} us, {seconds / floor:.1f}x the memory floor"
    yield Result(check_name, str(case), "measured", detail, {"seconds": seconds, "floor": floor})


def _made(recipe: Recipe, kernels: Kernels) -> Case:
    """The recipe's case, with the CPU's kernels loaded into this process if they are wanted."""
    if kernels.native and (obstacle := build.unsupported_reason()):
        raise RuntimeError(f"the CPU's kernels need {obstacle}")
    return recipe()
