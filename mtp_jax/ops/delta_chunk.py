"""The gated delta rule a block at a time (arXiv 2412.06464). `delta_rule` states the rule.

Each update depends on the earlier ones only through a triangular system of equations, so a whole
block needs one matrix inverse and a few matmuls. That rounds differently from going token by token,
so only training and the `xla_gpu` backend use it.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.ops.delta_gates import DeltaInputs
from mtp_jax.ops.dense import no_fma

_einsum = partial(jnp.einsum, precision="highest")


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
