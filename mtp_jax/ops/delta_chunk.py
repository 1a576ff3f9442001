"""The reference for the gated delta rule in prefill, one block at a time (arXiv 2412.06464).

For each token and head, with a recurrent state S of shape [V, K] and a log-decay g, the rule is

    S <- exp(g) S;   u = beta (v - S k);   S <- S + u k^T;   o = S q

Each update u depends on the earlier ones only through a triangular system of equations, so a whole
block needs one matrix inverse and a few matmuls.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import no_fma

_einsum = partial(jnp.einsum, precision="highest")


class DeltaInputs(struct.PyTreeNode):
    """Each token's inputs to the rule. Value head j uses key head j // (Hv / Hk)."""

    q: Float32[Array, "*tokens Hk K"]
    k: Float32[Array, "*tokens Hk K"]
    v: Float32[Array, "*tokens Hv V"]
    log_decay: Float32[Array, "*tokens Hv"]
    beta: Float32[Array, "*tokens Hv"]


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
    recurrent_state: Float32[Array, "S Hv V K"],
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
    numerics: Numerics,
) -> tuple[Float32[Array, "S Hv V K"], Float32[Array, "N L Hv V"]]:
    """Run each block in turn on its slot's state. A prompt's first block starts from zeros."""
    inputs = blocks.masked(inputs)
    shape = recurrent_state.shape

    def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        recurrent_state, out = carry
        slot = blocks.slots[index]
        state = jnp.where(blocks.starts[index] > 0, recurrent_state[slot].reshape(shape[1:]), 0)
        state, result = delta_chunk(state, jax.tree.map(lambda x: x[index], inputs))
        rows = jnp.stack([slot, blocks.snapshots[index]])
        return recurrent_state.at[rows].set(state.ravel()), out.at[index].set(result)

    # Unless the state is flat, XLA on a GPU transposes that of every slot to suit the matmuls.
    flat = recurrent_state.reshape(len(recurrent_state), -1)
    # The outputs overwrite the values, because XLA would allocate every layer's zeros at once.
    initial = flat, inputs.v
    recurrent_state, out = lax.fori_loop(0, (blocks.lengths > 0).sum(), one_block, initial)
    return recurrent_state.reshape(shape), out


def delta_chunk(
    state: Float32[Array, "Hv V K"], block: DeltaInputs
) -> tuple[Float32[Array, "Hv V K"], Float32[Array, "L Hv V"]]:
    """Return the recurrent state after one block, and the block's outputs."""
    length, heads = block.beta.shape
    q, k, v = (
        jnp.repeat(x.swapaxes(0, 1), heads // x.shape[1], axis=0)
        for x in (block.q, block.k, block.v)
    )
    beta = block.beta.T[..., None]
    causal = jnp.tri(length, dtype=bool)
    log_decay_sum = _einsum("ij,jh->hi", causal.astype(jnp.float32), block.log_decay)[..., None]
    decay_between = jnp.exp(
        jnp.where(causal, log_decay_sum - log_decay_sum.swapaxes(1, 2), -jnp.inf)
    )
    decay_from_start = jnp.exp(log_decay_sum)
    decay_to_end = jnp.exp(log_decay_sum[:, -1:] - log_decay_sum)

    inverse = _unit_lower_inverse(beta * decay_between * _einsum("hik,hjk->hij", k, k))
    errors = beta * (v - no_fma(decay_from_start * _einsum("hik,hvk->hiv", k, state)))
    updates = _einsum("hij,hjv->hiv", inverse, errors)
    out = no_fma(decay_from_start * _einsum("hik,hvk->hiv", q, state))
    out += _einsum("hij,hjv->hiv", decay_between * _einsum("hik,hjk->hij", q, k), updates)
    written = _einsum("hiv,hik->hvk", updates, decay_to_end * k)
    state = no_fma(decay_from_start[:, -1:] * state) + written
    return state, out.swapaxes(0, 1)


@jax.custom_jvp
def _unit_lower_inverse(matrix: Float32[Array, "Hv L L"]) -> Float32[Array, "Hv L L"]:
    """Invert the identity plus the part of `matrix` below its diagonal.

    Each round merges the inverses of two diagonal blocks into that of a block twice their size.
    JAX's own solver cannot be used: on a CPU it deadlocks once every thread of the pool is in one.
    """
    row, column = np.indices(matrix.shape[1:])
    rounds = (len(row) - 1).bit_length()
    # Each round's mask selects the lower left corner of every block that the round makes.
    first, *later = ((row > column) & ((row ^ column) >> bit == 1) for bit in range(rounds))

    def merge(inverse: Array, corners: Array) -> tuple[Array, None]:
        across = _einsum("hij,hjk->hik", inverse, jnp.where(corners, matrix, 0))
        return inverse - _einsum("hij,hjk->hik", across, inverse), None

    two_by_two = jnp.where(first, -matrix, row == column)
    inverse, _ = lax.scan(merge, two_by_two, jnp.stack(later))
    return inverse


@_unit_lower_inverse.defjvp
def _inverse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_einsum("hij,hjk,hkl->hil", inverse, jnp.tril(tangents[0], -1), inverse)
