"""The instruction mma, for operands in layouts that Mosaic will not convert to the ones it needs.

Each thread holds the same elements in both, and in the same order, so only their names change.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxtyping import BFloat16, Float32

from mtp_jax.ops.dense import tree_sum
from mtp_jax.ops.pallas.mosaic import TILE, plgpu, tiled

LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16)
RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16)
RESULT = plgpu.Layout.MMA_ACC(jnp.bfloat16)
UNPAIRED_RIGHT = tiled((16, 8), (8, 8), (2, 1), warps=(plgpu.Replicated(4),), lanes=(-3, -4))
"""`RIGHT` pairs the entries of two rows, which can be loaded together only if they have 16 bits."""


def add_product(
    total: Float32[Array, "64 n"],
    left: BFloat16[Array, "64 k"],
    right: BFloat16[Array, "k n"],
    right_layout: Any,
    interpret: bool,
) -> Float32[Array, "64 n"]:
    """Compute `total + left @ right`. `left` is in the layout `TILE`, and `total` in `RESULT`."""
    if interpret:  # It has no mma. Like the instruction, this adds in one order for every entry.
        products = left.astype(jnp.float32)[:, None] * right.astype(jnp.float32).T
        return total + tree_sum(products)[..., 0]
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=RESULT)

    @plgpu.inline_mgpu(arg_types=(RESULT, TILE, right_layout), return_type=result)
    def multiply(_: Any, total: Any, left: Any, right: Any) -> Any:
        return mgpu.mma(total, _renamed(left, LEFT), _renamed(right, RIGHT))

    return multiply(total, left, right)


def _renamed(array: Any, layout: Any) -> Any:
    new = layout.to_mgpu()
    registers = array.registers
    if array.layout.vector_length == 1:
        pairs = [mgpu.utils.vector_concat(list(pair)) for pair in registers.reshape(-1, 2)]
        registers = np.array(pairs, object)
    registers = registers.reshape(new.registers_shape(array.shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=new, _is_signed=None)
