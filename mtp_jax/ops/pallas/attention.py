"""Split-KV paged attention: causal attention from a tile of queries to a sequence's pages.

A sequence's pages are dealt out to KV splits. Each split's pages go through an online softmax, and
the splits are then folded into one in order of their index. The grid is (row, KV head, tile of 64
queries, KV split, slice of the values' columns), and the results are written without normalising.

In decode each split has programs of its own, so that one long sequence occupies the whole GPU, and
`attention_step` folds their results. Prefill has enough queries to occupy it, so there one program
takes the splits one after another, and folds each as it ends.

A query gets the same bits either way, and in any batch, for three reasons. The number of splits
depends on the model alone. Pages are assigned to splits round-robin by position, whatever the
sequence's length. And a page or a split that a query cannot see changes none of its bits, so its
place in the row does not matter.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import SMS, Numerics
from mtp_jax.ops.attention import MASKED, Pages
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.attention_softmax import (
    VALUE_STRIP,
    SharedSoftmax,
    Softmax,
    empty_tile,
    fold,
    normalised,
    scaled,
)
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, by_row, plgpu
from mtp_jax.quant import LayerIndex
from mtp_jax.quant.storage import unpack

PAGES_PER_TURN = 2
"""A split receives this many consecutive pages at each turn of the round-robin."""

_KEY_STRIP = 32  # Columns of float32 keys in one matmul.


class KvSplits(NamedTuple):
    """Each split's softmax before the division, or their fold as a single split.

    A split that had no page is left unwritten, and so is a tile that has no live query.
    """

    maxima: Float32[Array, "rows G splits padded"]
    denominators: Float32[Array, "rows G splits padded"]
    numerators: Float32[Array, "rows G splits padded D"]


@jit("first", "numerics", "interpret")
def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    layer: LayerIndex,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    *,
    interpret: bool,
) -> Float32[Array, "rows Q Hq D"]:
    """Attend with the KV splits folded inside the kernel."""
    rows, queries, heads, width = q.shape
    kv_heads = pages.keys.shape[2]
    group = heads // kv_heads
    used = queries * group
    stacked = q.reshape(rows, queries, kv_heads, -1).swapaxes(1, 2).reshape(rows, -1, used, width)
    stacked = jnp.pad(stacked, ((0, 0), (0, 0), (0, -used % ROWS), (0, 0)))
    total = split_kv_attention(
        stacked, group, pages, layer, tables, starts, lengths, first, numerics, True, interpret
    )
    out = normalised(total.numerators, total.denominators[..., None])[:, :, 0, :used]
    return out.reshape(rows, kv_heads, queries, -1).swapaxes(1, 2).reshape(q.shape)


def _split_count(pages: Pages, numerics: Numerics) -> int:
    """Return the number of KV splits with which one sequence occupies the whole GPU."""
    _, _, kv_heads, _, width = pages.keys.shape
    programs_per_split = kv_heads * width // _columns_per_program(width, numerics)
    return max(SMS // programs_per_split, 1)


def _columns_per_program(width: int, numerics: Numerics) -> int:
    """A wide head's output would not fit in registers, so programs divide up its columns."""
    if numerics.exact or width % (2 * VALUE_STRIP):
        return VALUE_STRIP
    return 2 * VALUE_STRIP


def _page_at(split: Int32[Array, ""], index: Int32[Array, ""], splits: int) -> Int32[Array, ""]:
    """Return the place in the page table of a split's page number `index`."""
    turn = lax.div(index, PAGES_PER_TURN) * splits + split
    return turn * PAGES_PER_TURN + lax.rem(index, PAGES_PER_TURN)


def _pages_in(
    split: Int32[Array, ""], page_count: Int32[Array, ""], splits: int
) -> Int32[Array, ""]:
    """Return how many of a sequence's pages go to one split."""
    full_rounds = lax.div(page_count, splits * PAGES_PER_TURN)
    left_over = lax.rem(page_count, splits * PAGES_PER_TURN) - split * PAGES_PER_TURN
    return full_rounds * PAGES_PER_TURN + jnp.minimum(jnp.maximum(left_over, 0), PAGES_PER_TURN)


def _split_by_split(
    step: Int32[Array, ""], page_count: Int32[Array, ""], splits: int
) -> tuple[Int32[Array, ""], Int32[Array, ""]]:
    """Return the split, and the page number in it, at `step` of a walk through all the splits."""
    # The last round ends in split `edge`. Those before it are one turn longer than those after it.
    edge = lax.div(lax.rem(page_count, splits * PAGES_PER_TURN), PAGES_PER_TURN)
    short = lax.div(page_count, splits * PAGES_PER_TURN) * PAGES_PER_TURN
    long = short + PAGES_PER_TURN
    past_edge = step - edge * long - _pages_in(edge, page_count, splits)
    first_split = jnp.where(past_edge < 0, 0, edge + 1)
    offset = jnp.where(past_edge < 0, step, past_edge)
    size = jnp.where(past_edge < 0, long, short)
    return first_split + lax.div(offset, size), lax.rem(offset, size)


def split_kv_attention(
    q: Float[Array, "rows G padded D"],
    group: int,
    pages: Pages,
    layer: LayerIndex,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    folded: bool,
    interpret: bool,
) -> KvSplits:
    """Launch the kernel. If the result is `folded`, it has one split, which is the fold of all.

    For each KV head, `q` holds the `group` query heads of one token after another. It is padded to
    whole tiles, and the padding may hold anything.
    """
    keys = unpack(pages.keys)
    values = unpack(pages.values)
    rows, kv_heads, padded, width = q.shape
    terms = 3 if numerics.exact else 1
    columns = _columns_per_program(width, numerics)
    turns = pl.cdiv(tables.shape[1], PAGES_PER_TURN)
    splits = min(_split_count(pages, numerics), turns)  # Any more would get no page.
    strips = [pl.ds(at, VALUE_STRIP) for at in range(0, columns, VALUE_STRIP)]
    # CUDA allows the product of all but the last two axes to be at most 65,535.
    grid = {
        "row": rows,
        "head": kv_heads,
        "tile": padded // ROWS,
        "split": 1 if folded else splits,
        "part": width // columns,
    }
    product = partial(mosaic.product, interpret=interpret)

    def attention(q: Ref, keys: Ref, values: Ref, layer: LayerIndex, *rest: Ref) -> None:
        tables, starts, lengths, maxima, denominators, numerators = rest
        row, head, tile, split, part = map(lax.axis_index, grid)
        start = starts[row]
        length = lengths[row]
        end = start + length
        queries = pl.ds(tile * ROWS, ROWS)
        page_count = lax.div(end + BLOCK - 1, BLOCK)
        steps = page_count if folded else _pages_in(split, page_count, splits)

        def place_at(step: Array) -> tuple[Array, Array]:
            """Return the split that this program is in at `step`, and the page number in it."""
            return _split_by_split(step, page_count, splits) if folded else (split, step)

        def one_page(q: Ref, step: tuple[Array], k: Ref, v: Ref, softmax: Softmax) -> Softmax:
            page_start = _page_at(*place_at(step[0]), splits) * BLOCK
            shape = (ROWS, BLOCK)

            def zero_unusable(index: Array, _: None) -> None:
                strip = pl.ds(index * VALUE_STRIP, VALUE_STRIP)
                positions = page_start + mosaic.indices(shape, 0)
                loaded = mosaic.load_tile(v.at[:, strip]).astype(jnp.float32)
                usable = (first <= positions) & (positions < end)
                usable &= (positions <= start) | (jnp.abs(loaded) < jnp.inf)
                v[:, strip] = jnp.where(usable, loaded, 0.0).astype(v.dtype)

            # A zero weight would not hide a NaN in an unwritten value, or in that of a later token.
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

            maximum = jnp.maximum(softmax.maximum, scores.max(1))
            weights = no_fma(jnp.exp(scores - by_row(maximum, shape)))  # `exp` ends in a product.
            rescale = jnp.exp(softmax.maximum - maximum)
            denominator = scaled(softmax.denominator, rescale) + weights.sum(1)
            weight_terms = mosaic.split(weights, terms)
            numerator = []
            for so_far, strip in zip(softmax.numerator, strips, strict=True):
                rescaled = scaled(so_far, rescale)
                value_terms = mosaic.operand(v.at[:, strip], terms)
                numerator.append(rescaled + product(weight_terms, value_terms, transposed=False))
            return Softmax(maximum, denominator, numerator)

        def stream(body: Callable[..., Softmax]) -> Softmax:
            """Pass the keys and the values of each of this program's pages to `body`."""
            pool_layer = layer.value

            def page_block(size: int, part: Array | int) -> object:
                def index(step: Array) -> tuple[Array | int, ...]:
                    return tables[row, _page_at(*place_at(step), splits)], pool_layer, head, 0, part

                return mosaic.streamed(keys, (None, None, None, BLOCK, size), index)

            return plgpu.emit_pipeline(
                body,
                grid=(steps,),
                in_specs=[page_block(width, 0), page_block(columns, part)],
                max_concurrent_steps=1 if numerics.exact else 3,
                init_carry=empty_tile(len(strips)),
            )(keys, values)

        def fold_splits(q: Ref, total: SharedSoftmax) -> Softmax:
            def page_and_fold(step: tuple[Array], k: Ref, v: Ref, softmax: Softmax) -> Softmax:
                softmax = one_page(q, step, k, v, softmax)

                def end_split() -> Softmax:
                    total.store(fold(total.load(), softmax))
                    return empty_tile(len(strips))

                current, index = place_at(step[0])
                is_last = _page_at(current, index + 1, splits) >= page_count
                return lax.cond(is_last, end_split, lambda: softmax)

            total.store(empty_tile(len(strips)))
            stream(page_and_fold)
            return total.load()

        def run(q_tile: Ref) -> None:
            mosaic.fetch(q.at[row, head, queries], q_tile)
            if folded:  # The registers have no room for a second softmax.
                total = SharedSoftmax.described(len(strips))
                softmax = pl.run_scoped(partial(fold_splits, q_tile), total)
            else:
                softmax = stream(partial(one_page, q_tile))
            maximum, denominator, numerator = softmax
            for index, result in enumerate(numerator):
                strip = pl.ds(part * columns + index * VALUE_STRIP, VALUE_STRIP)
                numerators[row, head, split, queries, strip] = result

            @pl.when(part == 0)
            def _() -> None:
                maxima[row, head, split, queries] = maximum
                denominators[row, head, split, queries] = denominator

        @pl.when((steps > 0) & (tile * ROWS < length * group))
        def _() -> None:
            pl.run_scoped(run, mosaic.shared((ROWS, width), q.dtype))

    shape = rows, kv_heads, grid["split"], padded
    outputs = [mosaic.floats(*shape), mosaic.floats(*shape), mosaic.floats(*shape, width)]
    kernel = mosaic.launch(attention, outputs, grid, interpret=interpret)
    return KvSplits(*kernel(q.astype(keys.dtype), keys, values, layer, tables, starts, lengths))
