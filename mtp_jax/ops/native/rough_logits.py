"""A 4-bit copy of the output matrix, from which a CPU drafts with a quarter of the reading.

It only chooses drafts, so its errors can lower the acceptance rate but cannot change an output.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import BFloat16, Float32, Int32, Shaped, UInt8

from mtp_jax.ops.native.backend import is_bfloat16

GROUP = 64
_MIDDLE = 7.5  # Of the codes, which run from 0 to 15.
_SAMPLED_ROWS = 4096  # The mean is taken over about so many.
_ROWS_AT_ONCE = 1024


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


def rough_shapes(matrix: Any) -> RoughMatrix:
    vocab, inputs = matrix.shape
    groups = vocab, inputs // GROUP
    shapes: list[Any] = [
        jax.ShapeDtypeStruct((*groups, GROUP // 2), jnp.uint8),
        jax.ShapeDtypeStruct(groups, jnp.float32),
        jax.ShapeDtypeStruct((inputs,), jnp.float32),
    ]
    return RoughMatrix(*shapes)


def rough_copy(matrix: Shaped[Array | np.ndarray, "vocab H"]) -> RoughMatrix:
    """The host cuts it up, since XLA would convert all of it to float32 before taking any rows."""
    rows = np.asarray(matrix).view(jnp.bfloat16)
    mean = rows[:: -(-len(rows) // _SAMPLED_ROWS)].astype(np.float32).mean(0)
    shapes = rough_shapes(matrix)
    copy = RoughMatrix(jnp.zeros_like(shapes.codes), jnp.zeros_like(shapes.scales), jnp.array(mean))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        copy = jax.block_until_ready(_with_rows(copy, some, start))
    return copy


@partial(jax.jit, donate_argnums=0)
def _with_rows(
    copy: RoughMatrix, rows: BFloat16[Array, "_rows H"], start: Int32[Array, ""]
) -> RoughMatrix:
    groups = (rows.astype(jnp.float32) - copy.mean).reshape(len(rows), -1, GROUP)
    scales = jnp.maximum(jnp.abs(groups).max(2), 1e-30) / _MIDDLE
    low, high = jnp.split(jnp.round(groups / scales[..., None] + _MIDDLE).astype(jnp.uint8), 2, 2)
    return copy.replace(
        codes=lax.dynamic_update_slice_in_dim(copy.codes, low | high << 4, start, 0),
        scales=lax.dynamic_update_slice_in_dim(copy.scales, scales, start, 0),
    )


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
