"""Split-KV paged attention: causal attention from a tile of queries to a sequence's pages.

Each KV split's pages go through an online softmax, and the splits are then folded into one in order
of their index. The grid is (work item, KV head, tile of 64 queries, part of the values' columns),
and the results are written without normalising. There are three ways to share out the work:

- In prefill an item is a row, and each split is folded as it ends.
- In the decode of one sequence an item is a split, and `attention_step` folds their results.
- In the decode of several, a `WorkList` treats short rows in the first way, and cuts up long ones.

A query gets the same bits in every way, and in any batch, for two reasons. Pages are assigned to
splits by position, whatever the sequence's length. And a page or a split that a query cannot see
changes none of its bits, so its place in the row does not matter.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import SMS, Numerics
from mtp_jax.ops.attention import CAUSAL, FP8_BITS, Pages, Span, from_cache
from mtp_jax.ops.pallas import architecture, attention_work, mosaic, pipeline, tensor_cores, tuning
from mtp_jax.ops.pallas.attention_page import Queries, add_page
from mtp_jax.ops.pallas.attention_softmax import (
    VALUE_STRIP,
    SharedSoftmax,
    Softmax,
    empty_tile,
    fold,
    normalised,
)
from mtp_jax.ops.pallas.attention_work import WorkList, page_at, page_count, pages_before
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, plgpu
from mtp_jax.ops.pallas.tuning import Tiling
from mtp_jax.quant import LayerIndex

_LOADER_REGISTERS = 56  # It has more to do than a matmul's, to find the next page.


class KvSplits(NamedTuple):
    """The results: softmaxes before the division. A tile with no live query is left unwritten.

    Without a work list, there is either one for each row or one for each split of a single row.
    """

    maxima: Float32[Array, "results G padded"]
    denominators: Float32[Array, "results G padded"]
    numerators: Float32[Array, "results G padded D"]
    work: WorkList | None


@jit("first", "numerics", "span", "interpret")
def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    layer: LayerIndex,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    span: Span = CAUSAL,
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
        stacked,
        group,
        pages,
        layer,
        tables,
        starts,
        lengths,
        first,
        numerics,
        True,
        interpret,
        span,
    )
    out = normalised(total.numerators, total.denominators[..., None])[:, :, :used]
    return out.reshape(rows, kv_heads, queries, -1).swapaxes(1, 2).reshape(q.shape)


def _tiling(pages: Pages, rows: int, folded: bool, numerics: Numerics, interpret: bool) -> Tiling:
    """The registers of a warpgroup hold at most two strips of the output, or one if it is exact."""
    if numerics.exact:
        return Tiling(width=VALUE_STRIP)
    _, _, kv_heads, _, width = pages.keys.shape
    name = "prefill_attention" if folded else "decode_attention"
    tiling = tuning.required_tiling(name, rows, (kv_heads, width))
    columns = math.gcd(tiling.width, width)
    # FP8 entries are widened through shared memory, which only a lone warpgroup can allocate.
    if pages.keys.dtype == FP8_BITS or not pipeline.can_specialise(interpret):
        columns = min(columns, 2 * VALUE_STRIP)
    # The registers also hold mma's operands, and what it takes to convert or to copy them.
    card = architecture.target()
    if not card.has_wgmma and (pages.keys.dtype == FP8_BITS or not card.has_tma):
        columns = VALUE_STRIP
    return tiling._replace(width=columns, warpgroups=pl.cdiv(columns, 2 * VALUE_STRIP))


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
    span: Span = CAUSAL,
) -> KvSplits:
    """Launch the kernel. If the result is `folded`, each row has one result.

    For each KV head, `q` holds the `group` query heads of one token after another. It is padded to
    whole tiles, and the padding may hold anything.
    """
    keys = from_cache(pages.keys)
    values = from_cache(pages.values)
    q = q.astype(jnp.float32 if numerics.exact else jnp.bfloat16)
    is_fp8 = pages.keys.dtype == FP8_BITS
    rows, kv_heads, padded, width = q.shape
    tiling = _tiling(pages, rows, folded, numerics, interpret)
    strips = tiling.width // tiling.warpgroups // VALUE_STRIP  # Those of one warpgroup.
    splits = min(attention_work.split_count(kv_heads), tables.shape[1])
    programs = {"head": kv_heads, "tile": padded // ROWS, "part": width // tiling.width}
    work = None
    items = results = rows if folded else splits
    if rows > 1 and not folded:
        workers = max(SMS // math.prod(programs.values()), 1)
        work = WorkList.of(page_count(starts, lengths), splits, workers)
        items = len(work.rows)
        results = attention_work.most_results(rows, splits, workers)
    grid = {"item": items, **programs}
    # The registers have no room for a second softmax.
    total = SharedSoftmax.described(tiling.warpgroups, strips) if folded or work else None
    # mma takes the queries in registers, so they can stay in global memory and leave room.
    q_tile = mosaic.shared((ROWS, width), q.dtype) if architecture.target().has_wgmma else None
    scratch = q_tile, total
    # FP8 entries are widened through a strip of shared memory.
    taken = *scratch, mosaic.shared((BLOCK, VALUE_STRIP), jnp.bfloat16) if is_fp8 else None

    def attention(q: Ref, keys: Ref, values: Ref, layer: LayerIndex, *rest: Ref) -> None:
        tables, starts, lengths, work, maxima, denominators, numerators = rest
        item, head, tile, part = map(lax.axis_index, grid)
        own_queries = pl.ds(tile * ROWS, ROWS)
        own = pipeline.warpgroup(tiling)
        own_columns = pl.ds(own * strips * VALUE_STRIP, strips * VALUE_STRIP)
        split_range: list[Any]
        if work is not None:
            row = work.rows[item]
            split_range = [work.splits[item, 0], work.splits[item, 1]]
        else:
            row, *split_range = (item, 0, splits) if folded else (0, item, item + 1)
        q_ref = q.at[row, head, own_queries]
        start = starts[row]
        length = lengths[row]
        count = page_count(start, length)
        begin, end = (pages_before(split, count, splits) for split in split_range)

        def stream(pool: Ref, columns: int, part: Array | int) -> pipeline.Stream:
            def index(step: Array) -> tuple[Any, ...]:
                return tables[row, page_at(begin + step, count, splits)], layer.value, head, 0, part

            return pipeline.Stream(pool, (None, None, None, BLOCK, columns), index)

        def write(result: Array, softmax: Softmax | SharedSoftmax) -> None:
            place = result, head, own_queries
            left = part * tiling.width + own_columns.start
            lefts = [left + index * VALUE_STRIP for index in range(strips)]
            softmax.copy_numerator([numerators.at[*place, pl.ds(x, VALUE_STRIP)] for x in lefts])

            @pl.when(left == 0)
            def _() -> None:
                maxima[place], denominators[place], _ = softmax.load()

        def run(q_tile: Ref, totals: SharedSoftmax | None, q_arrived: Ref, spares: Ref) -> None:
            queries = Queries(
                q_ref if q_tile is None else q_tile,
                tile * ROWS,
                group,
                first,
                start,
                start + length,
                span,
            )
            cores = tensor_cores.of_warpgroup(own, spares, interpret)
            total = totals and totals.at(own)

            def end_split(total: SharedSoftmax, split: Array, softmax: Softmax) -> Softmax:
                total.store(fold(total.load(), softmax))
                result = item
                is_complete = split == jnp.minimum(count, splits) - 1
                if work is not None:
                    is_cut = work.result_counts[row] > 1
                    result = work.first_results[row] + jnp.where(is_cut, split, 0)
                    is_complete |= is_cut

                @pl.when(is_complete)
                def _() -> None:
                    write(result, total)
                    total.store(empty_tile(strips))

                return empty_tile(strips)

            def one_page(step: tuple[Array], k: Ref, v: Ref, softmax: Softmax) -> Softmax:
                page = page_at(begin + step[0], count, splits)
                own_values = v.at[:, own_columns] if tiling.warpgroups > 1 else v
                softmax = add_page(softmax, queries, page * BLOCK, k, own_values, cores)
                if total is None:
                    return softmax
                ended = partial(end_split, total, lax.rem(page, splits))
                return lax.cond(page + splits >= count, ended, lambda same: same, softmax)

            def compute(run_pages: Callable[[Softmax], Softmax]) -> None:
                if total is not None:
                    total.store(empty_tile(strips))
                if q_tile is not None:
                    plgpu.barrier_wait(q_arrived)
                softmax = run_pages(empty_tile(strips))
                if total is None:
                    write(item, softmax)

            if q_tile is not None:
                load_queries = partial(plgpu.copy_gmem_to_smem, q_ref, q_tile, q_arrived)
                pl.when(pipeline.is_loader(tiling))(load_queries)
            streams = stream(keys, width, 0), stream(values, tiling.width, part)
            pipeline.run(one_page, end - begin, streams, tiling, taken, compute, _LOADER_REGISTERS)

        @pl.when((begin < end) & (tile * ROWS < length * group))
        def _() -> None:
            spares = tensor_cores.spare_tiles(tiling, interpret)
            pipeline.allocate(run, (*scratch, q_tile and plgpu.Barrier(), spares), tiling)

    shape = results, kv_heads, padded
    outputs = [mosaic.floats(*shape), mosaic.floats(*shape), mosaic.floats(*shape, width)]
    threads = pipeline.threads_for(tiling)
    kernel = mosaic.launch(attention, outputs, grid, interpret=interpret, threads=threads)
    maxima, denominators, numerators = kernel(q, keys, values, layer, tables, starts, lengths, work)
    return KvSplits(maxima, denominators, numerators, work)
