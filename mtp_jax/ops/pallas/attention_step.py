"""A decode step of gated attention, as three kernels.

1. `prepare` applies the QK norm and RoPE, stacks the queries into tiles, and writes the keys and
   values to their pages. Its grid is (row, token of the window, query head or KV head).
2. `attention`, in the module of that name, runs split-KV attention.
3. `join` merges the KV splits and applies the output gate. Its grid is (row, token, query head).

In the first and the last a program has one head of one token, so its sums involve no other token.
The splits are merged in order of their index, and one that a token cannot see adds exactly zero.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops import attention as reference
from mtp_jax.ops.attention import MASKED, Pages
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.attention import (
    PAGES_PER_TURN,
    KvSplits,
    paged_attention,
    split_count,
    split_kv_attention,
)
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, THREADS, Ref, load_strided, plgpu
from mtp_jax.quant.storage import pack, unpack


@jit("first", "numerics", "interpret")
def attention_step(
    pages: Pages,
    gates: AttentionGates,
    x: Heads,
    tables: Int32[Array, "B M"],
    starts: Int32[Array, " B"],
    lengths: Int32[Array, " B"],
    first: int,
    numerics: Numerics,
    *,
    interpret: bool,
) -> tuple[Pages, Float32[Array, "T Hq D"]]:
    if x.k.shape[2] % THREADS:  # Such a head cannot be loaded in the strided layout.
        attend = partial(paged_attention, interpret=interpret)
        return reference.attention_step(
            pages, gates, x, tables, starts, lengths, first, numerics, attend
        )
    group = x.q.shape[1] // x.k.shape[1]
    count = split_count(pages, numerics)
    pages, q = _prepare(pages, gates, x, tables, starts, lengths, interpret)
    splits = split_kv_attention(
        q, group, pages, tables, starts, lengths, first, numerics, count, interpret
    )
    return pages, _merge_splits(splits, x.q, starts, lengths, not numerics.exact, interpret)


def _prepare(
    pages: Pages,
    gates: AttentionGates,
    x: Heads,
    tables: Int32[Array, "B M"],
    starts: Int32[Array, " B"],
    lengths: Int32[Array, " B"],
    interpret: bool,
) -> tuple[Pages, Float[Array, "B G padded D"]]:
    tokens, heads, _ = x.q.shape
    kv_heads, width = x.k.shape[1:]
    window = tokens // len(starts)
    group = heads // kv_heads
    pairs = gates.cos.shape[1]
    grid = {"row": len(starts), "offset": window, "head": heads + kv_heads}

    def prepare(pages: Pages, norm_weights: list[Ref], rope: Ref, x: Heads, *rest: Ref) -> None:
        tables, starts, lengths, stacked_q = rest
        q_weight, k_weight = norm_weights
        row, offset, head = map(lax.axis_index, grid)
        token = row * window + offset
        position = starts[row] + offset

        def norm_and_rotate(y: Ref, weight: Ref) -> Array:
            def run(doubled: Ref) -> Array:
                # With two copies end to end in shared memory, a load at an offset is a roll.
                normed = mosaic.rms_norm(load_strided(y), 1 + load_strided(weight), gates.eps)
                doubled[:width] = normed
                doubled[width:] = normed
                ahead = load_strided(doubled.at[pl.ds(pairs, width)])
                behind = load_strided(doubled.at[pl.ds(width - pairs, width)])
                own_factor, ahead_factor, behind_factor = mosaic.planes(rope)
                own = no_fma(normed * load_strided(own_factor.at[token]))
                ahead = no_fma(ahead * load_strided(ahead_factor.at[token]))
                behind = no_fma(behind * load_strided(behind_factor.at[token]))
                return own + (ahead + behind)

            return pl.run_scoped(run, plgpu.SMEM((2 * width,), jnp.float32))

        @pl.when(head < heads)
        def _() -> None:
            q = norm_and_rotate(x.q.at[token, head, :width], q_weight) * width**-0.5
            place = row, lax.div(head, group), offset * group + lax.rem(head, group)
            stacked_q[place] = q.astype(stacked_q.dtype)

        @pl.when((head >= heads) & (lengths[row] > 0))  # Padding rows would race for one page.
        def _() -> None:
            kv_head = head - heads
            place = tables[row, lax.div(position, BLOCK)], kv_head, lax.rem(position, BLOCK)
            k = norm_and_rotate(x.k.at[token, kv_head], k_weight)
            pages.keys[place] = pack(k, pages.keys.dtype)
            pages.values[place] = pack(load_strided(x.v.at[token, kv_head]), pages.values.dtype)

    rope = _rope_factors(gates, width)
    shape = len(starts), kv_heads, pl.cdiv(window * group, ROWS) * ROWS, width
    output = jax.ShapeDtypeStruct(shape, jax.eval_shape(unpack, pages.keys).dtype)
    in_place = jax.tree.map(jax.new_ref, pages)
    kernel = mosaic.launch(prepare, output, grid, interpret=interpret)
    q = kernel(in_place, [gates.q_weight, gates.k_weight], rope, x, tables, starts, lengths)
    return jax.tree.map(jax.freeze, in_place), q


def _rope_factors(gates: AttentionGates, width: int) -> Float32[Array, "3 T D"]:
    """Write RoPE as what each dimension takes of itself, and of those `pairs` ahead and behind."""
    tokens, pairs = gates.cos.shape
    ones = jnp.ones((tokens, width - 2 * pairs))
    zeros = jnp.zeros_like(gates.sin)
    own = gates.cos, gates.cos, ones
    ahead = -gates.sin, zeros, 0 * ones
    behind = zeros, gates.sin, 0 * ones
    return jnp.stack([jnp.concatenate(factors, axis=1) for factors in (own, ahead, behind)])


def _merge_splits(
    splits: KvSplits,
    q_and_gate: Float32[Array, "T Hq two_D"],
    starts: Int32[Array, " B"],
    lengths: Int32[Array, " B"],
    narrow: bool,
    interpret: bool,
) -> Float32[Array, "T Hq D"]:
    tokens, heads, _ = q_and_gate.shape
    rows, kv_heads, count, _, width = splits.numerators.shape
    window = tokens // rows
    group = heads // kv_heads
    grid = {"row": rows, "offset": window, "head": heads}

    def join(splits: KvSplits, q_and_gate: Ref, starts: Ref, lengths: Ref, out: Ref) -> None:
        row, offset, head = map(lax.axis_index, grid)
        token = row * window + offset
        keys_per_turn = PAGES_PER_TURN * BLOCK
        turns = lax.div(starts[row] + lengths[row] + keys_per_turn - 1, keys_per_turn)
        written = jnp.minimum(turns, count)  # The number of splits that had a page.

        def place(split: Array) -> tuple[Array, ...]:
            return row, lax.div(head, group), split, offset * group + lax.rem(head, group)

        def larger(split: Array, so_far: Array) -> Array:
            return jnp.maximum(so_far, splits.maxima[place(split)])

        maximum = lax.fori_loop(0, written, larger, MASKED)

        def add(split: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            numerator, denominator = sums
            rescale = jnp.exp(splits.maxima[place(split)] - maximum)
            numerator += no_fma(rescale * load_strided(splits.numerators.at[place(split)]))
            denominator += no_fma(rescale * splits.denominators[place(split)])
            return numerator, denominator

        gate = mosaic.sigmoid(load_strided(q_and_gate.at[token, head, width:]))
        zeros = jnp.zeros_like(gate), jnp.float32(0)
        numerator, denominator = lax.fori_loop(0, written, add, zeros)
        out[token, head] = (numerator / denominator * gate).astype(out.dtype)

    output = mosaic.floats(tokens, heads, width, narrow=narrow)
    kernel = mosaic.launch(join, output, grid, interpret=interpret)
    return kernel(splits, q_and_gate, starts, lengths).astype(jnp.float32)
