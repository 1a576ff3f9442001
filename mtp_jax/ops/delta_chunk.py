"""The gated delta rule, a block of tokens at a time (arXiv 2412.06464).

Token by token and per head, with a memory S of shape [V, K], the rule is

    S <- exp(g) S;   u = beta (v - S k);   S <- S + u k^T;   o = S q

Each u depends on the earlier ones only through a triangular system, so a block needs one solve and
a few matmuls.
"""

from functools import partial

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.ops.dense import rounded

_einsum = partial(jnp.einsum, precision="highest")


class DeltaInputs(struct.PyTreeNode):
    """What each token brings to the rule. Value head j uses key head j // (Hv / Hk)."""

    q: Float32[Array, "*tokens Hk K"]
    k: Float32[Array, "*tokens Hk K"]
    v: Float32[Array, "*tokens Hv V"]
    log_decay: Float32[Array, "*tokens Hv"]
    beta: Float32[Array, "*tokens Hv"]


def delta_chunk(
    memory: Float32[Array, "Hv V K"], block: DeltaInputs
) -> tuple[Float32[Array, "Hv V K"], Float32[Array, "L Hv V"]]:
    """The memory after a block, and the block's outputs."""
    length, heads = block.beta.shape
    q, k, v = (
        jnp.repeat(x.swapaxes(0, 1), heads // x.shape[1], axis=0)
        for x in (block.q, block.k, block.v)
    )
    beta = block.beta.T[..., None]
    causal = jnp.tri(length, dtype=bool)
    total = _einsum("ij,jh->hi", causal.astype(jnp.float32), block.log_decay)[..., None]
    between = jnp.exp(jnp.where(causal, total - total.swapaxes(1, 2), -jnp.inf))
    since_start, until_end = jnp.exp(total), jnp.exp(total[:, -1:] - total)

    updates = lax.linalg.triangular_solve(
        beta * between * _einsum("hik,hjk->hij", k, k),
        beta * (v - rounded(since_start * _einsum("hik,hvk->hiv", k, memory))),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    out = rounded(since_start * _einsum("hik,hvk->hiv", q, memory))
    out += _einsum("hij,hjv->hiv", between * _einsum("hik,hjk->hij", q, k), updates)
    written = _einsum("hiv,hik->hvk", updates, until_end * k)
    memory = rounded(since_start[:, -1:] * memory) + written
    return memory, out.swapaxes(0, 1)
