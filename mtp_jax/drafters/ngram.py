"""Prompt lookup: what came after the last few tokens the last time that they were seen."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int32

from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed
from mtp_jax.errors import require_int

_LONGEST = 32
_USUAL = 4
History = Int32[Array, "B window"]
"""The latest tokens, last at the end; -1 before the first."""


class NgramDrafter(Drafter):
    """Takes the longest match, and of those the latest, within the last `window` tokens.

    A step always has its k drafts, so with no match it repeats the last token.
    """

    def __init__(
        self,
        prompt_lookup_max: int | None = None,
        prompt_lookup_min: int = 1,
        window: int = 8192,
    ) -> None:
        self._least = require_int("prompt_lookup_min", prompt_lookup_min, 1, _LONGEST)
        most = max(_USUAL, self._least) if prompt_lookup_max is None else prompt_lookup_max
        self._most = require_int("prompt_lookup_max", most, self._least, _LONGEST)
        self._window = require_int("window", window, 2 * _LONGEST, 1 << 24)

    def initial_state(self, vocab_size: int, hidden_size: int) -> Int32[Array, " window"]:
        return jnp.full(self._window, -1, jnp.int32)

    def observe(self, params: Any, state: History, seen: Observed) -> History:
        joined = jnp.concatenate([state, seen.tokens], axis=1)
        return jax.vmap(lambda row, count: lax.dynamic_slice_in_dim(row, count, self._window))(
            joined, seen.count
        )

    def draft(self, params: Any, state: History, context: DraftContext) -> Draft:
        history = jnp.concatenate([state[:, 1:], context.token[:, None]], axis=1)
        padded = jnp.pad(history, ((0, 0), (self._most, 0)), constant_values=-1)
        window = self._window
        # For each token, how many of those before it equal the ones at the end.
        alive = jnp.ones(history.shape, bool)
        length = jnp.zeros(history.shape, jnp.int32)
        for back in range(1, self._most + 1):
            earlier = padded[:, self._most - back :][:, :window]
            alive &= (earlier == history[:, -back, None]) & (earlier >= 0)
            length += alive
        best = jnp.where(length >= self._least, length * window + jnp.arange(window), window - 1)
        return Draft(history[jnp.arange(len(history)), best.max(1) % window], state=history)
