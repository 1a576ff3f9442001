"""Storage for large bfloat16 arrays that are read or written a slice at a time.

XLA's CPU backend converts the whole of a bfloat16 array to float32 in order to index it. So expert
stacks and KV pools are kept as uint16, and only a slice is ever seen as bfloat16.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Shaped


def stored_dtype(dtype: DTypeLike) -> np.dtype:
    """The type in which values of `dtype` are kept."""
    return np.dtype(np.uint16 if dtype == jnp.bfloat16 else dtype)


def pack(x: Float[Array, "*shape"], stored: DTypeLike) -> Shaped[Array, "*shape"]:
    """Round `x` for an array of type `stored`."""
    if stored == jnp.uint16:
        return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)
    return x.astype(stored)


def unpack(x: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The values that a slice of a stored array holds."""
    return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x
