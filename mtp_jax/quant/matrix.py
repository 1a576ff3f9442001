"""Operations on a device's weight that work for every format."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Float32, Int32

from mtp_jax.quant.base import Matrix, QuantizedWeight
from mtp_jax.quant.layered import Layered, one_layer
from mtp_jax.quant.storage import indexable, pack, unpack


def dequantize(weight: Matrix) -> Float[Array, "..."]:
    """The weight as floats: float32 if it is quantised, and otherwise its own dtype."""
    own = one_layer(weight)
    if isinstance(own, QuantizedWeight):
        return own.dequantize()
    return unpack(own)


def select_experts(stack: Matrix, experts: Int32[Array, "..."]) -> Matrix:
    """One expert's matrix, or a smaller stack, in the same format."""
    if isinstance(stack, Layered):
        return jax.tree.map(lambda array: array[stack.index.value, experts], stack.stack)
    return jax.tree.map(lambda array: array[experts], stack)


def leading_rows(weight: Matrix, count: int) -> Matrix:
    """At least the first `count` rows, in the same format."""
    own = one_layer(weight)
    if isinstance(own, QuantizedWeight):
        return own.leading_rows(count)
    return indexable(own)[:count]


def gather_rows(weight: Matrix, rows: Int32[Array, "*T"]) -> Float32[Array, "*T n"]:
    """The given rows as floats. The rest of the weight is not converted."""
    own = one_layer(weight)
    if isinstance(own, QuantizedWeight):
        return own.gather_rows(rows)
    return unpack(indexable(own)[rows]).astype(jnp.float32)


def randomized(
    like: jax.ShapeDtypeStruct | QuantizedWeight,
    normal: Float32[Array, " period"],
    spread: Float32[Array, ""],
    tile: Callable[[Array], Array],
) -> Matrix:
    """A random weight with the shapes and dtypes of `like`; see `QuantizedWeight.randomized`."""
    if isinstance(like, QuantizedWeight):
        return like.randomized(normal, spread, tile)
    return tile(pack(normal * spread, like.dtype))
