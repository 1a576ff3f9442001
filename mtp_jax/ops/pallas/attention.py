"""Split-KV paged attention: causal attention from a tile of queries to a sequence's pages.

The grid is (row, KV split, KV head, tile of 64 queries, slice of the values' columns). A program
streams its split's pages through an online softmax, and writes the result without normalising it.
Prefill uses one split. Decode uses many, so that one long sequence occupies the whole GPU, and
`attention_step` merges them.

The result is batch-invariant for three reasons. The number of splits depends on the model alone.
Pages are assigned to splits round-robin by position, whatever the sequence's length. And a page
that a query cannot see changes none of its bits, so its place in the window does not matter.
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
from mtp_jax.ops.pallas.mosaic import PER_ROW, ROWS, Ref, by_row, plgpu
from mtp_jax.quant.storage import unpack

PAGES_PER_TURN = 2
"""A split receives this many consecutive pages at each turn of the round-robin."""

_VALUE_STRIP = 64  # Columns of the values in one matmul.
_KEY_STRIP = 32  # Columns of float32 keys in one matmul.

_Softmax = tuple[Array, Array, list[Array]]
"""The largest score so far, the sum of the weights, and the weighted sum of each value strip."""


class KvSplits(NamedTuple):
    """Each split's softmax before the division. A split that had no page is left unwritten."""

    maxima: Float32[Array, "rows G splits padded"]
    denominators: Float32[Array, "rows G splits padded"]
    numerators: Float32[Array, "rows G splits padded D"]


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
    """Attend with a single KV split, which is all that prefill needs."""
    rows, queries, heads, width = q.shape
    kv_heads = pages.keys.shape[1]
    group = heads // kv_heads
    used = queries * group
    stacked = q.reshape(rows, queries, kv_heads, -1).swapaxes(1, 2).reshape(rows, -1, used, width)
    stacked = jnp.pad(stacked, ((0, 0), (0, 0), (0, -used % ROWS), (0, 0)))
    split = split_kv_attention(
        stacked, group, pages, tables, starts, lengths, first, numerics, 1, interpret
    )
    out = (split.numerators / split.denominators[..., None])[:, :, 0, :used]
    return out.reshape(rows, kv_heads, queries, -1).swapaxes(1, 2).reshape(q.shape)


def split_count(pages: Pages, numerics: Numerics) -> int:
    """Return the number of KV splits with which one sequence occupies the whole GPU."""
    _, kv_heads, _, width = pages.keys.shape
    programs_per_split = kv_heads * width // _columns_per_program(width, numerics)
    return max(SMS // programs_per_split, 1)


def _columns_per_program(width: int, numerics: Numerics) -> int:
    """A wide head's output would not fit in registers, so programs divide up its columns."""
    if numerics.exact or width % (2 * _VALUE_STRIP):
        return _VALUE_STRIP
    return 2 * _VALUE_STRIP


def split_kv_attention(
    q: Float[Array, "rows G padded D"],
    group: int,
    pages: Pages,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    splits: int,
    interpret: bool,
) -> KvSplits:
    """Launch the kernel.

    For each KV head, `q` holds the `group` query heads of one token after another. It is padded to
    whole tiles, and the padding may hold anything.
    """
    keys = unpack(pages.keys)
    values = unpack(pages.values)
    rows, kv_heads, padded, width = q.shape
    terms = 3 if numerics.exact else 1
    columns = _columns_per_program(width, numerics)
    splits = min(splits, pl.cdiv(tables.shape[1], PAGES_PER_TURN))  # Any more would get no page.
    strips = [pl.ds(at, _VALUE_STRIP) for at in range(0, columns, _VALUE_STRIP)]
    grid = {
        "row": rows,
        "split": splits,
        "head": kv_heads,
        "tile": padded // ROWS,
        "part": width // columns,
    }
    product = partial(mosaic.product, interpret=interpret)

    def attention(
        q: Ref, keys: Ref, values: Ref, tables: Ref, starts: Ref, lengths: Ref, *outs: Ref
    ) -> None:
        maxima, denominators, numerators = outs
        row, split, head, tile, part = map(lax.axis_index, grid)
        start = starts[row]
        end = starts[row] + lengths[row]
        queries = pl.ds(tile * ROWS, ROWS)
        page_count = lax.div(end + BLOCK - 1, BLOCK)
        full_rounds = lax.div(page_count, splits * PAGES_PER_TURN)
        left_over = lax.rem(page_count, splits * PAGES_PER_TURN)
        steps = full_rounds * PAGES_PER_TURN
        steps += jnp.minimum(jnp.maximum(left_over - split * PAGES_PER_TURN, 0), PAGES_PER_TURN)

        def page_at(step: Array) -> Array:
            """Return the index in the page table of this split's page number `step`."""
            turn = lax.div(step, PAGES_PER_TURN) * splits + split
            return turn * PAGES_PER_TURN + lax.rem(step, PAGES_PER_TURN)

        def one_page(q: Ref, step: tuple[Array], k: Ref, v: Ref, softmax: _Softmax) -> _Softmax:
            old_max, denominator, numerator = softmax
            page_start = page_at(step[0]) * BLOCK
            shape = (ROWS, BLOCK)

            def zero_unusable(index: Array, _: None) -> None:
                strip = pl.ds(index * _VALUE_STRIP, _VALUE_STRIP)
                positions = page_start + mosaic.indices(shape, 0)
                loaded = mosaic.load_tile(v.at[:, strip]).astype(jnp.float32)
                usable = (first <= positions) & ((positions <= start) | (jnp.abs(loaded) < jnp.inf))
                v[:, strip] = jnp.where(usable, loaded, 0.0).astype(v.dtype)

            # A zero weight would not hide a NaN in an unwritten value, or in that of a later draft.
            @pl.when((page_start < first) | (page_start + BLOCK > start + 1))
            def _() -> None:
                lax.fori_loop(0, len(strips), zero_unusable, None)

            def add_key_strip(index: Array, scores: Array) -> Array:
                strip = pl.ds(index * _KEY_STRIP, _KEY_STRIP)
                left = mosaic.operand(q.at[:, strip], terms)
                right = mosaic.operand(k.at[:, strip], terms)
                return scores + product(left, right, transposed=True)

            if numerics.exact:
                scores = mosaic.filled(shape, 0)
                scores = lax.fori_loop(0, width // _KEY_STRIP, add_key_strip, scores)
            else:
                scores = product([q], [k], transposed=True)
            positions = page_start + mosaic.indices(shape, 1)
            query = tile * ROWS + mosaic.indices(shape, 0)
            visible = (first <= positions) & (positions < end)
            # This is the causal mask. Row `query` belongs to position `start + query // group`.
            visible &= jnp.maximum(positions - start, 0) * group <= query
            scores = jnp.where(visible, scores, MASKED)

            new_max = jnp.maximum(old_max, scores.max(1))
            weights = jnp.exp(scores - by_row(new_max, shape))
            rescale = jnp.exp(old_max - new_max)
            denominator = denominator * rescale + weights.sum(1)
            weight_terms = mosaic.split(weights, terms)
            new_numerator = []
            for so_far, strip in zip(numerator, strips, strict=True):
                rescaled = so_far * by_row(rescale, so_far.shape)
                value_terms = mosaic.operand(v.at[:, strip], terms)
                added = product(weight_terms, value_terms, transposed=False)
                new_numerator.append(rescaled + added)
            return new_max, denominator, new_numerator

        def page_block(size: int, part: Array | int) -> object:
            block = None, None, BLOCK, size
            return mosaic.streamed(keys, block, lambda i: (tables[row, page_at(i)], head, 0, part))

        def run(q_tile: Ref) -> None:
            mosaic.fetch(q.at[row, head, queries], q_tile)
            maximum, denominator, numerator = plgpu.emit_pipeline(
                partial(one_page, q_tile),
                grid=(steps,),
                in_specs=[page_block(width, 0), page_block(columns, part)],
                max_concurrent_steps=1 if numerics.exact else 3,
                init_carry=(
                    mosaic.filled((ROWS,), MASKED, PER_ROW),
                    mosaic.filled((ROWS,), 0, PER_ROW),
                    [mosaic.filled((ROWS, _VALUE_STRIP), 0) for _ in strips],
                ),
            )(keys, values)
            for index, result in enumerate(numerator):
                strip = pl.ds(part * columns + index * _VALUE_STRIP, _VALUE_STRIP)
                numerators[row, head, split, queries, strip] = result

            @pl.when(part == 0)
            def _() -> None:
                maxima[row, head, split, queries] = maximum
                denominators[row, head, split, queries] = denominator

        @pl.when((steps > 0) & (end > start))
        def _() -> None:
            pl.run_scoped(run, mosaic.shared((ROWS, width), q.dtype))

    shape = rows, kv_heads, splits, padded
    outputs = [mosaic.floats(*shape), mosaic.floats(*shape), mosaic.floats(*shape, width)]
    kernel = mosaic.launch(attention, outputs, grid, interpret=interpret)
    return KvSplits(*kernel(q.astype(keys.dtype), keys, values, tables, starts, lengths))
