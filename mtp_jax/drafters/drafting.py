"""The engine's side of a drafter. It calls the drafter, and checks whatever comes back."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.auto import AUTO, CHOICES, Drafts, block_choices
from mtp_jax.drafters.block import BlockDrafter
from mtp_jax.drafters.dflash.drafter import DFlashDrafter
from mtp_jax.drafters.dflash.files import DFlashSource, initial_params, param_shapes
from mtp_jax.drafters.interface import Draft, DraftContext, Drafter, Observed
from mtp_jax.drafters.mtp import MtpDrafter
from mtp_jax.drafters.shortlist import ShortlistDrafter
from mtp_jax.errors import InputError, require_int
from mtp_jax.limits import MAX_BLOCK_DRAFTS, MAX_DRAFTS
from mtp_jax.utils.json_fields import require_list

PARAMS = "drafter"
"""The key under which the drafter's parameters are kept among the weights."""
ROUGH_OUTPUT = "rough_output"
"""The key of a `RoughMatrix` of the output matrix, if the built-in drafter has one."""


class DraftCarry(NamedTuple):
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
    source: DFlashSource | None = None  # If it is set, `drafter.params` holds only shapes.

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

    @staticmethod
    def dflash(source: DFlashSource, target: ModelConfig, dtype: str) -> "Drafting":
        """This reads only the drafter's config."""
        config = source.config(target)
        return Drafting(DFlashDrafter(config, param_shapes(config, dtype)), source)

    @property
    def block_drafter(self) -> BlockDrafter | None:
        return self.drafter if isinstance(self.drafter, BlockDrafter) else None

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The target model's layers whose output the drafter reads."""
        return tuple(self.block_drafter.target_layer_ids) if self.block_drafter else ()

    @property
    def room(self) -> int:
        """The number of drafts for which the state and the page tables have room."""
        return max(self.block_drafter.max_drafts, MAX_DRAFTS) if self.block_drafter else MAX_DRAFTS

    def choices(self, drafts: Drafts) -> tuple[int, ...]:
        """Every k that an engine with this setting may run."""
        if drafts != AUTO:
            return (int(drafts),)
        return block_choices(self.block_drafter.max_drafts) if self.block_drafter else CHOICES

    def require_fits(self, config: ModelConfig, drafts: Drafts) -> None:
        """Check what a block drafter declares."""
        if not (drafter := self.block_drafter):
            return
        most = require_int("the drafter's max_drafts", drafter.max_drafts, 1, MAX_BLOCK_DRAFTS)
        if drafts != AUTO and drafts > most:
            raise InputError(f"the drafter makes at most {most} drafts, not {drafts}")
        for layer_id in drafter.target_layer_ids:
            require_int(
                "each of the drafter's target_layer_ids", layer_id, 0, config.num_layers - 1
            )
        if drafter.cache_shape is not None:
            sizes = require_list("the drafter's cache_shape", drafter.cache_shape)
            if len([require_int("each size in cache_shape", size, 1) for size in sizes]) != 3:
                raise InputError("the drafter's cache_shape must be its layers, heads and width")

    def param_loader(self, *, random: bool) -> Callable[[Callable[[Any], Any]], dict[str, Any]]:
        """Check the parameters now. The result loads them, given a way to put an array in place."""
        drafter = self.drafter
        if not (self.source and isinstance(drafter, DFlashDrafter)):
            params = self.params
            return lambda put: put(params)
        if random:
            arrays = initial_params(drafter.config, seed=0)
        else:
            tensors = self.source.tensors(drafter.config)
            arrays = ((name, tensor.whole()) for name, tensor in tensors.items())
        shapes = drafter.params
        return lambda put: {PARAMS: {name: put(x.astype(shapes[name].dtype)) for name, x in arrays}}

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
        layers: Float32[Array, "B W read H"],
    ) -> Any:
        """Show the drafter the first `count` tokens of each row, and return its new state."""
        if not jax.tree.leaves(state):
            return state
        # The barrier keeps XLA from fusing the drafter's arithmetic into the model's.
        hidden = lax.optimization_barrier(hidden)
        read = jnp.arange(tokens.shape[1]) < count[:, None]
        seen = Observed(tokens * read, jnp.where(read[..., None], hidden, 0), start, count)
        if self.block_drafter:
            seen = replace(seen, layers=jnp.where(read[..., None, None], layers, 0))
        new_state = self.drafter.observe(weights.get(PARAMS), state, seen)
        return _checked_like(state, new_state, "state")

    def draft(
        self, weights: dict[str, Any], carry: DraftCarry, context: DraftContext, vocab: int
    ) -> tuple[Array, DraftCarry]:
        """Return the drafter's guess, and the carry for the next depth.

        The guess is ids within the vocabulary, or float32 logits. The caller sets `carry.token`.
        """
        draft = self.drafter.draft(weights.get(PARAMS), carry.state, context)
        rows = len(carry.token)
        if not isinstance(draft, Draft):
            raise InputError(f"a drafter's draft must return a Draft, not {type(draft).__name__}")
        guess = jnp.asarray(draft.guess)
        if guess.shape not in ((rows,), (rows, vocab)):
            raise InputError(
                f"a drafter's guess must be ids of shape {(rows,)} or logits of shape "
                f"{(rows, vocab)}, not {guess.shape}"
            )
        if draft.hidden is not None:
            carry = carry._replace(hidden=_checked_like(carry.hidden, draft.hidden, "hidden"))
        if draft.state is not None:
            carry = carry._replace(state=_checked_like(carry.state, draft.state, "state"))
        if guess.ndim == 2:
            return guess.astype(jnp.float32), carry
        return as_ids(guess, vocab), carry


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
