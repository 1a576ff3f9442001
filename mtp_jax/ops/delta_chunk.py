"""The gated delta rule, a block of tokens at a time (arXiv 2412.06464).

Token by token and per head, with a memory S of shape [V, K], the rule is

    S <- exp(g) S;   u = beta (v - S k);   S <- S + u k^T;   o = S q

Each u depends on the earlier ones only through a triangular system, so a block needs one inverse
and a few matmuls.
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
    """What each token brings to the rule. Value head j uses key head j // (Hv / Hk)."""

    q: Float32[Array, "*tokens Hk K"]
    k: Float32[Array, "*tokens Hk K"]
    v: Float32[Array, "*tokens Hv V"]
    log_decay: Float32[Array, "*tokens Hv"]
    beta: Float32[Array, "*tokens Hv"]


class DeltaBlocks(struct.PyTreeNode):
    """Where each block of a prefill belongs. A prompt's are in order, and empty ones come last."""

    slots: Int32[Array, " N"]
    starts: Int32[Array, " N"]
    lengths: Int32[Array, " N"]
    snapshots: Int32[Array, " N"]  # Another row for the memory after the block, or scratch: 0.

    def masked(self, inputs: DeltaInputs) -> DeltaInputs:
        """Zero for the padding: a token whose inputs are all zero leaves the memory as it is."""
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
    """Each block in turn, on its slot's memory. A prompt's first block starts from zeros."""
    inputs = blocks.masked(inputs)
    shape = recurrent_state.shape

    def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        recurrent_state, out = carry
        slot = blocks.slots[index]
        held = jnp.where(blocks.starts[index] > 0, recurrent_state[slot].reshape(shape[1:]), 0)
        held, result = delta_chunk(held, jax.tree.map(lambda x: x[index], inputs))
        rows = jnp.stack([slot, blocks.snapshots[index]])
        return recurrent_state.at[rows].set(held.ravel()), out.at[index].set(result)

    # Flat, or on a GPU XLA would transpose every slot's memory to suit the matmuls.
    flat = recurrent_state.reshape(len(recurrent_state), -1)
    # The outputs start from the values: XLA would make every layer's zeros at once.
    start = flat, inputs.v
    recurrent_state, out = lax.fori_loop(0, (blocks.lengths > 0).sum(), one_block, start)
    return recurrent_state.reshape(shape), out


def delta_chunk(
    recurrent_state: Float32[Array, "Hv V K"], block: DeltaInputs
) -> tuple[Float32[Array, "Hv V K"], Float32[Array, "L Hv V"]]:
    """The memory after a block, and the block's outputs."""
    length, heads = block.beta.shape
    q, k, v = (
        jnp.repeat(x.swapaxes(0, 1), heads // x.shape[1], axis=0)
        for x in (block.q, block.k, block.v)
    )
    beta = block.beta.T[..., None]
    causal = jnp.tri(length, dtype=bool)
    tree_sum = _einsum("ij,jh->hi", causal.astype(jnp.float32), block.log_decay)[..., None]
    between = jnp.exp(jnp.where(causal, tree_sum - tree_sum.swapaxes(1, 2), -jnp.inf))
    since_start = jnp.exp(tree_sum)
    until_end = jnp.exp(tree_sum[:, -1:] - tree_sum)

    unmix = _unit_lower_inverse(beta * between * _einsum("hik,hjk->hij", k, k))
    errors = beta * (v - no_fma(since_start * _einsum("hik,hvk->hiv", k, recurrent_state)))
    updates = _einsum("hij,hjv->hiv", unmix, errors)
    out = no_fma(since_start * _einsum("hik,hvk->hiv", q, recurrent_state))
    out += _einsum("hij,hjv->hiv", between * _einsum("hik,hjk->hij", q, k), updates)
    written = _einsum("hiv,hik->hvk", updates, until_end * k)
    recurrent_state = no_fma(since_start[:, -1:] * recurrent_state) + written
    return recurrent_state, out.swapaxes(0, 1)


@jax.custom_jvp
def _unit_lower_inverse(matrix: Float32[Array, "Hv L L"]) -> Float32[Array, "Hv L L"]:
    """The inverse of the identity plus the part of `matrix` below its diagonal.

    Each round joins the inverses of diagonal blocks into those of blocks twice the size. JAX's own
    solver is no option: on a CPU it deadlocks once every thread of the pool is inside one.
    """
    row, column = np.indices(matrix.shape[1:])
    rounds = (len(row) - 1).bit_length()
    first, *later = ((row > column) & ((row ^ column) >> bit == 1) for bit in range(rounds))

    def join(inverse: Array, corners: Array) -> tuple[Array, None]:
        across = _einsum("hij,hjk->hik", inverse, jnp.where(corners, matrix, 0))
        return inverse - _einsum("hij,hjk->hik", across, inverse), None

    return lax.scan(join, jnp.where(first, -matrix, row == column), jnp.stack(later))[0]


@_unit_lower_inverse.defjvp
def _inverse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -_einsum("hij,hjk,hkl->hil", inverse, jnp.tril(tangents[0], -1), inverse)
