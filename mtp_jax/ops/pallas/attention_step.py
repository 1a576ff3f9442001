"""Attention for the windows of a decode or the blocks of a prefill, as three kernels.

1. `prepare` applies the QK norm and RoPE, stacks the queries into tiles, and writes the keys and
   values to their pages. Its grid is (row, token of the row, query head or KV head).
2. `attention`, in the module of that name, runs split-KV attention.
3. `join` folds the KV splits and applies the output gate. Its grid is (row, token, query head,
   part). For many rows `attention` has folded them already, and has left a single split.

In the first and the last a program has one head of one token, so its sums involve no other token.
Nothing is written for a token beyond its row's length, to the pages or to the result.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops import attention as reference
from mtp_jax.ops.attention import FP8_BITS, Pages, saturated, to_cache
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import e4m3, mosaic
from mtp_jax.ops.pallas.attention import KvSplits, paged_attention, split_kv_attention
from mtp_jax.ops.pallas.attention_softmax import NO_SCORE, Softmax, fold, normalised
from mtp_jax.ops.pallas.attention_work import page_count
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import PER_COLUMN, ROWS, THREADS, Ref, load_strided, plgpu
from mtp_jax.quant import Layered, LayerIndex
from mtp_jax.quant.storage import unpack

_COLUMN_GROUP = 8  # The length of a vector in the layout `PER_COLUMN` must be a multiple of this.
_SPLITS_AT_ONCE = 8  # For one sequence, `join` loads so many splits before it waits for any.


@jit("first", "numerics", "interpret")
def attention_step(
    pages: Pages,
    layer: LayerIndex,
    gates: AttentionGates,
    x: Heads,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    *,
    interpret: bool,
) -> tuple[Pages, Float32[Array, "T Hq D"]]:
    if x.k.shape[2] % THREADS or gates.turns.shape[2] % _COLUMN_GROUP:  # No layout fits the head.
        attend = partial(paged_attention, interpret=interpret)
        return reference.attention_step(
            pages, layer, gates, x, tables, starts, lengths, first, numerics, attend
        )
    group = x.q.shape[1] // x.k.shape[1]
    folded = len(x.q) // len(starts) >= BLOCK
    pages, q = _prepare(pages, layer, gates, x, tables, starts, lengths, numerics, interpret)
    splits = split_kv_attention(
        q, group, pages, layer, tables, starts, lengths, first, numerics, folded, interpret
    )
    return pages, _join(splits, x, gates.kv_scales, starts, lengths, not numerics.exact, interpret)


def _prepare(
    pages: Pages,
    layer: LayerIndex,
    gates: AttentionGates,
    x: Heads,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    numerics: Numerics,
    interpret: bool,
) -> tuple[Pages, Float[Array, "rows G padded D"]]:
    tokens, heads, _ = x.q.shape
    kv_heads, width = x.k.shape[1:]
    window = tokens // len(starts)
    group = heads // kv_heads
    pairs = gates.turns.shape[2]
    grid = {"row": len(starts), "offset": window, "head": heads + kv_heads}

    def prepare(
        pages: Pages, layer: LayerIndex, gates: AttentionGates, x: Heads, *rest: Ref
    ) -> None:
        tables, starts, lengths, stacked_q = rest
        row, offset, head = map(lax.axis_index, grid)
        token = row * window + offset
        live = offset < lengths[row]

        def norm_and_rotate(y: Ref, weight: Any) -> Array:
            def run(normed: Ref) -> Array:
                if weight is None:
                    normed[...] = load_strided(y)
                else:
                    gain = 1 + unpack(load_strided(mosaic.layer_of(weight))).astype(jnp.float32)
                    normed[...] = mosaic.rms_norm(load_strided(y), gain, gates.eps)
                a = mosaic.load(normed.at[:pairs], PER_COLUMN)
                b = mosaic.load(normed.at[pairs : 2 * pairs], PER_COLUMN)
                cos = mosaic.load(gates.turns.at[token, 0], PER_COLUMN)
                sin = mosaic.load(gates.turns.at[token, 1], PER_COLUMN)
                normed[:pairs] = no_fma(a * cos) - no_fma(b * sin)
                normed[pairs : 2 * pairs] = no_fma(b * cos) + no_fma(a * sin)
                return load_strided(normed)

            return pl.run_scoped(run, plgpu.SMEM((width,), jnp.float32))

        @pl.when(live & (head < heads))
        def _() -> None:
            q = norm_and_rotate(x.q.at[token, head, :width], gates.q_weight) * width**-0.5
            if gates.kv_scales is not None:
                q *= mosaic.layer_of(gates.kv_scales)[0]
            place = row, lax.div(head, group), offset * group + lax.rem(head, group)
            stacked_q[place] = q.astype(stacked_q.dtype)

        @pl.when(live & (head >= heads))
        def _() -> None:
            kv_head = head - heads
            position = starts[row] + offset
            page = tables[row, lax.div(position, BLOCK)]
            place = page, layer.value, kv_head, lax.rem(position, BLOCK)
            k = norm_and_rotate(x.k.at[token, kv_head], gates.k_weight)
            v = load_strided(x.v.at[token, kv_head])
            # `attention` may zero a value that is not finite, so the key passes the fault on.
            k = jnp.where(jnp.abs(v) < jnp.inf, k, jnp.nan)
            if gates.kv_scales is not None:
                k *= 1 / mosaic.layer_of(gates.kv_scales)[0]
                v *= 1 / mosaic.layer_of(gates.kv_scales)[1]
            for pool, entry in (pages.keys, k), (pages.values, v):
                if pool.dtype == FP8_BITS:
                    pool[place] = e4m3.rounded_bits(saturated(entry))
                else:
                    pool[place] = to_cache(entry, pool.dtype)

    q_weight, k_weight = (
        None if weight is None else Layered.of(weight)
        for weight in (gates.q_weight, gates.k_weight)
    )
    gates = gates.replace(q_weight=q_weight, k_weight=k_weight)
    shape = len(starts), kv_heads, pl.cdiv(window * group, ROWS) * ROWS, width
    output = mosaic.floats(*shape, narrow=not numerics.exact)
    in_place = jax.tree.map(jax.new_ref, pages)
    kernel = mosaic.launch(prepare, output, grid, interpret=interpret)
    q = kernel(in_place, layer, gates, x, tables, starts, lengths)
    return jax.tree.map(jax.freeze, in_place), q


def _join(
    splits: KvSplits,
    x: Heads,
    kv_scales: Layered | None,
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    narrow: bool,
    interpret: bool,
) -> Float32[Array, "T Hq D"]:
    tokens, heads, _ = x.q.shape
    results, kv_heads, _, width = splits.numerators.shape
    rows = len(starts)
    at_once = min(results, _SPLITS_AT_ONCE) if rows == 1 else 1
    window = tokens // rows
    group = heads // kv_heads
    columns = THREADS if rows == 1 else width  # One sequence has too few heads to fill the card.
    grid = {"row": rows, "offset": window, "head": heads, "part": width // columns}

    def join(splits: KvSplits, q_and_gate: Ref, kv_scales: Layered | None, *rest: Ref) -> None:
        starts, lengths, out = rest
        row, offset, head, part = map(lax.axis_index, grid)
        own = pl.ds(part * columns, columns)
        token = row * window + offset
        length = lengths[row]

        if splits.work is None:
            first = row
            count = jnp.minimum(page_count(starts[row], length), results // rows)
        else:
            first = splits.work.first_results[row]
            count = splits.work.result_counts[row]

        def load_split(split: Array) -> Softmax:
            """One past the last is given no weight."""
            result = first + jnp.minimum(split, count - 1)
            place = result, lax.div(head, group), offset * group + lax.rem(head, group)
            maximum = jnp.where(split < count, splits.maxima[place], NO_SCORE)
            numerator = load_strided(splits.numerators.at[*place, own])
            return Softmax(maximum, splits.denominators[place], [numerator])

        def add_splits(turn: Array, total: Softmax) -> Softmax:
            return reduce(fold, [load_split(turn * at_once + at) for at in range(at_once)], total)

        @pl.when(offset < length)
        def _() -> None:
            turns = lax.div(count + at_once - 1, at_once)
            if q_and_gate is None:
                gate = mosaic.filled((columns,), 1, mosaic.strided(columns))
            else:
                after_query = pl.ds(width + own.start, columns)
                gate = mosaic.sigmoid(load_strided(q_and_gate.at[token, head, after_query]))
            if kv_scales is not None:
                gate *= mosaic.layer_of(kv_scales)[1]
            empty = Softmax(jnp.float32(NO_SCORE), jnp.float32(0), [jnp.zeros_like(gate)])
            _, denominator, (numerator,) = lax.fori_loop(0, turns, add_splits, empty)
            out[token, head, own] = (normalised(numerator, denominator) * gate).astype(out.dtype)

    output = mosaic.floats(tokens, heads, width, narrow=narrow)
    kernel = mosaic.launch(join, output, grid, interpret=interpret)
    q_and_gate = x.q if x.has_gate else None
    return kernel(splits, q_and_gate, kv_scales, starts, lengths).astype(jnp.float32)
