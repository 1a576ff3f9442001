"""The MTP head, reading only a part of the output matrix, which is most of a draft's cost."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed

REMEMBERED = 256
_MEMORY = 64  # Tokens, over which misses are averaged.
_WHOLE = 1 << 16  # A share of 1, in fixed point.
_MOST_MISSES = _WHOLE // 8


class Rare(NamedTuple):
    tokens: Int32[Array, "*B remembered"]  # A ring. Token 0 fills it at first.
    added: Int32[Array, "*B"]
    misses: Int32[Array, "*B"]  # The share of recent tokens that could not have been drafted.


class ShortlistDrafter(Drafter):
    """Drafts among the first `size` ids and the request's own latest tokens from beyond them.

    A tokenizer numbers its tokens roughly by frequency, in English and code. Other text soon shows
    too many misses, and its request then drafts from the whole vocabulary.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def initial_state(self, vocab_size: int, hidden_size: int) -> Rare:
        return Rare(jnp.zeros(REMEMBERED, jnp.int32), jnp.int32(0), jnp.int32(0))

    def observe(self, params: Any, state: Rare, seen: Observed) -> Rare:
        tokens = seen.tokens
        width = seen.tokens.shape[1]
        earlier = (tokens[..., None] == tokens[:, None]) & jnp.tri(width, k=-1, dtype=bool)
        known = earlier.any(2) | (tokens[..., None] == state.tokens[:, None]).any(2)
        new = (tokens >= self.size) & ~known
        places = (state.added[:, None] + new.cumsum(1) - 1) % REMEMBERED
        put = new[..., None] & (places[..., None] == jnp.arange(REMEMBERED))
        ring = jnp.where(put.any(1), (put * tokens[..., None]).sum(1), state.tokens)
        gain = new.sum(1) * _WHOLE - seen.count * state.misses
        return Rare(ring, state.added + new.sum(1), state.misses + gain // max(_MEMORY, width))

    def draft(self, params: Any, state: Rare, context: DraftContext) -> Draft:
        hidden = context.head(context.token, context.hidden)
        rows = jnp.arange(len(hidden))[:, None]
        rare = jnp.where(state.tokens > 0, context.logits_of(hidden, state.tokens), -jnp.inf)
        wide = (state.misses > _MOST_MISSES) & (context.position > 0)  # Padding is at 0.
        rare = jnp.where(wide[:, None], -jnp.inf, rare)
        logits = context.first_logits(hidden, self.size, wide)
        return Draft(logits.at[rows, state.tokens].max(rare), hidden)
