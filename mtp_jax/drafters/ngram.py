"""Prompt lookup: draft whatever followed the last few tokens when they occurred before."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int32

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed
from mtp_jax.errors import require_int

_LONGEST_MATCH = 32
_DEFAULT_MAX = 4
History = Int32[Array, "B window"]
"""The latest tokens, with the newest last. Places before the sequence's start hold -1."""


class NgramDrafter(Drafter):
    """Looks for the longest match within the last `window` tokens, and takes the latest of those.

    A step always has k drafts, so when nothing matches it repeats the last token.
    """

    def __init__(
        self,
        prompt_lookup_max: int | None = None,
        prompt_lookup_min: int = 1,
        window: int = 8192,
    ) -> None:
        self._min_match = require_int("prompt_lookup_min", prompt_lookup_min, 1, _LONGEST_MATCH)
        if prompt_lookup_max is None:
            prompt_lookup_max = max(_DEFAULT_MAX, self._min_match)
        self._max_match = require_int(
            "prompt_lookup_max", prompt_lookup_max, self._min_match, _LONGEST_MATCH
        )
        self._window = require_int("window", window, 2 * _LONGEST_MATCH, 1 << 24)

    def initial_state(self, vocab_size: int, hidden_size: int) -> Int32[Array, " window"]:
        return jnp.full(self._window, -1, jnp.int32)

    def observe(self, params: Any, state: History, seen: Observed) -> History:
        def shift(row: Array, count: Array) -> Array:
            return lax.dynamic_slice_in_dim(row, count, self._window)

        return jax.vmap(shift)(jnp.concatenate([state, seen.tokens], axis=1), seen.count)

    def draft(self, params: Any, state: History, context: DraftContext) -> Draft:
        window = self._window
        history = jnp.concatenate([state[:, 1:], context.token[:, None]], axis=1)
        padded = jnp.pad(history, ((0, 0), (self._max_match, 0)), constant_values=-1)
        # For each place, count how many of the tokens just before it match the end of the history.
        matching = jnp.ones(history.shape, bool)
        length = jnp.zeros(history.shape, jnp.int32)
        for back in range(1, self._max_match + 1):
            earlier = padded[:, self._max_match - back :][:, :window]
            matching &= (earlier == history[:, -back, None]) & (earlier >= 0)
            length += matching
        # Rank the places by the length of their match, then by how recent they are.
        rank = jnp.where(
            length >= self._min_match, length * window + jnp.arange(window), window - 1
        )
        rows = jnp.arange(len(history))
        return Draft(history[rows, rank.max(1) % window], state=history)
