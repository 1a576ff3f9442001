"""The C++ kernels are correct and batch-invariant. test_native_build.py tests how they load."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.experts import Router
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import backend
from mtp_jax.ops.selfcheck import cases, checks, step_cases
from mtp_jax.ops.selfcheck.native import check_native
from mtp_jax.quant.fp8 import Fp8Weight
from testkit.delta import check_replay
from testkit.kernels import require_the_kernels

EXACT = Numerics(exact=True)
ROUNDED = Numerics(exact=False)
linear = jax.jit(Kernels(native=True).linear, static_argnames=("numerics", "outputs"))


@pytest.fixture(autouse=True)
def _needs_the_kernels():
    require_the_kernels()


def test_they_pass_their_self_check_and_are_the_default(rig):
    assert check_native() is None
    assert str(rig.runner.setup.kernels) == "native"


@pytest.mark.parametrize(
    ("shape", "numerics"),
    [
        *((shape, EXACT) for shape in [(1, 32), (2, 2048), (97, 1056), (101, 96), (1030, 3584)]),
        *((shape, ROUNDED) for shape in [(1, 32), (48, 96), (199, 2080), (97, 4128)]),
    ],
)
def test_a_row_is_correct_and_has_the_same_bits_in_any_batch(shape, numerics):
    weight = cases.noise(shape, jnp.bfloat16, shape[1] ** -0.5)
    x = cases.noise((140 if numerics.exact else 530, shape[1]))
    whole = np.asarray(linear(x, weight, numerics))
    rounded = x if numerics.exact else x.astype(weight.dtype)
    np.testing.assert_allclose(whole, rounded.astype(float) @ weight.astype(float).T, atol=1e-5)
    for rows in (1, 2, 3, 4, 5, 6, 7, 13, 17, 40, 64, 95, 96, 130):
        np.testing.assert_array_equal(
            linear(x[7 : 7 + rows], weight, numerics), whole[7 : 7 + rows]
        )
    outputs = -(-shape[0] // 3)
    np.testing.assert_array_equal(linear(x, weight, numerics, outputs), whole[:, :outputs])


def test_experts_with_many_tokens_and_with_few_give_the_bits_of_a_token_alone():
    gate_up, down = (cases.noise(shape, jnp.bfloat16) for shape in [(3, 64, 96), (3, 96, 32)])
    x = cases.noise((230, 96))
    chosen = np.repeat([[0], [1], [2]], [101, 9, 120], axis=0).astype(np.int32)

    @jax.jit
    def run(x, chosen):
        everything = jnp.ones(chosen.shape), jnp.ones(chosen.shape, bool)
        return backend.routed_experts(x, gate_up, down, chosen, *everything, ROUNDED)

    in_tens = [run(x[at : at + 10], chosen[at : at + 10]) for at in range(0, 230, 10)]
    np.testing.assert_array_equal(run(x, chosen), np.concatenate(in_tens))


@pytest.mark.parametrize("numerics", [EXACT, ROUNDED])
def test_every_fp8_code_is_read_rightly_and_with_the_same_bits_in_any_batch(numerics):
    codes = np.random.default_rng(0).integers(256, size=(131, 1056), dtype=np.uint8)
    codes[codes % 128 == 127] = 0  # These are NaN.
    weight = Fp8Weight(jnp.asarray(codes), jnp.ones((131, 1)))
    x = np.vstack([np.eye(32, 1056, dtype=np.float32), cases.noise((40, 1056))])
    whole = np.asarray(linear(x, weight, numerics))
    values = codes.view(jnp.float8_e4m3fn).astype(np.float32)
    assert len(np.unique(codes[:, :32])) == 254
    np.testing.assert_array_equal(whole[:32], values[:, :32].T)
    for rows in range(1, 9):
        np.testing.assert_array_equal(linear(x[-rows:], weight, numerics), whole[-rows:])


# CI also runs those named "small", which reach every kernel, for the other instruction sets.
CASES = {
    "experts_small": partial(cases.experts_case, 21, 3, (7, 256, 96), "bfloat16", EXACT),
    "mixture": partial(
        step_cases.mixture_case, 130, Router(2, True), (3, 512, 256), "bfloat16", ROUNDED
    ),
    "linear_decode_small": partial(cases.linear_case, 13, (101, 96), "bfloat16", ROUNDED),
    "linears_prefill_small": partial(
        step_cases.linears_case, 130, 4128, (101,), "bfloat16", ROUNDED, gated=64
    ),
    "attention_small": partial(cases.attention_case, 200, BLOCK, (4, 2, 64), ROUNDED),
    "attention_decode": partial(cases.attention_case, 578, 9, (7, 1, 256), ROUNDED),
    "attention_step": partial(step_cases.attention_step_case, 200, BLOCK, (16, 2, 96), ROUNDED, 1),
    "delta_prefill": partial(cases.delta_prefill_case, 4, (2, 4, 128, 128), EXACT),
    "delta_prefill_small": partial(cases.delta_prefill_case, 4, (1, 1, 32, 96), EXACT),
    "delta_step": partial(step_cases.delta_step_case, 3, 9, (2, 4, 128, 128), EXACT),
    "delta_step_small": partial(step_cases.delta_step_case, 2, 1, (1, 3, 256, 5), EXACT),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_its_reference(name):
    assert checks.check(CASES[name](), Kernels(native=True)).fault is None


def test_the_delta_step_replays_what_was_accepted():
    check_replay(backend.delta_rule)


def test_no_weight_is_copied():
    weight = jax.ShapeDtypeStruct((1 << 16, 1024), jnp.bfloat16)
    compiled = linear.lower(np.ones((2, 1024), "f4"), weight, EXACT, 4096).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1 << 16
