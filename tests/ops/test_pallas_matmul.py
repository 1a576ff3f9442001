"""The matmul kernels give a token the same bits however many tokens they are given."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax.ops.experts import Router
from mtp_jax.ops.selfcheck import cases, step_cases
from mtp_jax.ops.tiles import Tiles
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


def test_the_kernels_group_tokens_as_xla_does():
    """Expert 0 just fills a tile, and the very last choice makes expert 3 need a second one."""
    from mtp_jax.ops.pallas.dispatch import dispatch

    chosen = np.array([[0, 3], [3, -1], [1, 0], [-1, -1], [-1, 3]], np.int32)
    x = cases.noise((1, 5, 128), jnp.bfloat16)
    padded = np.pad(chosen.ravel(), (0, 118), constant_values=1)
    rows, experts, places = jax.jit(dispatch, static_argnums=(2, 3, 4, 5))(x, padded, 2, 4, 2, True)
    expected = Tiles.of(jnp.asarray(chosen), jnp.asarray(chosen >= 0), 4, 2)
    assert experts.tolist() == expected.experts.tolist() == [0, 1, 3, 3, -1, -1, -1, -1, -1]
    assert places.tolist() == expected.places.tolist()
    tokens, _ = np.nonzero(chosen >= 0)
    np.testing.assert_array_equal(
        np.asarray(rows)[0, np.asarray(places)[chosen >= 0]], x[0, tokens]
    )


def test_the_gated_norm_gives_the_same_bits_inside_the_matmul():
    case = step_cases.delta_output_case(9, 2, 64, FP8, ROUNDED)
    assert reruns_alike(case, KERNELS)
