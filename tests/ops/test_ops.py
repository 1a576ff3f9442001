"""The references agree with plain NumPy, and are batch-invariant at published models' shapes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import expit, softmax

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import Pages, paged_attention
from mtp_jax.ops.delta_chunk import delta_chunk
from mtp_jax.ops.delta_rule import delta_rule
from mtp_jax.ops.dense import linear
from mtp_jax.ops.experts import routed_experts
from mtp_jax.ops.kernels import OPERATIONS, Kernels
from mtp_jax.quant import LayerIndex
from testkit.delta import check_replay, random_inputs, token_by_token


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("stored", "exact"), [(jnp.bfloat16, False), (jnp.bfloat16, True), (np.float32, True)]
)
@pytest.mark.parametrize("shape", [(1, 2048), (16, 1024), (48, 5120), (512, 2048), (1024, 3584)])
def test_a_row_of_a_matmul_has_the_same_bits_in_any_batch(shape, stored, exact):
    weight = (normal(*shape) / shape[1] ** 0.5).astype(stored)
    x = normal(513, shape[1])
    product = jax.jit(partial(linear, numerics=Numerics(exact)))
    whole = np.asarray(product(x, weight))
    expected = x.astype(float) @ weight.astype(float).T
    np.testing.assert_allclose(whole, expected, atol=2e-5 if exact else 2e-2)
    for rows in (1, 2, 3, 9, 64, 144):
        np.testing.assert_array_equal(product(x[7 : 7 + rows], weight), whole[7 : 7 + rows])


def test_experts_are_correct_and_those_not_chosen_are_not_read():
    x = normal(21, 32)
    gate_up = normal(6, 16, 32) / 6
    down = normal(6, 32, 8)
    gate_up[5] = down[5] = np.nan
    chosen = np.argsort(normal(21, 5))[:, :2]
    routing_weights = softmax(normal(21, 2), axis=1)
    live = (np.arange(21) < 19)[:, None].repeat(2, 1)
    out = routed_experts(
        *map(jnp.array, (x, gate_up, down, chosen, routing_weights, live)),
        Numerics(exact=True),
    )
    gate, up = np.split(np.einsum("th,trih->tri", x, gate_up[chosen]), 2, axis=-1)
    expected = np.einsum("tri,trhi,tr->th", gate * expit(gate) * up, down[chosen], routing_weights)
    np.testing.assert_allclose(out[:19], expected[:19], atol=1e-4)


@pytest.mark.parametrize("first", [0, 1])
def test_attention_is_correct_and_reads_only_what_was_written(first):
    length = 2 * BLOCK + 5
    table = jnp.array([[4, 1, 3, 2]])
    at = np.arange(first, 2 * BLOCK + 5)
    q = normal(3 * BLOCK, 4, 16) / 4
    k, v = jnp.array(normal(2, length, 2, 16))
    unwritten = jnp.full((5, 3, 2, BLOCK, 16), np.nan)
    layer = LayerIndex.of(1)
    pages = Pages(unwritten, unwritten).write(
        layer, table, jnp.array(at[None]), k[None, first:], v[None, first:]
    )
    starts = jnp.arange(3) * BLOCK
    lengths = jnp.array([BLOCK, BLOCK, 5])
    grouped = jnp.array(q).reshape(3, BLOCK, 4, 16)
    out = paged_attention(
        grouped, pages, layer, table.repeat(3, 0), starts, lengths, first, Numerics(exact=True)
    )
    out = out.reshape(q.shape)
    scores = np.einsum("thd,shd->hts", q[at], k[at].repeat(2, 1))
    weights = softmax(np.where(np.tri(len(at)), scores, -np.inf), axis=-1)
    expected = np.einsum("hts,shd->thd", weights, v[at].repeat(2, 1))
    np.testing.assert_allclose(out[at], expected, atol=1e-5)

    # In a window the queries have the same bits, until one sees a value that is not finite.
    pages = pages.replace(values=pages.values.at[3, 1, :, 1, 0].set(np.inf))
    window = paged_attention(
        jnp.array(q[None, 126:131]),
        pages,
        layer,
        table,
        jnp.array([126]),
        jnp.array([5]),
        first,
        Numerics(exact=True),
    )
    np.testing.assert_array_equal(window[0, :3], out[126:129])
    assert np.isnan(window[0, 3:]).all()


@pytest.mark.parametrize("forgetting", [0.01, 30.0])
def test_a_block_of_the_delta_rule_equals_its_tokens_one_by_one(forgetting):
    inputs = random_inputs((BLOCK,), forgetting)
    state = jnp.array(normal(4, 64, 32))
    for ours, expected in zip(
        delta_chunk(state, inputs), token_by_token(state, inputs), strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=2e-4)


def test_a_run_of_one_token_keeps_the_block_stable():
    """Equal keys that are never forgotten make the hardest system to solve."""
    inputs = random_inputs((BLOCK,), 0.0)
    state = jnp.array(normal(4, 64, 32))
    inputs = inputs.replace(k=inputs.k[:1].repeat(BLOCK, 0), beta=0.99 + 0 * inputs.beta)
    np.testing.assert_allclose(
        delta_chunk(state, inputs)[1], token_by_token(state, inputs)[1], atol=1e-4
    )


def test_a_block_has_the_right_gradient_and_calls_no_library():
    inputs = random_inputs((BLOCK,))
    state = jnp.array(normal(4, 64, 32))
    block = jax.jit(lambda beta: delta_chunk(state, inputs.replace(beta=beta))[1])
    check_grads(block, [inputs.beta], order=1, modes=["rev"], eps=1e-2)
    assert (
        "custom_call"
        not in jax.jit(jax.grad(lambda x: block(x).sum())).lower(inputs.beta).as_text()
    )


def test_the_delta_step_replays_what_was_accepted():
    check_replay(delta_rule)


@pytest.mark.parametrize(
    ("kernels", "text"),
    [
        (Kernels(), "xla"),
        (Kernels(gpu=True), "xla"),
        (Kernels(native=True), "native"),
        (Kernels(OPERATIONS), "pallas (interpreted)"),
        (Kernels(OPERATIONS - {"score", "draw"}, gpu=True), "pallas but for draw, score"),
    ],
)
def test_backends_keep_the_names_that_resume_files_store(kernels, text):
    assert str(kernels) == text


def test_an_operation_runs_in_a_scope_of_its_own_name():
    product = jax.jit(partial(Kernels().linear, numerics=Numerics(exact=True)))
    assert "/linear/" in product.lower(normal(2, 8), normal(4, 8)).as_text(debug_info=True)
