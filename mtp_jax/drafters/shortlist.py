"""Drafts with the MTP head from a part of the vocabulary.

Reading the output matrix is most of a draft's cost, and this reads only some of its rows.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed

REMEMBERED = 256
"""How many tokens from outside the shortlist each sequence remembers."""
_AVERAGED_TOKENS = 64  # The miss rate is a moving average over about this many tokens.
_ONE = 1 << 16  # A rate of 1, in fixed point.
_MAX_MISS_RATE = _ONE // 8
_AGES = np.arange(4 * _AVERAGED_TOKENS)[::-1]  # An older miss would weigh next to nothing.
_MISS_WEIGHTS = (_ONE / _AVERAGED_TOKENS * (1 - 1 / _AVERAGED_TOKENS) ** _AGES).astype(np.int32)


class RareTokens(NamedTuple):
    """A sequence's latest tokens from outside the shortlist. Both arrays have the newest last.

    They depend only on the tokens, and not on how those were divided among calls of `observe`.
    """

    tokens: Int32[Array, "*sequences remembered"]  # Each occurs once. Unused places hold token 0.
    missed: Bool[Array, "*sequences recent"]  # Which recent tokens could not have been drafted.


class ShortlistDrafter(Drafter):
    """Drafts among the first `size` ids and the sequence's own latest tokens from beyond them.

    A tokenizer numbers its tokens roughly by their frequency in English and in code. Other text
    soon has too high a miss rate, and its sequence then drafts from the whole vocabulary.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def initial_state(self, vocab_size: int, hidden_size: int) -> RareTokens:
        return RareTokens(jnp.zeros(REMEMBERED, jnp.int32), jnp.zeros(len(_AGES), bool))

    def observe(self, params: Any, state: RareTokens, seen: Observed) -> RareTokens:
        """Update a least-recently-used list for all tokens at once, from their stack distances."""
        rows, width = seen.tokens.shape
        joined = jnp.concatenate([state.tokens, seen.tokens], axis=1)
        places = np.arange(REMEMBERED + width)
        new_places = places[REMEMBERED:]
        rare = seen.tokens >= self.size
        # The place where each rare token occurred last, or -1.
        same = (seen.tokens[..., None] == joined[:, None]) & (places < new_places[:, None])
        previous = jnp.where(same & rare[..., None], places, -1).max(2)

        def distance(start: Array, end: np.ndarray) -> Array:
            """How many different tokens have entered the list between two places."""
            after = start[..., None]
            between = (after < new_places) & (new_places < end[:, None])
            first_since = rare[:, None] & between & (previous[:, None] < after)
            return jnp.maximum(REMEMBERED - 1 - start, 0) + first_since.sum(2)

        # A token that has no place is further away than the whole list.
        missed = rare & (distance(previous, new_places) >= REMEMBERED)
        flags = jnp.concatenate([state.missed, missed], axis=1)
        row = jnp.arange(rows)[:, None]
        recent = flags[row, seen.count[:, None] + jnp.arange(len(_AGES))]

        # The last occurrence of each token moves to its distance from the end of the list.
        superseded = (previous[..., None] == places).any(1)
        listed = ((joined >= self.size) | (places < REMEMBERED)) & ~superseded
        from_end = distance(jnp.asarray(places)[None], np.array([len(places)]))
        targets = jnp.where(listed, jnp.maximum(REMEMBERED - from_end, 0), 0)
        # Place 0 takes all that is dropped.
        moved = jnp.zeros((rows, 1 + REMEMBERED), jnp.int32).at[row, targets].set(joined)
        return RareTokens(moved[:, 1:], recent)

    def draft(self, params: Any, state: RareTokens, context: DraftContext) -> Draft:
        hidden = context.head(context.token, context.hidden)
        rows = jnp.arange(len(hidden))[:, None]
        rare = jnp.where(state.tokens > 0, context.logits_of(hidden, state.tokens), -jnp.inf)
        miss_rate = (state.missed * _MISS_WEIGHTS).sum(1)
        # Padding rows are at position 0, and must not cause the whole matrix to be read.
        whole = (miss_rate > _MAX_MISS_RATE) & (context.position > 0)
        rare = jnp.where(whole[:, None], -jnp.inf, rare)
        logits = context.first_logits(hidden, self.size, whole)
        return Draft(logits.at[rows, state.tokens].max(rare), hidden)
