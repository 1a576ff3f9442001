"""Holding bfloat16 arrays as 16-bit integers.

To index a bfloat16 array, XLA's CPU backend first converts all of it to float32. Large arrays that
are indexed (stacks of layers or experts, and KV pools) are therefore held as their bit patterns, in
uint16, and only the slice that is read is viewed as floats.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Shaped

_ALIGNMENT = 64  # Bytes. JAX's CPU backend adopts an array so aligned without copying it.


def stored_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of an indexed array that holds floats of `dtype`."""
    return np.dtype(np.uint16 if np.dtype(dtype) == jnp.bfloat16 else dtype)


def float_dtype(stored: DTypeLike) -> np.dtype:
    """The floats that an array of dtype `stored` holds. This is the inverse of `stored_dtype`."""
    if np.dtype(stored) == np.uint16:
        return np.dtype(jnp.bfloat16)
    if not jnp.issubdtype(stored, jnp.floating):
        raise TypeError(
            f"a bare {np.dtype(stored)} array has no meaning as floats; "
            "quantised values must be held in a QuantizedWeight"
        )
    return np.dtype(stored)


def bfloat16_values(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Round to bfloat16 and stay in float32. XLA may skip a plain cast that is later undone."""
    return lax.reduce_precision(x, 8, 7)


def pack(x: Float[Array, "*shape"], stored: np.dtype) -> Shaped[Array, "*shape"]:
    """Round `x` so that it can be written into an array of dtype `stored`."""
    return lax.bitcast_convert_type(x.astype(float_dtype(stored)), stored)


def unpack(x: Shaped[Array | np.ndarray, "*shape"]) -> Float[Array, "*shape"]:
    """View a stored array, or a slice of one, as the floats that it holds."""
    dtype = float_dtype(x.dtype)
    return jnp.asarray(x) if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def indexable(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """View an array in the dtype in which it is cheap to index."""
    return lax.bitcast_convert_type(x, stored_dtype(x.dtype))


def size_in_bytes(tree: Any) -> int:
    """The total size of a pytree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def aligned_empty(like: jax.ShapeDtypeStruct) -> np.ndarray:
    size = like.size * like.dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(like.dtype).reshape(like.shape)
