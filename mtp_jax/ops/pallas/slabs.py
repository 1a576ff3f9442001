"""One step of a matmul: a slab of weights in any format, times a tile of tokens.

The tensor cores only ever see values that bfloat16 holds exactly. A scale that would spoil that
multiplies the float32 sum of its own inputs instead.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from mtp_jax.ops.pallas import e4m3, mosaic
from mtp_jax.ops.pallas.mosaic import PER_ROW, ROWS, Ref, by_row
from mtp_jax.ops.pallas.tensor_cores import STRIP, TensorCores
from mtp_jax.ops.pallas.weights import KernelWeight
from mtp_jax.quant.grouped import symmetric_zero

_TWICE_E2M1 = 0xC8643210 - 2**32  # Twice the size of each E2M1 value, in 4 bits, as an int32.


class Slab(NamedTuple):
    """The 64 rows from `top` onwards of one matrix in a stack."""

    stack: KernelWeight
    matrix: Array
    top: Array

    def column(self, ref: Ref, index: Array | int) -> Float32[Array, " 64"]:
        """Load an entry for each row. A slab that is beyond the matrix gets the last one's."""
        rows = pl.ds(jnp.minimum(self.top, ref.shape[1] - ROWS), ROWS)
        values = mosaic.load(ref.at[self.matrix, rows, index], PER_ROW)
        if ref.dtype == jnp.uint8:
            return values.astype(jnp.int32).astype(jnp.float32)
        return e4m3.as_float32(values)


def add_step(
    total: Float32[Array, "64 height"],
    slab: Slab,
    weight: Ref,
    terms: Sequence[Ref],
    first_input: Array,
    cores: TensorCores,
) -> Float32[Array, "64 height"]:
    """Add the product of one step's inputs. `weight` and `terms` hold them, in shared memory."""
    stack = slab.stack
    if stack.scales is None:
        left = cores.operand(weight, len(terms))
        return total + cores.product(left, terms, transposed=True)
    rows, group = stack.block
    step = terms[0].shape[1]
    strips = range(0, step, STRIP)

    def add_scaled(total: Array, product: Array, scale: Array) -> Array:
        scales = by_row(scale, total.shape) if scale.ndim else mosaic.filled(total.shape, scale)
        return mosaic.fma(product, scales, total, mosaic.TILE, cores.interpret)

    if stack.factors is not None:
        product = cores.widening_product(partial(_e2m1, slab, weight, first_input), strips, terms)
        return add_scaled(total, product, slab.column(stack.factors, 0))

    if jnp.issubdtype(stack.values.dtype, jnp.integer):
        for start in range(0, step, group):
            index = lax.div(first_input + start, group)
            own = range(start, min(start + group, step))
            own_strips = strips[start // STRIP : pl.cdiv(own.stop, STRIP)]
            scale = slab.column(stack.scales, index)
            zero = None if stack.zeros is None else slab.column(stack.zeros, index)
            product = cores.widening_product(
                partial(_integers, weight, zero, own), own_strips, terms
            )
            total = add_scaled(total, product, scale)
        return total

    across = lax.div(first_input, group)
    if rows == 1:
        scale = slab.column(stack.scales, across)
    else:
        down = jnp.minimum(lax.div(slab.top, rows), stack.scales.shape[1] - 1)
        scale = stack.scales[slab.matrix, down, across]
    return add_scaled(total, cores.widening_product(partial(_e4m3, weight), strips, terms), scale)


def _e4m3(weight: Ref, start: int) -> Float32[Array, "64 64"]:
    # Only the strip is really loaded. If all of the tile were loaded beforehand, the compiler would
    # also widen all of it before the first wgmma.
    return e4m3.as_float32(mosaic.load_tile(weight)[:, start : start + STRIP])


def _codes(weight: Ref, start: int) -> Int32[Array, "64 64"]:
    """With 4 bits a step is one run, whose first strip is in the low bits of its bytes."""
    if weight.dtype == jnp.int8:
        return mosaic.load_tile(weight)[:, start : start + STRIP].astype(jnp.int32) + 128
    both = mosaic.load_tile(weight).astype(jnp.int32)
    return (both >> 4 if start else both) & 15


def _integers(
    weight: Ref, zero: Float32[Array, " 64"] | None, group: range, start: int
) -> Float32[Array, "64 64"]:
    """A strip's codes less their zero. Inputs outside the `group` get no weight."""
    codes = _codes(weight, start).astype(jnp.float32)
    middle = symmetric_zero(8 if weight.dtype == jnp.int8 else 4)
    values = codes - (middle if zero is None else by_row(zero, codes.shape))
    if len(group) >= STRIP:
        return values
    inputs = start + mosaic.indices((ROWS, STRIP), 1)
    return jnp.where((group.start <= inputs) & (inputs < group.stop), values, 0.0)


def _e2m1(slab: Slab, weight: Ref, first_input: Array, start: int) -> Float32[Array, "64 64"]:
    """A strip's values times their E4M3 scales, which makes at most six significant bits."""
    codes = _codes(weight, start)
    twice = (_TWICE_E2M1 >> 4 * (codes & 7)) & 15
    values = jnp.where(codes >= 8, -twice, twice).astype(jnp.float32)
    _, group = slab.stack.block
    first = lax.div(first_input + start, group)
    scales = [slab.column(slab.stack.scales, first + at) * 0.5 for at in range(STRIP // group)]
    return values * jnp.concatenate([by_row(scale, (ROWS, group)) for scale in scales], axis=1)
