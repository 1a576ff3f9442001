"""A 4-bit copy of the output matrix, from which a CPU drafts with a quarter of the reading.

It only chooses drafts, so its errors can lower the acceptance rate but cannot change an output.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float32, Int32, Shaped, UInt8

from mtp_jax.ops.native.backend import is_bfloat16
from mtp_jax.quant.storage import unpack

GROUP = 64
_MIDDLE = 7.5  # Of the codes, which run from 0 to 15.
_SAMPLED_ROWS = 4096  # The mean is taken over about so many.


class RoughMatrix(struct.PyTreeNode):
    """A weight is its column's `mean` plus `scale (code - 7.5)`, with a scale for each group.

    The rows of a trained output matrix have much in common, and `mean` spares the codes that part.
    """

    # The first half of a group is in the low four bits, and the second half in the high four.
    codes: UInt8[Array, "vocab groups 32"]
    scales: Float32[Array, "vocab groups"]
    mean: Float32[Array, " H"]


def has_rough_copy(matrix: Any) -> bool:
    """Whether the kernel can take a matrix of this type and shape."""
    return is_bfloat16(matrix) and matrix.shape[1] % GROUP == 0


@jax.jit
def rough_copy(matrix: Shaped[Array, "vocab H"]) -> RoughMatrix:
    vocab = len(matrix)
    mean = unpack(matrix[:: -(-vocab // _SAMPLED_ROWS)]).astype(jnp.float32).mean(0)

    def one_row(row: Array) -> tuple[Array, Array]:
        groups = (unpack(row).astype(jnp.float32) - mean).reshape(-1, GROUP)
        scales = jnp.maximum(jnp.abs(groups).max(1), 1e-30) / _MIDDLE
        low, high = jnp.split(jnp.round(groups / scales[:, None] + _MIDDLE).astype(jnp.uint8), 2, 1)
        return low | high << 4, scales

    codes, scales = jax.lax.map(one_row, matrix, batch_size=256)
    return RoughMatrix(codes, scales, mean)


def rough_logits(
    x: Float32[Array, "T H"],
    counts: Int32[Array, " T"],
    matrix: Shaped[Array, "vocab H"],
    rough: RoughMatrix,
) -> Float32[Array, "T vocab"]:
    """Approximate the logits of each token's first `counts` ids, and give -inf for the rest.

    The largest 256 are then computed from `matrix` itself.
    """
    out = jax.ShapeDtypeStruct((len(x), len(matrix)), jnp.float32)
    call = jax.ffi.ffi_call("mtp_jax_rough_logits", out)
    return call(x, counts, matrix, rough.codes, rough.scales, rough.mean)
