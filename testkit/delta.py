"""The delta rule in NumPy, and a check of its decode step with replay."""

import jax
import jax.numpy as jnp
import numpy as np

from mtp_jax.ops.delta_gates import DeltaInputs
from mtp_jax.ops.delta_rule import DeltaLog, DeltaRows
from mtp_jax.quant import LayerIndex


def random_inputs(tokens, forgetting=0.05, value_dim=64):
    rng = np.random.default_rng(tokens)
    q, k = rng.standard_normal((2, *tokens, 2, 32), np.float32)
    return DeltaInputs(
        q=q / np.linalg.norm(q, axis=-1, keepdims=True),
        k=k / np.linalg.norm(k, axis=-1, keepdims=True),
        v=rng.standard_normal((*tokens, 4, value_dim), np.float32),
        log_decay=-forgetting * rng.random((*tokens, 4), np.float32),
        beta=rng.random((*tokens, 4), np.float32),
    )


def token_by_token(state, inputs):
    state = np.asarray(state, float)
    outputs = []
    for q, k, v, log_decay, beta in zip(*jax.tree.leaves(inputs), strict=True):
        q = q.repeat(2, axis=0)
        k = k.repeat(2, axis=0)
        state = np.exp(log_decay)[:, None, None] * state
        error = beta[:, None] * (v - np.einsum("hvk,hk->hv", state, k))
        state = state + np.einsum("hv,hk->hvk", error, k)
        outputs.append(np.einsum("hvk,hk->hv", state, q))
    return state, np.array(outputs)


def check_replay(step):
    """Run two windows of three tokens in layer 1, for three sequences and two padding rows."""
    step = jax.jit(step)
    layer = LayerIndex.of(1)
    windows = random_inputs((2, 5, 3), value_dim=128)
    first, second = (jax.tree.map(lambda x, at=at: x[at], windows) for at in (0, 1))
    start = np.random.default_rng(0).standard_normal((7, 2, 4, 128, 32), np.float32)
    slots, widths, kept = np.array([[5, 1, 3, 0, 0], [3, 3, 3, 0, 0], [3, 1, 2, 0, 0]], np.int32)
    snapshots, to_boundary = np.array([[0, 6, 0, 0, 0], [3, 2, 3, 3, 3]], np.int32)
    stale = DeltaLog(
        *(np.full((6, 2, *x.shape[1:]), np.nan, "f4") for x in (first.beta, first.k, first.v))
    )

    rows = DeltaRows(slots, 0 * kept, widths, 0 * snapshots, to_boundary)
    state, log, _ = step(start, stale, layer, rows, first)
    np.testing.assert_array_equal(state[1:], start[1:])
    log = jax.tree.map(lambda old, new: jnp.array(old).at[slots[:3], 1].set(new[:3]), stale, log)
    state, _, out = step(state, log, layer, rows.replace(pending=kept, snapshots=snapshots), second)
    np.testing.assert_array_equal(state[2:5:2], start[2:5:2])
    np.testing.assert_array_equal(state[:, 0], start[:, 0])
    for row, slot in enumerate(slots[:3]):
        replayed, _ = token_by_token(
            start[slot, 1], jax.tree.map(lambda x, r=row: x[r, : kept[r]], first)
        )
        _, expected = token_by_token(replayed, jax.tree.map(lambda x, r=row: x[r], second))
        np.testing.assert_allclose(state[slot, 1], replayed, atol=1e-5)
        np.testing.assert_allclose(out[row], expected, atol=1e-5)
    snapshot, _ = token_by_token(state[1, 1], jax.tree.map(lambda x: x[1, :2], second))
    np.testing.assert_allclose(state[6, 1], snapshot, atol=1e-5)
