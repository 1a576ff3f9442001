"""The prefill program: blocks of prompts in, the first token of each finished prompt out."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.cached_pass import CachedPass
from mtp_jax.engine.limits import SCRATCH
from mtp_jax.engine.logprobs import Scores
from mtp_jax.engine.sampling import sample
from mtp_jax.engine.state import Setup, State
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops import BLOCK
from mtp_jax.ops.delta_chunk import DeltaInputs, delta_chunk


class PrefillBatch(struct.PyTreeNode):
    """Each block is of one prompt and starts at a multiple of 64 in it; a prompt's are in order."""

    tokens: Int32[Array, "N L"]
    slots: Int32[Array, " N"]
    tables: Int32[Array, "N M"]
    starts: Int32[Array, " N"]
    lengths: Int32[Array, " N"]  # 0 for the padding blocks, which come last.
    last: Bool[Array, " N"]  # The prompt ends here.


def prefill(
    setup: Setup, weights: Weights, state: State, batch: PrefillBatch
) -> tuple[State, tuple[Scores, Float32[Array, "N L H"]]]:
    """The new state, the token after each last block, and the hidden states."""
    model, tokens, blocks = assemble(setup.config, weights), batch.tokens.ravel(), len(batch.slots)
    run = _PrefillPass(setup, state, batch.slots, batch.tables, batch.starts, batch.lengths, BLOCK)
    hidden = model.hidden(tokens, run)
    latest, before = run.carry(state.slots.hidden, hidden)
    run.teach_head(model, tokens, before, hidden)

    held, ends, zeros = state.slots, batch.starts + batch.lengths, jnp.zeros(blocks, jnp.int32)
    logits = model.logits(latest[batch.slots, 0], run)
    first = sample(held.sampler, logits, batch.slots, ends, zeros[:, None], zeros, batch.last)
    ready = jnp.where(batch.last, batch.slots, SCRATCH)
    state = run.state(
        length=held.length.at[ready].set(ends),
        token=held.token.at[ready].set(first.token),
        hidden=latest,
        pending=held.pending.at[ready].set(0),
        sampler=held.sampler.counting(ready, first.token[:, None], batch.last[:, None]),
    )
    return state, (first, run.by_row(hidden))


class _PrefillPass(CachedPass):
    """A prompt's first block starts from zeros, so nothing of a slot's last occupant is read."""

    expert_tile, query_group = 32, BLOCK

    def carry(
        self, tails: Float32[Array, "S n C"], x: Float32[Array, "T C"]
    ) -> tuple[Float32[Array, "S n C"], Float32[Array, "N n C"]]:
        """Keep each slot's last n values of `x`; also give the n that came before each block."""

        def one_block(tails: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            slot, start, length, values = block
            before = jnp.where(start > 0, tails[slot], 0)
            tail = lax.dynamic_slice_in_dim(jnp.concatenate([before, values]), length, len(before))
            return tails.at[slot].set(tail), before

        return lax.scan(one_block, tails, (self.slots, self.starts, self.lengths, self.by_row(x)))

    def recent(
        self, layer: int, x: Float32[Array, "T C"], width: int
    ) -> list[Float32[Array, "T C"]]:
        self.conv[layer], history = self.carry(self.conv[layer], x)
        return self.lagged(history, x)

    def recur(self, layer: int, inputs: DeltaInputs) -> Float32[Array, "T Hv V"]:
        blocks = jax.tree.map(self.by_row, inputs)

        def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            memory, out = carry
            slot = self.slots[index]
            # A token whose inputs are all zero leaves the memory as it is.
            block = jax.tree.map(lambda x: jnp.where(self.live[index], x[index].T, 0).T, blocks)
            held, result = delta_chunk(jnp.where(self.starts[index] > 0, memory[slot], 0), block)
            return memory.at[slot].set(held), out.at[index].set(result)

        start = self.memory[layer], jnp.zeros_like(blocks.v)
        self.memory[layer], out = lax.fori_loop(0, (self.lengths > 0).sum(), one_block, start)
        return out.reshape(inputs.v.shape)
