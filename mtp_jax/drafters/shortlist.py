"""Drafts with the MTP head from a part of the vocabulary.

Reading the output matrix is most of a draft's cost, and this reads only some of its rows.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed

REMEMBERED = 256
"""How many tokens from outside the shortlist each sequence remembers."""
_AVERAGED_TOKENS = 64  # The miss rate is a moving average over about this many tokens.
_ONE = 1 << 16  # A rate of 1, in fixed point.
_MAX_MISS_RATE = _ONE // 8


class RareTokens(NamedTuple):
    """A sequence's latest tokens from outside the shortlist."""

    tokens: Int32[Array, "*sequences remembered"]  # A ring buffer, which starts full of token 0.
    added: Int32[Array, "*sequences"]  # How many tokens have ever been put in it.
    miss_rate: Int32[Array, "*sequences"]  # Of recent tokens, those that could not be drafted.


class ShortlistDrafter(Drafter):
    """Drafts among the first `size` ids and the sequence's own latest tokens from beyond them.

    A tokenizer numbers its tokens roughly by their frequency in English and in code. Other text
    soon has too high a miss rate, and its sequence then drafts from the whole vocabulary.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def initial_state(self, vocab_size: int, hidden_size: int) -> RareTokens:
        return RareTokens(jnp.zeros(REMEMBERED, jnp.int32), jnp.int32(0), jnp.int32(0))

    def observe(self, params: Any, state: RareTokens, seen: Observed) -> RareTokens:
        tokens = seen.tokens
        width = tokens.shape[1]
        repeats = (tokens[..., None] == tokens[:, None]) & jnp.tri(width, k=-1, dtype=bool)
        known = repeats.any(2) | (tokens[..., None] == state.tokens[:, None]).any(2)
        missed = (tokens >= self.size) & ~known
        # Put each missed token in the next place of the ring.
        places = (state.added[:, None] + missed.cumsum(1) - 1) % REMEMBERED
        writes = missed[..., None] & (places[..., None] == jnp.arange(REMEMBERED))
        ring = jnp.where(writes.any(1), (writes * tokens[..., None]).sum(1), state.tokens)
        change = missed.sum(1) * _ONE - seen.count * state.miss_rate
        return RareTokens(
            tokens=ring,
            added=state.added + missed.sum(1),
            miss_rate=state.miss_rate + change // max(_AVERAGED_TOKENS, width),
        )

    def draft(self, params: Any, state: RareTokens, context: DraftContext) -> Draft:
        hidden = context.head(context.token, context.hidden)
        rows = jnp.arange(len(hidden))[:, None]
        rare = jnp.where(state.tokens > 0, context.logits_of(hidden, state.tokens), -jnp.inf)
        # Padding rows are at position 0, and must not cause the whole matrix to be read.
        whole = (state.miss_rate > _MAX_MISS_RATE) & (context.position > 0)
        rare = jnp.where(whole[:, None], -jnp.inf, rare)
        logits = context.first_logits(hidden, self.size, whole)
        return Draft(logits.at[rows, state.tokens].max(rare), hidden)
