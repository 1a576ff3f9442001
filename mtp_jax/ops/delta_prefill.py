"""The reference for the DeltaNet in prefill. It goes token by token, as decode does."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_rule import DeltaInputs, apply_updates, run_tokens
from mtp_jax.ops.dense import tree_sum
from mtp_jax.quant import LayerIndex


class DeltaBlocks(struct.PyTreeNode):
    """Describes a prefill's blocks. Those of one prompt are in order, and empty ones come last."""

    slots: Int32[Array, " N"]
    starts: Int32[Array, " N"]  # The position of the block in its prompt.
    lengths: Int32[Array, " N"]
    snapshots: Int32[Array, " N"]  # A row that gets a copy of the state after the block, or 0.

    def masked(self, inputs: DeltaInputs) -> DeltaInputs:
        """Zero the padding tokens' inputs, so that they leave the recurrent state unchanged."""
        live = jnp.arange(BLOCK) < self.lengths[:, None]
        return jax.tree.map(
            lambda x: jnp.where(jnp.expand_dims(live, range(2, x.ndim)), x, 0), inputs
        )


def delta_prefill(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    history: Float32[Array, "N history C"],
    gates: DeltaGates,
    x: Projections,
    scan: Callable[[Array, LayerIndex, DeltaBlocks, DeltaInputs], tuple[Array, Array]],
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    """Return the state after the blocks, and the outputs. `scan` is a backend's `delta_scan`."""
    return scan(recurrent_state, layer, blocks, gates.inputs(history, x, tree_sum))


def delta_scan(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    """Run each block in turn on its slot's state. A prompt's first block starts from zeros."""

    def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        recurrent_state, out = carry
        block = jax.tree.map(lambda x: x[index], inputs)
        slot = blocks.slots[index]
        length = blocks.lengths[index]
        state = jnp.where(blocks.starts[index] > 0, recurrent_state[slot, layer.value], 0)
        state, updates, read = run_tokens(state, block, length)
        decay = jnp.exp(block.log_decay)
        state = apply_updates(state, decay, block.k, updates, length - 1, length)
        rows = jnp.stack([slot, blocks.snapshots[index]])
        return recurrent_state.at[rows, layer.value].set(state), out.at[index].set(read)

    # The outputs overwrite the values, because XLA would allocate every layer's zeros at once.
    return lax.fori_loop(0, (blocks.lengths > 0).sum(), one_block, (recurrent_state, inputs.v))
