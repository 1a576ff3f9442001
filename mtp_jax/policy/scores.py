"""Log-probabilities and entropies from hidden states, by the engine's own kernels.

The forward pass takes a few tokens at a time. The backward pass takes a part of the vocabulary at
a time instead, so that it writes each row of the output matrix's gradient once.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.engine.custom_programs import Setup
from mtp_jax.model.sharding import AXIS
from mtp_jax.policy.engine_ops import matmuls_of
from mtp_jax.quant.trainable import Trainable

_TOKENS_AT_ONCE = 128
_ROWS_AT_ONCE = 4096
Scored = tuple[Float32[Array, " T"], Float32[Array, " T"] | None]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def scores(
    setup: Setup,
    with_entropy: bool,
    hidden: Float32[Array, "T H"],
    table: Trainable,
    tokens: Int32[Array, " T"],
    temperature: Float32[Array, ""] | None,
) -> Scored:
    """The log-probability of each of `tokens` after the hidden state in its row, and the entropy.

    A token of -1 is not wanted, and its results mean nothing.
    """
    return _forward(setup, with_entropy, hidden, table, tokens, temperature)[0]


def _forward(
    setup: Setup,
    with_entropy: bool,
    hidden: Array,
    table: Trainable,
    tokens: Array,
    temperature: Any,
) -> tuple[Scored, Any]:
    def some_tokens(part: tuple[Array, Array]) -> tuple[Scored, Array]:
        hidden, tokens = part
        logits = setup.kernels.linear(hidden, table.value, setup.numerics)
        logits = scaled = setup.collectives.concatenate(logits)
        if temperature is not None:  # As the sampler does it.
            largest = logits.max(1, keepdims=True)
            # XLA would multiply by the reciprocal of a constant, even one behind a barrier.
            scaled = (logits - largest) / jnp.where(jnp.isnan(largest), largest, temperature)
        logprob = setup.kernels.score(scaled, tokens, tokens >= 0).logprob
        scale = 1 if temperature is None else temperature
        # A token's log-probability is its logit less this offset, over the temperature.
        offset = logits[jnp.arange(len(tokens)), tokens] - scale * logprob
        offset = jnp.where(tokens >= 0, offset, logits.max(1))
        if not with_entropy:
            return (logprob, None), offset
        logprobs = (logits - offset[:, None]) / scale
        return (logprob, -(jnp.exp(logprobs) * logprobs).sum(1)), offset

    size = math.gcd(len(tokens), _TOKENS_AT_ONCE)
    parts = hidden.reshape(-1, size, hidden.shape[1]), tokens.reshape(-1, size)
    scored, offset = jax.tree.map(jnp.ravel, lax.map(some_tokens, parts))
    return scored, (hidden, table, tokens, temperature, offset, scored[1])


def _backward(setup: Setup, with_entropy: bool, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    hidden, table, tokens, temperature, offset, entropy = saved
    # On a mesh each device has a share of the cotangent, and the logits of its own rows alone.
    of_logprob, of_entropy = lax.psum(cotangents, AXIS) if setup.mesh else cotangents
    scale = 1 if temperature is None else temperature
    matmuls = matmuls_of(setup)
    rows = table.shape[0]
    size = min(rows, _ROWS_AT_ONCE)
    tokens = tokens - setup.collectives.first_row(rows)
    by_feature = matmuls.transposed(hidden)

    def some_rows(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        """The last part overlaps the one before, whose gradients it must not add twice."""
        of_hidden, of_source = carry
        start = jnp.minimum(index * size, rows - size)
        ids = start + jnp.arange(size)
        part = lax.dynamic_slice_in_dim(table.value, start, size)
        logprobs = (matmuls(part, hidden) - offset) / scale  # Transposed: a row for each id.
        probs = jnp.exp(logprobs)
        of_logits = of_logprob * ((ids[:, None] == tokens) - probs)
        if with_entropy:
            of_logits -= of_entropy * probs * (logprobs + entropy)
        of_logits /= scale
        is_new = (ids >= index * size)[:, None]
        by_token = matmuls.transposed(jnp.where(is_new, of_logits, 0), is_left=True)
        of_hidden += matmuls(by_token, matmuls.transposed(part))
        if of_source is not None:
            of_part = matmuls(of_logits, by_feature)
            of_source = lax.dynamic_update_slice_in_dim(of_source, of_part, start, 0)
        return of_hidden, of_source

    zeros = jax.tree.map(jnp.zeros_like, (hidden, table.source))
    of_hidden, of_source = lax.fori_loop(0, -(-rows // size), some_rows, zeros)
    nothing: Any = None
    return of_hidden, Trainable(nothing, of_source), None, None


scores.defvjp(_forward, _backward)
