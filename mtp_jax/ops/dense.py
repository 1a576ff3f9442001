"""Sums, matmuls and look-ups whose result for a row does not depend on how many rows there are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import BFloat16, Bool, Float, Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.quant import Matrix, QuantizedWeight, fp8, matrix, one_layer
from mtp_jax.quant.panels import Halves, PanelWeight
from mtp_jax.quant.storage import bfloat16_values, unpack

# XLA's CPU backend sums in another order for a matmul with fewer rows or outputs than these.
_MIN_ROWS = 2
_MIN_OUTPUTS = 64
# Left alone, XLA fuses a whole sum into one GPU thread, which is slow to compile and to run.
_FUSED_LEVELS = 4


def no_fma(product: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Make a product round to float32 before it is added to anything.

    Otherwise the compiler emits a fused multiply-add wherever the two operations land in one
    kernel, and where they land depends on the batch. Taking the minimum changes no finite value.
    """
    return jnp.minimum(product, jnp.finfo(jnp.float32).max)


def tree_sum(x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows 1"]:
    """Sum each row by repeatedly adding its halves. `jnp.sum` would leave the order to XLA."""
    width = x.shape[-1]
    padding = (1 << (width - 1).bit_length()) - width
    x = jnp.pad(no_fma(x), [(0, 0)] * (x.ndim - 1) + [(0, padding)])
    for level in range(1, x.shape[-1].bit_length()):
        left, right = jnp.split(x, 2, axis=-1)
        x = left + right
        if level % _FUSED_LEVELS == 0:
            x = lax.optimization_barrier(x)
    return x


def bfloat16_terms(x: Float32[Array, "*shape"], count: int) -> BFloat16[Array, "terms *shape"]:
    """Split `x` into `count` bfloat16 terms that add up to it, largest first.

    One term is `x` rounded to bfloat16, and three terms hold every bit of it.
    """
    terms = []
    for _ in range(count - 1):
        x = no_fma(x)
        terms.append(bfloat16_values(x))
        x -= terms[-1]
    return jnp.stack([*terms, x]).astype(jnp.bfloat16)


def linear(
    x: Float32[Array, "T n"], weight: Matrix, numerics: Numerics, outputs: int | None = None
) -> Float32[Array, "T m"]:
    """`x @ weight.T`, accumulated in float32. With `outputs`, only so many rows are read.

    Unless the weight is float32, `x` is rounded to bfloat16, or with `numerics.exact` is split into
    three bfloat16 terms. That costs far less than converting the weight to float32.
    """
    if outputs:
        return linear(x, leading_rows(x, weight, outputs), numerics)[:, :outputs]
    own = one_layer(weight)
    if isinstance(own, fp8.Fp8Weight):
        return _by_terms(x, numerics, partial(_fp8_product, weight=own))
    if isinstance(own, QuantizedWeight):
        return _dequantized_linear(x, own, numerics)
    values = unpack(own)
    if values.dtype == jnp.float32:
        return _product(x, values)
    return _by_terms(x, numerics, partial(_product, weight=values))


class Gated(NamedTuple):
    """The first half of an MLP, which gives `silu(x @ gate.T) * (x @ up.T)`."""

    gate: Matrix
    up: Matrix


def project(
    x: Float32[Array, "T n"], weight: Matrix | Gated, linear: Callable[[Array, Matrix], Array]
) -> Float32[Array, "T m"]:
    """Apply a matrix, or a gated pair of matrices, using `linear` for each matmul."""
    if isinstance(weight, Gated):
        return jax.nn.silu(linear(x, weight.gate)) * linear(x, weight.up)
    return linear(x, weight)


def linears(
    x: Float32[Array, "T n"],
    weights: Sequence[Matrix | Gated],
    numerics: Numerics,
    linear: Callable[..., Array] = linear,
) -> list[Float32[Array, "_splits T _m"]]:
    """Several projections of one input. Each result is given as split-K partial sums.

    This backend never splits a sum. Others may round a gated result as a matmul rounds its input,
    so only a matmul may read such a result.
    """
    return [project(x, weight, partial(linear, numerics=numerics))[None] for weight in weights]


def shortlist_linear(
    x: Float32[Array, "T n"],
    weight: Matrix,
    whole: Bool[Array, ""],
    numerics: Numerics,
    outputs: int,
    linear: Callable[..., Array] = linear,
) -> Float32[Array, "T m"]:
    """`x @ weight.T`. Unless `whole` is true, only the first `outputs` columns are meaningful."""

    def all_columns() -> Array:
        return linear(x, weight, numerics)

    def first_columns() -> Array:
        first = linear(x, weight, numerics, outputs)
        return jnp.pad(first, ((0, 0), (0, weight.shape[0] - outputs)))

    return lax.cond(whole, all_columns, first_columns)


def leading_rows(x: Array, weight: Matrix, count: int) -> Matrix:
    """At least the first `count` rows of a weight that is about to be multiplied by `x`."""
    # The barrier ties the slice to `x`, so that XLA cannot hoist it out of a loop as a copy.
    _, weight = lax.optimization_barrier((x, weight))
    return matrix.leading_rows(weight, count)


def look_up(table: Matrix, tokens: Int32[Array, "*T"]) -> Float32[Array, "*T H"]:
    """The rows of an embedding table, or of the output matrix, for the given tokens."""
    # The barrier keeps XLA from hoisting a view of the table out of a loop as a whole copy.
    table, tokens = lax.optimization_barrier((table, tokens))
    return matrix.gather_rows(table, tokens)


def _by_terms(
    x: Float32[Array, "T n"], numerics: Numerics, product: Callable[[Array], Array]
) -> Float32[Array, "T m"]:
    """Apply `product` to the bfloat16 terms of `x`, and add the results from the smallest up."""
    # In a caller's own program, XLA may skip a plain cast that a matmul then undoes.
    terms = bfloat16_terms(x, 3) if numerics.exact else bfloat16_terms(bfloat16_values(x), 1)
    out = product(terms.reshape(-1, x.shape[1]))
    if not numerics.exact:
        return out
    high, middle, low = jnp.split(out, 3)
    return high + (middle + low)


def _dequantized_linear(
    x: Float32[Array, "T n"], weight: QuantizedWeight, numerics: Numerics
) -> Float32[Array, "T m"]:
    """The slow path for any format: dequantise the whole matrix, and multiply in float32."""
    # The first barrier keeps XLA from dequantising weights early and holding them all at once.
    # The second keeps it from fusing that work into the matmul for some batch sizes only.
    x, weight = lax.optimization_barrier((x, weight))
    values = lax.optimization_barrier(weight.dequantize())
    # The kernel for panels rounds `x` far less than bfloat16 would.
    if not numerics.exact and not isinstance(weight, PanelWeight | Halves):
        x = bfloat16_values(x)
    return _product(x, values)


def _fp8_product(x: BFloat16[Array, "T n"], weight: fp8.Fp8Weight) -> Float32[Array, "T m"]:
    """Multiply by one column of blocks at a time. bfloat16 holds every FP8 value exactly."""
    height, width = weight.block

    def add_column(column: Array, total: Array) -> Array:
        inputs = lax.dynamic_slice_in_dim(x, column * width, width, 1)
        values = lax.dynamic_slice_in_dim(weight.values, column * width, width, 1)
        term = _product(inputs, fp8.as_floats(values).astype(jnp.bfloat16))
        return total + no_fma(term * jnp.repeat(weight.scales[:, column], height))

    zeros = jnp.zeros((len(x), weight.shape[0]), jnp.float32)
    return lax.fori_loop(0, weight.scales.shape[1], add_column, zeros)


def _product(x: Float[Array, "T n"], weight: Float[Array, "m n"]) -> Float32[Array, "T m"]:
    product = lax.dot_general(
        _pad_rows(x, _MIN_ROWS),
        _pad_rows(weight, _MIN_OUTPUTS),
        (((1,), (1,)), ((), ())),
        precision="highest" if weight.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    return product[: len(x), : len(weight)]


def _pad_rows(x: Float[Array, "rows n"], at_least: int) -> Float[Array, "padded n"]:
    return jnp.pad(x, ((0, at_least - len(x)), (0, 0))) if len(x) < at_least else x
