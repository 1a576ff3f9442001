"""`attention_step` as three kernels, the middle one being that of `paged_attention`.

In the other two a program has one head of one token. The first norms and rotates, and writes the
pages. The last makes one softmax of the lanes' own, and gates it.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops import attention as plain
from mtp_jax.ops.attention import MASKED, Pages
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.attention import DEALT, Lanes, in_lanes, lane_count, paged_attention
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, THREADS, Ref, plgpu, spread
from mtp_jax.ops.storage import pack, unpack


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
    places = (tables, starts, lengths)
    group = x.q.shape[1] // x.k.shape[1]
    if x.k.shape[2] % THREADS:
        attend = partial(paged_attention, interpret=interpret)
        return plain.attention_step(pages, gates, x, *places, first, numerics, attend)
    pages, q = _prepare(pages, gates, x, *places, interpret)
    lanes = in_lanes(
        q, group, pages, *places, first, numerics, lane_count(pages, numerics), interpret
    )
    return pages, _join(lanes, x.q, starts, lengths, not numerics.exact, interpret)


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

    def prepare(pages: Pages, weights: list[Ref], turns: Ref, x: Heads, *rest: Ref) -> None:
        tables, starts, lengths, stacked = rest
        row, offset, head = map(lax.axis_index, grid)
        token = row * window + offset
        position = starts[row] + offset

        def turned(y: Ref, weight: Ref) -> Array:
            def rotate(twice: Ref) -> Array:
                normed = mosaic.rms_norm(spread(y), 1 + spread(weight), gates.eps)
                twice[:width] = twice[width:] = normed
                partners = (spread(twice.at[pl.ds(at, width)]) for at in (pairs, width - pairs))
                own, ahead, behind = (
                    no_fma(value * spread(turn.at[token]))
                    for value, turn in zip((normed, *partners), mosaic.planes(turns), strict=True)
                )
                return own + (ahead + behind)

            return pl.run_scoped(rotate, plgpu.SMEM((2 * width,), jnp.float32))

        @pl.when(head < heads)
        def _() -> None:
            q = turned(x.q.at[token, head, :width], weights[0]) * width**-0.5
            place = row, lax.div(head, group), offset * group + lax.rem(head, group)
            stacked[place] = q.astype(stacked.dtype)

        @pl.when((head >= heads) & (lengths[row] > 0))  # Padding rows would race for one page.
        def _() -> None:
            own = head - heads
            place = tables[row, lax.div(position, BLOCK)], own, lax.rem(position, BLOCK)
            pages.keys[place] = pack(turned(x.k.at[token, own], weights[1]), pages.keys.dtype)
            pages.values[place] = pack(spread(x.v.at[token, own]), pages.values.dtype)

    # What each dimension takes of itself, of the one `pairs` ahead, and of the one `pairs` behind.
    ones = jnp.ones((tokens, width - 2 * pairs))
    zeros = jnp.zeros_like(gates.sin)
    rows = (gates.cos, gates.cos, ones), (-gates.sin, zeros, 0 * ones), (zeros, gates.sin, 0 * ones)
    turns = jnp.stack([jnp.concatenate(row, axis=1) for row in rows])
    shape = len(starts), kv_heads, pl.cdiv(window * group, ROWS) * ROWS, width
    stacked = jax.ShapeDtypeStruct(shape, jax.eval_shape(unpack, pages.keys).dtype)
    in_place = jax.tree.map(jax.new_ref, pages)
    q = mosaic.launch(prepare, stacked, grid, interpret=interpret)(
        in_place, [gates.q_weight, gates.k_weight], turns, x, tables, starts, lengths
    )
    return jax.tree.map(jax.freeze, in_place), q


def _join(
    lanes: Lanes,
    gated: Float32[Array, "T Hq 2*D"],
    starts: Int32[Array, " B"],
    lengths: Int32[Array, " B"],
    narrow: bool,
    interpret: bool,
) -> Float32[Array, "T Hq D"]:
    tokens, heads, _ = gated.shape
    rows, kv_heads, most, _, width = lanes.mixed.shape
    window = tokens // rows
    group = heads // kv_heads
    grid = {"row": rows, "offset": window, "head": heads}

    def join(lanes: Lanes, gated: Ref, starts: Ref, lengths: Ref, out: Ref) -> None:
        row, offset, head = map(lax.axis_index, grid)
        token = row * window + offset
        dealt = DEALT * BLOCK
        ran = jnp.minimum(lax.div(starts[row] + lengths[row] + dealt - 1, dealt), most)

        def of(lane: Array) -> tuple[Array, ...]:
            return row, lax.div(head, group), lane, offset * group + lax.rem(head, group)

        def add(lane: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            weight = jnp.exp(lanes.tops[of(lane)] - top)
            mixed = spread(lanes.mixed.at[of(lane)])
            return sums[0] + no_fma(weight * mixed), sums[1] + no_fma(
                weight * lanes.masses[of(lane)]
            )

        top = lax.fori_loop(0, ran, lambda i, x: jnp.maximum(x, lanes.tops[of(i)]), MASKED)
        gate = mosaic.sigmoid(spread(gated.at[token, head, width:]))
        mixed, mass = lax.fori_loop(0, ran, add, (jnp.zeros_like(gate), jnp.float32(0)))
        out[token, head] = (mixed / mass * gate).astype(out.dtype)

    out = mosaic.floats(tokens, heads, width, narrow=narrow)
    launched = mosaic.launch(join, out, grid, interpret=interpret)
    return launched(lanes, gated, starts, lengths).astype(jnp.float32)
