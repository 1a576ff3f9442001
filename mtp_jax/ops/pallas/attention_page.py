"""One step of the attention kernel: a tile of queries attends to one page."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mtp_jax.limits import BLOCK
from mtp_jax.ops.attention import MASKED, Span
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import e4m3, mosaic, tensor_cores
from mtp_jax.ops.pallas.attention_softmax import VALUE_STRIP, Softmax, scaled
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, by_row
from mtp_jax.ops.pallas.tensor_cores import Mma, TensorCores

_KEY_STRIP_BYTES = 128  # Of a key, loaded at once, if the keys or the queries go through registers.


class Queries(NamedTuple):
    """A tile of queries, and the positions that they may see."""

    values: Ref  # [64, D]
    top: Array  # The tile's first row among the row's queries.
    group: int  # The queries of one token.
    first: int
    start: Array
    end: Array
    span: Span


def add_page(
    softmax: Softmax, queries: Queries, page_start: Array, k: Ref, v: Ref, cores: TensorCores
) -> Softmax:
    """Take one page into the online softmax."""
    q, top, group, first, start, end, span = queries
    terms = tensor_cores.EXACT_TERMS if q.dtype == jnp.float32 else 1
    is_fp8 = k.dtype == jnp.float8_e4m3fn
    key_strip = min(_KEY_STRIP_BYTES // k.dtype.itemsize, k.shape[1])
    shape = ROWS, BLOCK

    def usable(values: Array) -> Array:
        """A zero weight would not hide a NaN in an unwritten value, or in that of a later token."""
        positions = page_start + mosaic.indices(shape, 0)
        keep = (first <= positions) & (positions < end)
        keep &= (positions <= start) | (jnp.abs(values) < jnp.inf)
        return jnp.where(keep, values, 0.0)

    def zero_unusable(index: Array, _: None) -> None:
        strip = pl.ds(index * VALUE_STRIP, VALUE_STRIP)
        v[:, strip] = usable(mosaic.load_tile(v.at[:, strip]).astype(jnp.float32)).astype(v.dtype)

    def value_terms(index: int) -> list[Any]:
        if is_fp8:
            strip = mosaic.load_tile(v)[:, index * VALUE_STRIP : (index + 1) * VALUE_STRIP]
            return [usable(e4m3.as_float32(strip)).astype(jnp.bfloat16)]
        return cores.operand(v.at[:, pl.ds(index * VALUE_STRIP, VALUE_STRIP)], terms)

    def add_key_strip(index: Array, scores: Array) -> Array:
        keys = k.at[:, pl.ds(index * key_strip, key_strip)]
        size = min(key_strip, VALUE_STRIP)  # The terms of more would not fit in the registers.
        for at in range(0, key_strip, size):
            left = cores.operand(q.at[:, pl.ds(index * key_strip + at, size)], terms)
            if is_fp8:
                widened = e4m3.as_float32(mosaic.load_tile(keys)[:, at : at + size])
                right = [widened.astype(jnp.bfloat16)]
            else:
                right = cores.operand(keys, terms)
            scores += cores.product(left, right, transposed=True)
        return scores

    if not is_fp8:
        has_unusable = (page_start < first) | (page_start + BLOCK > start + 1)
        pl.when(has_unusable)(lambda: lax.fori_loop(0, len(softmax.numerator), zero_unusable, None))
    if is_fp8 or terms > 1 or isinstance(cores, Mma):
        scores = lax.fori_loop(0, k.shape[1] // key_strip, add_key_strip, mosaic.filled(shape, 0))
    else:
        scores = cores.product([q], [k], transposed=True)
    positions = page_start + mosaic.indices(shape, 1)
    query = top + mosaic.indices(shape, 0)
    visible = (first <= positions) & (positions < end)
    # This is the causal mask. Row `query` belongs to position `start + query // group`.
    visible &= jnp.maximum(positions - (start + span.ahead), 0) * group <= query
    if span.behind is not None:
        visible &= query < (positions - start + (span.behind + 1)) * group
    scores = jnp.where(visible, scores, MASKED)

    maximum = jnp.maximum(softmax.maximum, scores.max(1))
    weights = no_fma(jnp.exp(scores - by_row(maximum, shape)))  # `exp` ends in a product.
    rescale = jnp.exp(softmax.maximum - maximum)
    denominator = scaled(softmax.denominator, rescale) + weights.sum(1)
    weight_terms = tensor_cores.split(weights, terms)
    numerator = []
    for index, so_far in enumerate(softmax.numerator):
        added = cores.product(weight_terms, value_terms(index), transposed=False)
        numerator.append(scaled(so_far, rescale) + added)
    return Softmax(maximum, denominator, numerator)
