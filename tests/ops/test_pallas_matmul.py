"""The matmul kernels give a token the same bits however many tokens they are given."""

from functools import partial

import jax
import pytest

from mtp_jax.ops.experts import Router
from mtp_jax.ops.selfcheck import cases, step_cases
from mtp_jax.quant.fp8 import FP8
from testkit.kernels import KERNELS, ROUNDED, reruns_alike

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.usefixtures("numpy_callbacks", "ordered_sums"),
]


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
    assert reruns_alike(case, KERNELS)


def test_an_expert_gives_the_same_bits_in_a_tall_tile_as_for_a_few_tokens():
    case = step_cases.mixture_case(180, Router(2, True), (2, 128, 128), FP8, ROUNDED)
    assert reruns_alike(case, KERNELS)


def test_the_gated_norm_gives_the_same_bits_inside_the_matmul():
    case = step_cases.delta_output_case(9, 2, 64, FP8, ROUNDED)
    assert reruns_alike(case, KERNELS)
