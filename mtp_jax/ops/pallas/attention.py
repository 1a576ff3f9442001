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
from mtp_jax.ops.attention import FP8_BITS, MASKED, Pages, from_cache
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import attention_work, mosaic, pipeline, tensor_cores, tuning
from mtp_jax.ops.pallas.attention_softmax import (
    VALUE_STRIP,
    SharedSoftmax,
    Softmax,
    empty_tile,
    fold,
    normalised,
    scaled,
)
from mtp_jax.ops.pallas.attention_work import WorkList, page_at, page_count, pages_before
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, by_row, plgpu
from mtp_jax.ops.pallas.tensor_cores import TensorCores
from mtp_jax.ops.pallas.tuning import Tiling
from mtp_jax.quant import LayerIndex

_KEY_STRIP_BYTES = 128  # Of a key, loaded at once, if the keys or the queries must be converted.
_EXACT_TERMS = 3
_LOADER_REGISTERS = 56  # It has more to do than a matmul's, to find the next page.


class KvSplits(NamedTuple):
    """The results: softmaxes before the division. A tile with no live query is left unwritten.

    Without a work list, there is either one for each row or one for each split of a single row.
    """

    maxima: Float32[Array, "results G padded"]
    denominators: Float32[Array, "results G padded"]
    numerators: Float32[Array, "results G padded D"]
    work: WorkList | None


class _Queries(NamedTuple):
    """A tile of queries, and the positions that they may see."""

    values: Ref  # [64, D]
    top: Array  # The tile's first row among the row's queries.
    group: int  # The queries of one token.
    first: int
    start: Array
    end: Array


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
) -> KvSplits:
    """Launch the kernel. If the result is `folded`, each row has one result.

    For each KV head, `q` holds the `group` query heads of one token after another. It is padded to
    whole tiles, and the padding may hold anything.
    """
    keys = from_cache(pages.keys)
    values = from_cache(pages.values)
    q = q.astype(jnp.float32 if numerics.exact else jnp.bfloat16)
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
    scratch = mosaic.shared((ROWS, width), q.dtype), total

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
            queries = _Queries(q_tile, tile * ROWS, group, first, start, start + length)
            cores = TensorCores.of(own, spares, interpret)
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
                softmax = _add_page(softmax, queries, page * BLOCK, k, own_values, cores)
                if total is None:
                    return softmax
                ended = partial(end_split, total, lax.rem(page, splits))
                return lax.cond(page + splits >= count, ended, lambda same: same, softmax)

            def compute(run_pages: Callable[[Softmax], Softmax]) -> None:
                if total is not None:
                    total.store(empty_tile(strips))
                plgpu.barrier_wait(q_arrived)
                softmax = run_pages(empty_tile(strips))
                if total is None:
                    write(item, softmax)

            load_queries = partial(plgpu.copy_gmem_to_smem, q.at[row, head, own_queries])
            pl.when(pipeline.is_loader(tiling))(partial(load_queries, q_tile, q_arrived))
            streams = stream(keys, width, 0), stream(values, tiling.width, part)
            pipeline.run(
                one_page, end - begin, streams, tiling, scratch, compute, _LOADER_REGISTERS
            )

        @pl.when((begin < end) & (tile * ROWS < length * group))
        def _() -> None:
            spares = tensor_cores.spare_tiles(tiling, interpret)
            pipeline.allocate(run, (*scratch, plgpu.Barrier(), spares), tiling)

    shape = results, kv_heads, padded
    outputs = [mosaic.floats(*shape), mosaic.floats(*shape), mosaic.floats(*shape, width)]
    threads = pipeline.threads_for(tiling)
    kernel = mosaic.launch(attention, outputs, grid, interpret=interpret, threads=threads)
    maxima, denominators, numerators = kernel(q, keys, values, layer, tables, starts, lengths, work)
    return KvSplits(maxima, denominators, numerators, work)


def _add_page(
    softmax: Softmax, queries: _Queries, page_start: Array, k: Ref, v: Ref, cores: TensorCores
) -> Softmax:
    """Take one page into the online softmax."""
    q, top, group, first, start, end = queries
    terms = _EXACT_TERMS if q.dtype == jnp.float32 else 1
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
            return [usable(strip.astype(jnp.float32)).astype(jnp.bfloat16)]
        return tensor_cores.operand(v.at[:, pl.ds(index * VALUE_STRIP, VALUE_STRIP)], terms)

    def add_key_strip(index: Array, scores: Array) -> Array:
        size = min(key_strip, VALUE_STRIP)  # The terms of more would not fit in the registers.
        for at in range(0, key_strip, size):
            left = tensor_cores.operand(q.at[:, pl.ds(index * key_strip + at, size)], terms)
            right = tensor_cores.operand(k.at[:, pl.ds(index * key_strip, key_strip)], terms)
            scores += cores.product(left, [x[:, at : at + size] for x in right], transposed=True)
        return scores

    if not is_fp8:
        has_unusable = (page_start < first) | (page_start + BLOCK > start + 1)
        pl.when(has_unusable)(lambda: lax.fori_loop(0, len(softmax.numerator), zero_unusable, None))
    if is_fp8 or terms > 1:
        scores = lax.fori_loop(0, k.shape[1] // key_strip, add_key_strip, mosaic.filled(shape, 0))
    else:
        scores = cores.product([q], [k], transposed=True)
    positions = page_start + mosaic.indices(shape, 1)
    query = top + mosaic.indices(shape, 0)
    visible = (first <= positions) & (positions < end)
    # This is the causal mask. Row `query` belongs to position `start + query // group`.
    visible &= jnp.maximum(positions - start, 0) * group <= query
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
