"""Sums, matmuls and look-ups whose result for a row does not depend on how many rows there are."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from mtp_jax.ops.storage import pack, stored_dtype, unpack

# XLA's CPU backend sums in another order for a matmul with fewer rows or outputs than these.
_MIN_ROWS, _MIN_OUTPUTS = 2, 64


def rounded(product: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """A product that is about to be added to something, made to round first.

    Otherwise the compiler fuses the multiplication into the addition wherever the two land in one
    kernel, and where they land depends on the batch. The minimum changes no finite value.
    """
    return jnp.minimum(product, jnp.finfo(jnp.float32).max)


def total(x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows 1"]:
    """The sum of each row, by halving: a reduction would leave the order to the compiler."""
    width = x.shape[-1]
    spare = (1 << (width - 1).bit_length()) - width
    x = jnp.pad(rounded(x), [(0, 0)] * (x.ndim - 1) + [(0, spare)])
    while x.shape[-1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=-1))
    return x


def linear(
    x: Float32[Array, "T n"], weight: Float[Array, "m n"], exact: bool
) -> Float32[Array, "T m"]:
    """`x @ weight.T`, accumulated in float32.

    Against a bfloat16 weight `x` is rounded to bfloat16 or, to be `exact`, split into three
    bfloat16 terms that add up to it. That costs far less than widening the weight.
    """
    if exact and weight.dtype == jnp.bfloat16:
        x = rounded(x)
        high = lax.reduce_precision(x, 8, 7)
        middle = lax.reduce_precision(x - high, 8, 7)
        terms = jnp.concatenate([high, middle, x - high - middle])
        high, middle, low = jnp.split(linear(terms, weight, exact=False), 3)
        return high + (middle + low)
    rows, outputs = len(x), len(weight)
    product = lax.dot_general(
        _at_least(x.astype(weight.dtype), _MIN_ROWS),
        _at_least(weight, _MIN_OUTPUTS),
        (((1,), (1,)), ((), ())),
        precision="highest" if weight.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    return product[:rows, :outputs]


def _at_least(x: Float[Array, "rows n"], rows: int) -> Float[Array, "padded n"]:
    return jnp.pad(x, ((0, rows - len(x)), (0, 0))) if len(x) < rows else x


def look_up(table: Float[Array, "vocab H"], tokens: Int32[Array, " T"]) -> Float32[Array, "T H"]:
    """Rows of the table, read in its stored type so that the rest of it is not converted."""
    # Tied to the tokens, the view cannot be hoisted out of a loop, where it would be a whole copy.
    table, tokens = lax.optimization_barrier((table, tokens))
    return unpack(pack(table, stored_dtype(table.dtype))[tokens]).astype(jnp.float32)
