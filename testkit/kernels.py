"""What the tests of the Pallas and the C++ kernels share."""

from functools import partial

import jax
import pytest

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.ops.native import build
from mtp_jax.ops.selfcheck import cases, sampler_cases, step_cases
from mtp_jax.ops.selfcheck.checks import _same_bits, jitted, jitted_rerun
from mtp_jax.quant.fp8 import FP8, Fp8Format
from mtp_jax.quant.integers import Gptq

GPU = jax.default_backend() == "gpu"
KERNELS = Kernels(OPERATIONS, GPU)
ROUNDED = Numerics(exact=False)
EXACT = Numerics(exact=True)

# These and `doctor`'s cases, which test_doctor runs, cover each kernel in each dtype and phase.
PALLAS_CASES = [
    partial(cases.linear_case, 9, (128, 384), FP8, ROUNDED),
    partial(cases.linear_case, 130, (1, 192), "bfloat16", ROUNDED),
    partial(cases.linear_case, 9, (70, 2304), "float32", EXACT),
    partial(step_cases.linears_case, 72, 128, (3, 12), FP8, EXACT, gated=128),
    partial(cases.linear_case, 3, (70, 256), Fp8Format("channel", "_scale"), ROUNDED),
    partial(cases.linear_case, 3, (64, 256), "int4", EXACT),
    partial(cases.linear_case, 3, (64, 256), Gptq(group=32, scale_dtype="float16"), ROUNDED),
    partial(
        cases.linear_case, 3, (64, 256), Gptq(code="int8", group=64, scale_dtype="float16"), ROUNDED
    ),
    partial(step_cases.mixture_case, 1, Router(1, True), (2, 128, 128), "NVFP4", ROUNDED),
    partial(step_cases.add_norm_case, 2, 384, narrow=False),
    partial(step_cases.mixture_case, 16, Router(3, False), (3, 128, 64), "bfloat16", EXACT),
    partial(step_cases.mixture_case, 21, Router(2, True), (3, 64, 64), "bfloat16", ROUNDED),
    partial(cases.experts_case, 70, 2, (3, 64, 128), FP8, EXACT),
    partial(step_cases.attention_step_case, 130, 9, (8, 1, 64), EXACT, first=1),
    partial(step_cases.attention_step_case, 130, 3, (2, 1, 128), EXACT),
    partial(step_cases.attention_step_case, 70, 2, (1, 1, 128), ROUNDED, fp8=True),
    partial(step_cases.attention_step_case, 70, 2, (2, 1, 128), ROUNDED, style=step_cases.QWEN3),
    partial(
        step_cases.attention_step_case,
        70,
        2,
        (1, 1, 128),
        ROUNDED,
        fp8=True,
        style=step_cases.LLAMA,
    ),
    partial(cases.attention_case, 67, BLOCK, (1, 1, 128), EXACT, first=1),
    partial(cases.delta_prefill_case, 3, (1, 2, 128, 128), EXACT),
    partial(step_cases.delta_step_case, 1, 9, (2, 2, 128, 128), EXACT, taps=2),
    partial(step_cases.delta_keep_case, 13, 1, 1, (1, 1, 128, 128), taps=2),
    partial(step_cases.delta_output_case, 9, 1, 64, "bfloat16", EXACT),
    partial(step_cases.shortlist_case, 9, (192, 128), FP8, EXACT, whole=True),
    partial(sampler_cases.draw_case, 6, 9000),
    partial(sampler_cases.score_case, 3, 272),
]


def require_the_kernels():
    """Only a machine that lacks a compiler or the instructions may skip. A failed build fails."""
    if unavailable := build.load():
        end_test = pytest.fail if unavailable.broken else pytest.skip
        end_test(f"the C++ kernels need {unavailable.reason}")


def reruns_alike(case, kernels):
    """Whether the case's rerun has the same bits, on a backend for which `check` does not ask."""
    result = jax.device_get(jitted(case, kernels)(*case.arrays))
    rerun = jax.device_get(jitted_rerun(case, kernels)(*case.rerun.arrays))
    return _same_bits(case.rerun.in_case(result), case.rerun.in_rerun(rerun))
