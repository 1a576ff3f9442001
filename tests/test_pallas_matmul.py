"""The matmul kernels give a token the same bits however many tokens they are given."""

from functools import partial

import jax
import pytest
from test_pallas import KERNELS, ordered_sums  # noqa: F401

from mtp_jax.engine.kernel_selection import machine_unsupported_reason
from mtp_jax.ops import Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.selfcheck import cases, checks, step_cases
from mtp_jax.quant.fp8 import FP8

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.skipif(bool(machine_unsupported_reason()), reason="the kernels cannot run here"),
    pytest.mark.usefixtures("ordered_sums"),
]
ROUNDED = Numerics(exact=False)


def test_splits_that_the_kernel_adds_up_have_the_bits_of_separate_ones(monkeypatch):
    """The constants are lowered so that six steps make three splits."""
    monkeypatch.setattr("mtp_jax.ops.pallas.matmul.SMS", 3)
    monkeypatch.setattr("mtp_jax.ops.pallas.matmul._MAX_UNSPLIT_STEPS", 1)
    case = cases.linear_case(264, (64, 768), FP8, ROUNDED)
    x, weight = case.arrays
    splits = [
        jax.eval_shape(partial(KERNELS.linears, numerics=ROUNDED), some, [weight])[0].shape[0]
        for some in (x, x[:8])
    ]
    assert splits == [1, 3]
    assert checks.reruns_alike(case, KERNELS)


def test_an_expert_gives_the_same_bits_in_a_tall_tile_as_for_a_few_tokens():
    case = step_cases.mixture_case(180, Router(2, True), (2, 128, 128), FP8, ROUNDED)
    assert checks.reruns_alike(case, KERNELS)


def test_the_gated_norm_gives_the_same_bits_inside_the_matmul():
    case = step_cases.delta_output_case(9, 2, 64, FP8, ROUNDED)
    assert checks.reruns_alike(case, KERNELS)
