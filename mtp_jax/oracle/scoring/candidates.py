"""The tokens that competed in each draw, and which of them the filters keep if the logits move.

Only the likeliest tokens are known one by one. The rest are known by their total probability, so
every statement here is a bound that errs in the engine's favour.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Float32, Int, Int32

from mtp_jax.ops.logprobs import top_k
from mtp_jax.oracle.inputs.outputs import Output

COUNT = 64  # More than the usual values of top-k.

Column = Float[np.ndarray, "T 1"]
Table = Float[np.ndarray, "T columns"]
Flags = Bool[np.ndarray, "T columns"]


class Candidates(struct.PyTreeNode):
    """Logits are after penalties, and the largest is 0. A mass is an unnormalised probability."""

    tokens: Int32[np.ndarray | Array, "*T K"]  # The likeliest first.
    logits: Float[np.ndarray | Array, "*T K"]
    own_logit: Float[np.ndarray | Array, "*T"]  # That of the emitted token.
    rest: Float[np.ndarray | Array, "*T 2"]  # The mass of the other ids below its id, and above.
    filter_total: Float[np.ndarray | Array, "*T"]  # Of all tokens, at the filters' temperature.

    @staticmethod
    def of(
        logits: Float32[Array, " vocab"],
        token: Int32[Array, ""],
        temperature: Float32[Array, ""],
        filter_temperature: Float32[Array, ""],
    ) -> "Candidates":
        logits -= logits.max()
        best, tokens = top_k(logits, min(COUNT, len(logits)))
        others = jnp.exp(logits / temperature).at[tokens].set(0)
        ids = jnp.arange(len(logits))
        rest = jnp.stack([others.sum(where=ids < token), others.sum(where=ids > token)])
        total = jnp.exp(logits / jnp.where(filter_temperature > 0, filter_temperature, 1)).sum()
        return Candidates(tokens, best, logits[token], rest, total)


class Kept(NamedTuple):
    surely: Flags
    maybe: Flags
    sure_ranks: Bool[np.ndarray, "T K"]  # Whichever token comes to have such a rank is kept.


@dataclass(frozen=True)
class Draws:
    """A sampled output's draws, with a row for each.

    The columns are the K candidates, then the emitted token if it is not one of them, and then the
    rest of the ids below it and above it.
    """

    output: Output
    candidates: Candidates

    @property
    def temperature(self) -> float:
        return self.output.params.temperature

    @property
    def is_filtered(self) -> bool:
        """Whether the engine may have had a filter."""
        params = self.output.params
        is_on = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
        return is_on or not self.output.filters_stated

    @cached_property
    def ranked(self) -> Float[np.ndarray, "T K"]:
        return np.asarray(self.candidates.logits, float)

    @cached_property
    def own_logit(self) -> Column:
        return np.asarray(self.candidates.own_logit, float)[:, None]

    @cached_property
    def ids(self) -> Int[np.ndarray, "T columns"]:
        own = self.own_id
        return np.hstack([self.candidates.tokens, own, own - 1, own + 1])

    @cached_property
    def own_id(self) -> Int[np.ndarray, "T 1"]:
        return np.array(self.output.tokens)[:, None]

    @cached_property
    def is_own(self) -> Flags:
        matches = self.ids == self.own_id
        return matches & (matches.cumsum(1) == 1)

    @cached_property
    def logits(self) -> Table:
        """Minus infinity in a column that is no single token."""
        own = np.where(self.is_own[:, -3:-2], self.own_logit, -np.inf)
        return np.hstack([self.ranked, own, np.full((len(own), 2), -np.inf)])

    @cached_property
    def highest_logits(self) -> Table:
        return np.hstack([self.logits[:, :-2], self.ranked[:, [-1, -1]]])

    @cached_property
    def masses(self) -> Table:
        return np.hstack([np.exp(self.logits[:, :-2] / self.temperature), self.candidates.rest])

    def mass(self, chosen: Flags) -> Column:
        return (self.masses * chosen).sum(1, keepdims=True)

    def kept(self, move: Column) -> Kept:
        """What the filters keep if no logit moves by more than `move` relative to another."""
        sure_ranks, possible_ranks = self._ranks_kept(move)
        if not self.is_filtered:
            return Kept(np.ones_like(self.is_own), np.ones_like(self.is_own), sure_ranks)
        first_doubtful = np.minimum(sure_ranks.sum(1, keepdims=True), sure_ranks.shape[1] - 1)
        last_possible = np.where(possible_ranks, self.ranked, 0).min(1, keepdims=True)
        return Kept(
            self.logits > np.take_along_axis(self.ranked, first_doubtful, 1) + move,
            (self.highest_logits + move >= last_possible) | possible_ranks[:, -1:],
            sure_ranks,
        )

    def _ranks_kept(self, move: Column) -> tuple[Bool[np.ndarray, "T K"], Bool[np.ndarray, "T K"]]:
        """Those that surely are, and that may be. Sorted logits move no further than others."""
        params, rules, ranked = self.output.params, self.output.rules, self.ranked
        ranks = np.broadcast_to(np.arange(ranked.shape[1]), ranked.shape)
        if not self.output.filters_stated:  # The server's own flags may have set any.
            return ranks == 0, ranks >= 0
        temperature = 1 if rules.filters_before_temperature else params.temperature
        in_top_k = (ranks < params.top_k) | (params.top_k <= 0)
        least = temperature * np.log(params.min_p) if params.min_p else -np.inf
        surely = in_top_k & (ranked - move >= least)
        maybe = in_top_k & (ranked + move >= least)
        if params.top_p < 1:
            masses = np.exp(ranked / temperature)
            smallest = largest = np.asarray(self.candidates.filter_total, float)[:, None]
            if params.top_k > 0 or (params.min_p and not rules.min_p_last):
                before_top_p = in_top_k if rules.min_p_last else surely
                smallest = (masses * before_top_p).sum(1, keepdims=True)
            if 0 < params.top_k < ranked.shape[1] and not rules.may_filter_jointly:
                with_ties = ranked + move >= ranked[:, params.top_k - 1, None]
                largest = (masses * with_ties).sum(1, keepdims=True)
            above = masses.cumsum(1) - masses
            odds, gain = params.top_p / (1 - params.top_p), factor(move, temperature)
            surely &= above * gain < (smallest - above) * odds
            maybe &= above <= (largest - above) * odds * gain
        return surely | (ranks == 0), maybe | (ranks == 0)


def factor(move: Column, temperature: float) -> Column:
    """By how much a move of the logits can multiply the odds of one token against another."""
    return np.exp(np.minimum(move / temperature, 100))
