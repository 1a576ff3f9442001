"""How large arrays are kept.

XLA's CPU backend converts the whole of a bfloat16 or FP8 array to float32 in order to index it. So
expert stacks, KV pools and FP8 values are kept as unsigned integers, and only a slice is ever seen
as floats.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Shaped, UInt8

_STORED: dict[np.dtype, np.dtype] = {
    np.dtype(jnp.bfloat16): np.dtype(np.uint16),
    np.dtype(jnp.float8_e4m3fn): np.dtype(np.uint8),
}
_MEANT = {stored: meant for meant, stored in _STORED.items()}


class Fp8Weight(struct.PyTreeNode):
    """FP8 values, each to be multiplied by the scale of its block. The blocks tile them exactly."""

    values: UInt8[Array, "*E m n"]
    scales: Float32[Array, "*E down across"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def block(self) -> tuple[int, int]:
        return self.shape[-2] // self.scales.shape[-2], self.shape[-1] // self.scales.shape[-1]


Matrix = Array | Fp8Weight
"""Weights as [outputs, inputs], or a stack of such."""


def stored_dtype(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are kept."""
    return _STORED.get(np.dtype(dtype), np.dtype(dtype))


def pack(x: Float[Array, "*shape"], stored: np.dtype) -> Shaped[Array, "*shape"]:
    """Round `x` for an array of type `stored`."""
    return lax.bitcast_convert_type(x.astype(_MEANT.get(stored, stored)), stored)


def unpack(x: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The values that a slice of a stored array holds."""
    return lax.bitcast_convert_type(x, _MEANT[x.dtype]) if x.dtype in _MEANT else x


def pick(stack: Matrix, index: Array) -> Matrix:
    return jax.tree.map(lambda array: array[index], stack)


def dequantize(weight: Matrix) -> Float[Array, "*E m n"]:
    """The weight as plain floats."""
    if not isinstance(weight, Fp8Weight):
        return unpack(weight)
    *stack, down, across = weight.scales.shape
    height, width = weight.block
    blocks = unpack(weight.values).astype(jnp.float32).reshape(*stack, down, height, across, width)
    return (blocks * weight.scales[..., None, :, None]).reshape(weight.shape)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
