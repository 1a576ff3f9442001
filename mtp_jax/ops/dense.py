"""Sums, matmuls and look-ups whose result for a row does not depend on how many rows there are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import BFloat16, Bool, Float, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.storage import Fp8Weight, Matrix, pack, stored_dtype, unpack

# XLA's CPU backend sums in another order for a matmul with fewer rows or outputs than these.
_MIN_ROWS = 2
_MIN_OUTPUTS = 64
# Left alone, XLA fuses a whole sum into one GPU thread, which is slow to compile and to run.
_FUSED_LEVELS = 4


def no_fma(product: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """A product that is about to be added to something, made to round first.

    Otherwise the compiler fuses the multiplication into the addition wherever the two land in one
    kernel, and where they land depends on the batch. The minimum changes no finite value.
    """
    return jnp.minimum(product, jnp.finfo(jnp.float32).max)


def tree_sum(x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows 1"]:
    """The sum of each row, by halving: a reduction would leave the order to the compiler."""
    width = x.shape[-1]
    spare = (1 << (width - 1).bit_length()) - width
    x = jnp.pad(no_fma(x), [(0, 0)] * (x.ndim - 1) + [(0, spare)])
    for level in range(1, x.shape[-1].bit_length()):
        x = jnp.add(*jnp.split(x, 2, axis=-1))
        if level % _FUSED_LEVELS == 0:
            x = lax.optimization_barrier(x)
    return x


def bfloat16_terms(x: Float32[Array, "*shape"], count: int) -> BFloat16[Array, "count *shape"]:
    """Terms that add up to `x`, largest first. Three hold all of its bits."""
    terms = []
    for _ in range(count - 1):
        x = no_fma(x)
        terms.append(lax.reduce_precision(x, 8, 7))
        x -= terms[-1]
    return jnp.stack([*terms, x]).astype(jnp.bfloat16)


def linear(
    x: Float32[Array, "T n"], weight: Matrix, numerics: Numerics, outputs: int | None = None
) -> Float32[Array, "T m"]:
    """`x @ weight.T`, accumulated in float32; or its first `outputs`, reading only their rows.

    Against a narrower weight `x` is rounded to bfloat16 or, to be exact, split into three terms of
    it. That costs far less than widening the weight.
    """
    if outputs:
        return linear(x, leading_rows(x, weight, outputs), numerics)[:, :outputs]
    if not isinstance(weight, Fp8Weight):
        weight = unpack(weight)
        if weight.dtype == jnp.float32:
            return _product(x, weight)
    terms = bfloat16_terms(x, 3 if numerics.exact else 1).reshape(-1, x.shape[1])
    out = (
        _scaled_product(terms, weight) if isinstance(weight, Fp8Weight) else _product(terms, weight)
    )
    if not numerics.exact:
        return out
    high, middle, low = jnp.split(out, 3)
    return high + (middle + low)


class Gated(NamedTuple):
    """The first half of an MLP, which gives `silu(x @ gate.T) * (x @ up.T)`."""

    gate: Matrix
    up: Matrix


def project(
    x: Float32[Array, "T n"], weight: Matrix | Gated, linear: Callable[[Array, Matrix], Array]
) -> Float32[Array, "T m"]:
    if isinstance(weight, Gated):
        return jax.nn.silu(linear(x, weight.gate)) * linear(x, weight.up)
    return linear(x, weight)


def linears(
    x: Float32[Array, "T n"],
    weights: Sequence[Matrix | Gated],
    numerics: Numerics,
    linear: Callable[..., Array] = linear,
) -> list[Float32[Array, "parts T m"]]:
    """For each weight, parts that add up to its product. Only matmuls may read a gated one's."""
    return [project(x, weight, partial(linear, numerics=numerics))[None] for weight in weights]


def shortlist_linear(
    x: Float32[Array, "T n"],
    weight: Matrix,
    whole: Bool[Array, ""],
    numerics: Numerics,
    outputs: int,
    linear: Callable[..., Array] = linear,
) -> Float32[Array, "T m"]:
    """`x @ weight.T`. Unless it is wanted `whole`, all but the first `outputs` may be anything."""

    def first() -> Array:
        return jnp.pad(
            linear(x, weight, numerics, outputs), ((0, 0), (0, weight.shape[0] - outputs))
        )

    return lax.cond(whole, lambda: linear(x, weight, numerics), first)


def leading_rows(x: Array, weight: Matrix, count: int) -> Matrix:
    """At least `count` of them. Tied to `x`, the slice cannot be hoisted out of a loop."""
    _, weight = lax.optimization_barrier((x, weight))
    if isinstance(weight, Fp8Weight):
        blocks = -(-count // weight.block[0])
        return Fp8Weight(weight.values[: blocks * weight.block[0]], weight.scales[:blocks])
    return pack(weight, stored_dtype(weight.dtype))[:count]


def _scaled_product(x: BFloat16[Array, "T n"], weight: Fp8Weight) -> Float32[Array, "T m"]:
    """One column of blocks at a time. bfloat16 holds every FP8 value, so nothing is lost."""
    height, width = weight.block

    def add_column(index: Array, so_far: Array) -> Array:
        inputs, values = (
            lax.dynamic_slice_in_dim(y, index * width, width, 1) for y in (x, weight.values)
        )
        term = _product(inputs, unpack(values).astype(jnp.bfloat16))
        return so_far + no_fma(term * jnp.repeat(weight.scales[:, index], height))

    zeros = jnp.zeros((len(x), weight.shape[0]), jnp.float32)
    return lax.fori_loop(0, weight.scales.shape[1], add_column, zeros)


def _product(x: Float[Array, "T n"], weight: Float[Array, "m n"]) -> Float32[Array, "T m"]:
    rows = len(x)
    outputs = len(weight)
    product = lax.dot_general(
        _at_least(x, _MIN_ROWS),
        _at_least(weight, _MIN_OUTPUTS),
        (((1,), (1,)), ((), ())),
        precision="highest" if weight.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    return product[:rows, :outputs]


def _at_least(x: Float[Array, "rows n"], rows: int) -> Float[Array, "padded n"]:
    return jnp.pad(x, ((0, rows - len(x)), (0, 0))) if len(x) < rows else x


def look_up(table: Matrix, tokens: Int32[Array, "*T"]) -> Float32[Array, "*T H"]:
    """Rows of the table, read in its stored type so that the rest of it is not converted."""
    # Tied to the tokens, the view cannot be hoisted out of a loop, where it would be a whole copy.
    table, tokens = lax.optimization_barrier((table, tokens))
    if isinstance(table, Fp8Weight):
        scales = jnp.repeat(table.scales[tokens // table.block[0]], table.block[1], axis=-1)
        return unpack(table.values[tokens]).astype(jnp.float32) * scales
    return unpack(pack(table, stored_dtype(table.dtype))[tokens]).astype(jnp.float32)
