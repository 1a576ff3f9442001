"""Paged attention as a kernel.

A program takes 64 query rows of one KV head through a run of pages. In decoding, a request's pages
are dealt to lanes a few at a time, so that one long request fills the card. A page's lane depends
on its position alone, and a page that a query cannot see changes none of its bits; so a token gets
the same result at any place in any window.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import SMS, Numerics
from mtp_jax.ops.attention import MASKED, Pages
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import DOWN, ROWS, Ref, by_row, plgpu
from mtp_jax.ops.storage import unpack

DEALT = 2
"""Consecutive pages that go to one lane."""
_STRIP = 64
_NARROW = 32  # Columns in one product: of values, and of float32 keys.

_Sums = tuple[Array, Array, list[Array]]


class Lanes(NamedTuple):
    """Each lane's own softmax, not yet divided. One that was dealt no page is left unwritten."""

    tops: Float32[Array, "rows G lanes padded"]
    masses: Float32[Array, "rows G lanes padded"]
    mixed: Float32[Array, "rows G lanes padded D"]


@jit("first", "numerics", "interpret")
def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    *,
    interpret: bool,
) -> Float32[Array, "rows Q Hq D"]:
    """In one lane, which is all that prefill wants."""
    rows, queries, heads, width = q.shape
    kv_heads = pages.keys.shape[1]
    group = heads // kv_heads
    used = queries * heads // kv_heads
    stacked = q.reshape(rows, queries, kv_heads, -1).swapaxes(1, 2).reshape(rows, -1, used, width)
    stacked = jnp.pad(stacked, ((0, 0), (0, 0), (0, -used % ROWS), (0, 0)))
    lane = in_lanes(stacked, group, pages, tables, starts, lengths, first, numerics, 1, interpret)
    out = (lane.mixed / lane.masses[..., None])[:, :, 0, :used]
    return out.reshape(rows, kv_heads, queries, -1).swapaxes(1, 2).reshape(q.shape)


def lane_count(pages: Pages, numerics: Numerics) -> int:
    """As many as let one request fill the card."""
    _, kv_heads, _, width = pages.keys.shape
    return max(SMS // (kv_heads * width // _columns(width, numerics)), 1)


def _columns(width: int, numerics: Numerics) -> int:
    """A wide head's sums would not fit the registers, so programs share its values' columns."""
    return _STRIP if numerics.exact or width % (2 * _STRIP) else 2 * _STRIP


def in_lanes(
    q: Float[Array, "rows G padded D"],
    group: int,
    pages: Pages,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    lanes: int,
    interpret: bool,
) -> Lanes:
    """`q` has a `group` of query heads for each token in turn, padded with anything to tiles."""
    keys = unpack(pages.keys)
    values = unpack(pages.values)
    rows, kv_heads, padded, width = q.shape
    terms = 3 if numerics.exact else 1
    tiles = padded // ROWS
    columns = _columns(width, numerics)
    lanes = min(lanes, pl.cdiv(tables.shape[1], DEALT))  # No other could be dealt a page.
    strips = [pl.ds(at, _STRIP) for at in range(0, columns, _STRIP)]
    grid = {"row": rows, "lane": lanes, "head": kv_heads, "tile": tiles, "part": width // columns}
    product = partial(mosaic.product, interpret=interpret)

    def attention(
        q: Ref, keys: Ref, values: Ref, tables: Ref, starts: Ref, lengths: Ref, *outs: Ref
    ) -> None:
        row, lane, head, tile, part = map(lax.axis_index, grid)
        start = starts[row]
        end = starts[row] + lengths[row]
        mine = pl.ds(tile * ROWS, ROWS)
        count = lax.div(end + BLOCK - 1, BLOCK)
        rounds = lax.div(count, lanes * DEALT)
        rest = lax.rem(count, lanes * DEALT)
        steps = rounds * DEALT + jnp.minimum(jnp.maximum(rest - lane * DEALT, 0), DEALT)

        def page_at(step: Array) -> Array:
            return (lax.div(step, DEALT) * lanes + lane) * DEALT + lax.rem(step, DEALT)

        def one_page(q: Ref, step: tuple[Array], k: Ref, v: Ref, sums: _Sums) -> _Sums:
            top, mass, mixed = sums
            base = page_at(step[0]) * BLOCK
            shape = (ROWS, BLOCK)

            def clean(index: Array, _: None) -> None:
                strip = pl.ds(index * _STRIP, _STRIP)
                at = base + mosaic.indices(shape, 0)
                held = mosaic.read(v.at[:, strip]).astype(jnp.float32)
                finite = (first <= at) & ((at <= start) | (jnp.abs(held) < jnp.inf))
                v[:, strip] = jnp.where(finite, held, 0.0).astype(v.dtype)

            @pl.when((base < first) | (base + BLOCK > start + 1))
            def _() -> None:  # A zero weight would not hide a NaN in a dead row, or in a draft's.
                lax.fori_loop(0, len(strips), clean, None)

            def add_strip(index: Array, scores: Array) -> Array:
                strip = pl.ds(index * _NARROW, _NARROW)
                left, right = (mosaic.operand(x.at[:, strip], terms) for x in (q, k))
                return scores + product(left, right, transposed=True)

            if numerics.exact:
                scores = lax.fori_loop(0, width // _NARROW, add_strip, mosaic.filled(shape, 0))
            else:
                scores = product([q], [k], transposed=True)
            at = base + mosaic.indices(shape, 1)
            query = tile * ROWS + mosaic.indices(shape, 0)
            visible = (first <= at) & (at < end) & (jnp.maximum(at - start, 0) * group <= query)
            scores = jnp.where(visible, scores, MASKED)
            new_top = jnp.maximum(top, scores.max(1))
            weights = jnp.exp(scores - by_row(new_top, shape))
            fade = jnp.exp(top - new_top)
            mass = mass * fade + weights.sum(1)
            left = mosaic.split(weights, terms)
            mixed = [
                so_far * by_row(fade, so_far.shape)
                + product(left, mosaic.operand(v.at[:, strip], terms), transposed=False)
                for so_far, strip in zip(mixed, strips, strict=True)
            ]
            return new_top, mass, mixed

        def of_page(size: int, part: Array | int) -> object:
            block = None, None, BLOCK, size
            return mosaic.streamed(keys, block, lambda i: (tables[row, page_at(i)], head, 0, part))

        def run(own: Ref) -> None:
            mosaic.fetch(q.at[row, head, mine], own)
            top, mass, mixed = plgpu.emit_pipeline(
                partial(one_page, own),
                grid=(steps,),
                in_specs=[of_page(width, 0), of_page(columns, part)],
                max_concurrent_steps=1 if numerics.exact else 3,
                init_carry=(
                    mosaic.filled((ROWS,), MASKED, DOWN),
                    mosaic.filled((ROWS,), 0, DOWN),
                    [mosaic.filled((ROWS, _STRIP), 0) for _ in strips],
                ),
            )(keys, values)
            for at, strip in enumerate(mixed):
                outs[2][row, head, lane, mine, pl.ds(part * columns + at * _STRIP, _STRIP)] = strip

            @pl.when(part == 0)
            def _() -> None:
                outs[0][row, head, lane, mine] = top
                outs[1][row, head, lane, mine] = mass

        @pl.when((steps > 0) & (end > start))
        def _() -> None:
            pl.run_scoped(run, mosaic.shared((ROWS, width), q.dtype))

    shape = rows, kv_heads, lanes, padded
    outputs = [mosaic.floats(*shape), mosaic.floats(*shape), mosaic.floats(*shape, width)]
    launched = mosaic.launch(attention, outputs, grid, interpret=interpret)
    return Lanes(*launched(q.astype(keys.dtype), keys, values, tables, starts, lengths))
