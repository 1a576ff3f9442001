"""The gated delta rule, a token at a time. The references for prefill and decode both run this.

For each token and head, with a recurrent state S of shape [V, K] and a log-decay g, the rule is

    S <- exp(g) S;   u = beta (v - S k);   S <- S + u k^T;   o = S q
"""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops.dense import no_fma, tree_sum


class DeltaInputs(struct.PyTreeNode):
    """Each token's inputs to the rule. Value head j uses key head j // (Hv / Hk)."""

    q: Float32[Array, "*tokens Hk K"]
    k: Float32[Array, "*tokens Hk K"]
    v: Float32[Array, "*tokens Hv V"]
    log_decay: Float32[Array, "*tokens Hv"]
    beta: Float32[Array, "*tokens Hv"]


def apply_updates(
    state: Float32[Array, "Hv V K"],
    decay: Float32[Array, "tokens Hv"],
    keys: Float32[Array, "tokens Hk K"],
    updates: Float32[Array, "tokens Hv V"],
    start: Int32[Array, ""] | int,
    end: Int32[Array, ""],
) -> Float32[Array, "Hv V K"]:
    """Apply `S <- decay S + update key^T` for each token from `start` up to `end`."""

    def apply(token: Array, state: Array) -> Array:
        written = updates[token][:, :, None] * _per_value_head(keys[token], len(state))[:, None]
        return no_fma(decay[token][:, None, None] * state) + no_fma(written)

    return lax.fori_loop(start, end, apply, state)


def run_tokens(
    state: Float32[Array, "Hv V K"], x: DeltaInputs, count: Int32[Array, ""]
) -> tuple[Float32[Array, "Hv V K"], Float32[Array, "tokens Hv V"], Float32[Array, "tokens Hv V"]]:
    """Run the first `count` tokens of `x`, and return a state, their updates and their outputs.

    The state lacks the last token's update, which decode does not need. The loop's body has the
    same shapes however many tokens there are, so every sum has a single order.
    """
    decay = jnp.exp(x.log_decay)

    def one_token(token: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, updates, out = carry
        state = apply_updates(state, decay, x.k, updates, jnp.maximum(token - 1, 0), token)
        k = _per_value_head(x.k[token], len(state))
        q = _per_value_head(x.q[token], len(state))
        read = jnp.einsum("hik,hvk->ihv", jnp.stack([k, q], 1), state, precision="highest")
        predicted, output = no_fma(decay[token][:, None] * read)
        update = x.beta[token][:, None] * (x.v[token] - predicted)
        output += no_fma(update * tree_sum(k * q))
        return state, updates.at[token].set(update), out.at[token].set(output)

    zeros = jnp.zeros_like(x.v)
    return lax.fori_loop(0, count, one_token, (state, zeros, zeros))


def _per_value_head(x: Float32[Array, "Hk K"], value_heads: int) -> Float32[Array, "Hv K"]:
    return jnp.repeat(x, value_heads // len(x), axis=0)
