"""Running a drafter: its state follows each request, and nothing else of it is trusted."""

from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed
from mtp_jax.drafters.mtp import MtpDrafter
from mtp_jax.drafters.shortlist import ShortlistDrafter
from mtp_jax.errors import InputError

PARAMS = "drafter"
"""Its parameters' key among the weights."""


class Chain(NamedTuple):
    """What one depth of drafting hands to the next."""

    token: Int32[Array, " B"]
    hidden: Float32[Array, "B H"]
    state: Any


@dataclass(frozen=True, eq=False)
class Drafting:
    """It keys programs by its identity, so a drafter need not be hashable."""

    drafter: Drafter

    @staticmethod
    def of(drafter: Drafter | None) -> "Drafting":
        """It takes a copy, or a later change to the drafter would reach only some programs."""
        return HEAD if drafter is None or type(drafter) is MtpDrafter else Drafting(copy(drafter))

    @staticmethod
    @cache
    def shortlist(size: int) -> "Drafting":
        return Drafting(ShortlistDrafter(size))

    @property
    def is_head(self) -> bool:
        """Then it is ours, and guesses alike on every device."""
        return type(self.drafter) in (MtpDrafter, ShortlistDrafter)

    @property
    def params(self) -> dict[str, Any]:
        """To join the weights."""
        try:
            jax.eval_shape(lambda x: x, params := self.drafter.params)
        except TypeError as error:
            raise InputError(f"the drafter's params must be a pytree of arrays: {error}") from None
        return {PARAMS: params} if jax.tree.leaves(params) else {}

    def fresh(self, config: ModelConfig, rows: int) -> Any:
        state = self.drafter.initial_state(config.vocab_size, config.hidden_size)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *jnp.shape(x))), state)

    def observe(
        self,
        weights: dict[str, Any],
        state: Any,
        tokens: Int32[Array, "B W"],
        hidden: Float32[Array, "B W H"],
        start: Int32[Array, " B"],
        count: Int32[Array, " B"],
    ) -> Any:
        if not jax.tree.leaves(state):
            return state
        # Behind the barrier, nothing that it does can be fused into the model's arithmetic.
        hidden = lax.optimization_barrier(hidden)
        read = jnp.arange(tokens.shape[1]) < count[:, None]
        seen = Observed(tokens * read, jnp.where(read[..., None], hidden, 0), start, count)
        return _like(state, self.drafter.observe(weights.get(PARAMS), state, seen), "state")

    def draft(
        self, weights: dict[str, Any], chain: Chain, context: DraftContext, vocab: int
    ) -> tuple[Array, Chain]:
        """Ids within the vocabulary, or else float32 logits; and the chain, less its next token."""
        draft = self.drafter.draft(weights.get(PARAMS), chain.state, context)
        rows = len(chain.token)
        if not isinstance(draft, Draft):
            raise InputError(f"a drafter's draft must return a Draft, not {type(draft).__name__}")
        guess = jnp.asarray(draft.guess)
        if guess.shape not in ((rows,), (rows, vocab)):
            raise InputError(
                f"a drafter's guess must be ids of shape {(rows,)} or logits of shape "
                f"{(rows, vocab)}, not {guess.shape}"
            )
        for name in ("hidden", "state"):
            if (new := getattr(draft, name)) is not None:
                chain = chain._replace(**{name: _like(getattr(chain, name), new, name)})
        return guess.astype(jnp.float32) if guess.ndim == 2 else as_ids(guess, vocab), chain


HEAD = Drafting(MtpDrafter())


def as_ids(values: Any, vocab: int) -> Int32[Array, "*shape"]:
    return jnp.asarray(values).astype(jnp.int32).clip(0, vocab - 1)


def _like(old: Any, new: Any, name: str) -> Any:
    before, after = (jax.tree.map(jnp.shape, tree) for tree in (old, new))
    if before != after:
        raise InputError(f"a drafter's {name} must keep its shape, {before}, and not be {after}")
    return jax.tree.map(lambda was, now: jnp.asarray(now, was.dtype), old, new)
