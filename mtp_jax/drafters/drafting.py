"""The engine's side of a drafter. It calls the drafter, and checks whatever comes back."""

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
"""The key under which the drafter's parameters are kept among the weights."""
ROUGH_OUTPUT = "rough_output"
"""The key of a `RoughMatrix` of the output matrix, if the built-in drafter has one."""


class Chain(NamedTuple):
    """What one depth of drafting hands to the next."""

    token: Int32[Array, " B"]
    hidden: Float32[Array, "B H"]
    state: Any


@dataclass(frozen=True, eq=False)
class Drafting:
    """A drafter as part of a program's static setup.

    It is hashed by identity, so the drafter itself need not be hashable.
    """

    drafter: Drafter

    @staticmethod
    def of(drafter: Drafter | None) -> "Drafting":
        """Wrap a copy of `drafter`, since a later change to it would reach only some programs."""
        if drafter is None or type(drafter) is MtpDrafter:
            return HEAD
        return Drafting(copy(drafter))

    @staticmethod
    @cache
    def shortlist(size: int) -> "Drafting":
        return Drafting(ShortlistDrafter(size))

    @property
    def is_head(self) -> bool:
        """Whether it is a built-in drafter that uses the MTP head. Those agree on every device."""
        return type(self.drafter) in (MtpDrafter, ShortlistDrafter)

    @property
    def params(self) -> dict[str, Any]:
        """The drafter's parameters, as entries to add to the weights."""
        params = self.drafter.params
        try:
            jax.eval_shape(lambda x: x, params)
        except TypeError as error:
            raise InputError(f"the drafter's params must be a pytree of arrays: {error}") from None
        return {PARAMS: params} if jax.tree.leaves(params) else {}

    def fresh(self, config: ModelConfig, rows: int) -> Any:
        """The drafter's initial state, repeated for this many rows."""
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
        """Show the drafter the first `count` tokens of each row, and return its new state."""
        if not jax.tree.leaves(state):
            return state
        # The barrier keeps XLA from fusing the drafter's arithmetic into the model's.
        hidden = lax.optimization_barrier(hidden)
        read = jnp.arange(tokens.shape[1]) < count[:, None]
        seen = Observed(tokens * read, jnp.where(read[..., None], hidden, 0), start, count)
        new_state = self.drafter.observe(weights.get(PARAMS), state, seen)
        return _checked_like(state, new_state, "state")

    def draft(
        self, weights: dict[str, Any], chain: Chain, context: DraftContext, vocab: int
    ) -> tuple[Array, Chain]:
        """Return the drafter's guess, and the chain for the next depth.

        The guess is ids within the vocabulary, or float32 logits. The caller sets `chain.token`.
        """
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
        if draft.hidden is not None:
            chain = chain._replace(hidden=_checked_like(chain.hidden, draft.hidden, "hidden"))
        if draft.state is not None:
            chain = chain._replace(state=_checked_like(chain.state, draft.state, "state"))
        if guess.ndim == 2:
            return guess.astype(jnp.float32), chain
        return as_ids(guess, vocab), chain


HEAD = Drafting(MtpDrafter())


def as_ids(values: Any, vocab: int) -> Int32[Array, "*shape"]:
    """Force whatever a drafter gave into token ids that are safe to index with."""
    return jnp.asarray(values).astype(jnp.int32).clip(0, vocab - 1)


def _checked_like(old: Any, new: Any, name: str) -> Any:
    """Return `new` in the dtypes of `old`, whose shapes it must have."""
    before = jax.tree.map(jnp.shape, old)
    after = jax.tree.map(jnp.shape, new)
    if before != after:
        raise InputError(f"a drafter's {name} must keep its shape, {before}, and not be {after}")
    return jax.tree.map(lambda was, now: jnp.asarray(now, was.dtype), old, new)
