"""The prefill program: blocks of prompts in, the first token of each finished prompt out."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.cached_pass import CachedPass
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.delta_chunk import DeltaBlocks, DeltaInputs
from mtp_jax.ops.logprobs import Scores
from mtp_jax.sampling.sample import sample


class PrefillBatch(struct.PyTreeNode):
    """Each block is of one prompt and starts at a multiple of 64 in it; a prompt's are in order."""

    tokens: Int32[Array, "N L"]
    slots: Int32[Array, " N"]
    tables: Int32[Array, "N M"]
    starts: Int32[Array, " N"]
    lengths: Int32[Array, " N"]  # 0 for the padding blocks, which come last.
    last: Bool[Array, " N"]  # The prompt ends here.
    snapshots: Int32[Array, " N"]  # The row that keeps the recurrent state after it, or scratch.


def prefill(
    setup: Setup, weights: Weights, state: State, batch: PrefillBatch
) -> tuple[State, tuple[Scores, Float32[Array, "N L H"]]]:
    """The new state, the token after each last block, and the hidden states."""
    model = assemble(setup.config, weights)
    tokens = batch.tokens.ravel()
    blocks = len(batch.slots)
    run = PrefillPass(setup, state, batch)
    hidden = model.hidden(tokens, run)
    latest, before = run.carry(state.slots.hidden, hidden)
    run.write_mtp_kv(model, tokens, before, hidden)

    held = state.slots
    ends = batch.starts + batch.lengths
    zeros = jnp.zeros(blocks, jnp.int32)
    logits = model.logits(latest[batch.slots, 0], run)
    rows = logits, batch.slots, ends, zeros[:, None], zeros, batch.last
    first = sample(held.sampler, *rows, kernels=setup.kernels)
    ready = jnp.where(batch.last, batch.slots, SCRATCH)
    state = run.state(
        drafter=_show_drafter(setup, weights, held.drafter, batch, run.by_row(hidden)),
        length=held.length.at[ready].set(ends),
        token=held.token.at[ready].set(first.token),
        hidden=latest,
        pending=held.pending.at[ready].set(0),
        sampler=held.sampler.counting(ready, first.token[:, None], batch.last[:, None]),
    )
    return state, (first, run.by_row(hidden))


def _show_drafter(
    setup: Setup, weights: Weights, held: Any, batch: PrefillBatch, hidden: Float32[Array, "N L H"]
) -> Any:
    """A block at a time, since one prompt may have several here."""
    if not jax.tree.leaves(held):
        return held

    def one_block(index: Array, held: Any) -> Any:
        slot = batch.slots[index, None]
        start = batch.starts[index, None]
        fresh = setup.drafting.fresh(setup.config, 1)
        own = jax.tree.map(lambda rows, new: jnp.where(start[0] > 0, rows[slot], new), held, fresh)
        seen = batch.tokens[index, None], hidden[index, None], start, batch.lengths[index, None]
        taught = setup.drafting.observe(weights, own, *seen)
        places = jnp.append(slot, batch.snapshots[index])
        return jax.tree.map(lambda rows, new: rows.at[places].set(new), held, taught)

    return lax.fori_loop(0, (batch.lengths > 0).sum(), one_block, held)


class PrefillPass(CachedPass):
    """A prompt's first block starts from zeros, so nothing of a slot's last occupant is read."""

    def __init__(self, setup: Setup, state: State, batch: PrefillBatch) -> None:
        super().__init__(
            setup, state, batch.slots, batch.tables, batch.starts, batch.lengths, BLOCK
        )
        self._snapshots = batch.snapshots

    def carry(
        self, tails: Float32[Array, "S n C"], x: Float32[Array, "T C"]
    ) -> tuple[Float32[Array, "S n C"], Float32[Array, "N n C"]]:
        """Keep each slot's last n values of `x`; also give the n that came before each block."""
        blocks = self.by_row(x)
        index = jnp.arange(len(self.slots))
        count = tails.shape[1]
        follows = (self.slots[:, None] == self.slots) & (
            self.starts[:, None] == self.starts + BLOCK
        )
        stored = tails[self.slots[:, None], jnp.arange(count)]
        before = jnp.where(
            follows.any(1)[:, None, None],
            blocks[follows.argmax(1), -count:],
            jnp.where(self.starts[:, None, None] > 0, stored, 0),
        )
        latest = self.lengths[:, None] + jnp.arange(count)
        tail = jnp.concatenate([before, blocks], axis=1)[index[:, None], latest]
        # Or XLA may leave the tails to the end, and hold every layer's `x` until then.
        tail, before = lax.optimization_barrier((tail, before))
        rows = jnp.stack([jnp.where(follows.any(0), SCRATCH, self.slots), self._snapshots])
        return tails.at[rows].set(tail), before

    def recent(
        self, layer: int, x: Float32[Array, "T C"], width: int
    ) -> list[Float32[Array, "T C"]]:
        self.conv[layer], history = self.carry(self.conv[layer], x)
        return self.lagged(history, x)

    def recur(self, layer: int, inputs: DeltaInputs) -> Float32[Array, "T Hv V"]:
        self.recurrent_state[layer], out = self.setup.kernels.delta_prefill(
            self.recurrent_state[layer],
            DeltaBlocks(self.slots, self.starts, self.lengths, self._snapshots),
            jax.tree.map(self.by_row, inputs),
            self.numerics,
        )
        return out.reshape(inputs.v.shape)
