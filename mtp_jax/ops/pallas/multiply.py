"""The inside of a matmul kernel, which the dense layers and the experts share.

A program streams slabs of 64 weight rows past a tile of tokens. The weight is the tensor core's
left operand, so a tile can have as few as 8 tokens. A token's sum runs along the inputs in steps
that depend only on the weights' shapes, which makes it independent of the batch and of the tiling.
TMA reads zeros beyond an array's edge and writes nothing there, so most arrays need no padding.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic, pipeline, tensor_cores
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, plgpu
from mtp_jax.ops.pallas.slabs import Slab, add_step
from mtp_jax.ops.pallas.tensor_cores import TensorCores
from mtp_jax.ops.pallas.tuning import Tiling
from mtp_jax.ops.pallas.weights import tile_share

MIN_TOKENS = 8
"""The fewest tokens that the tensor cores take. TMA needs an array's rows, and a result's width, to
be fewer than this or a multiple of it."""

_MAX_STAGED = 48  # The most tokens whose results a warpgroup holds in shared memory at once.

_Sums = list[Array]


class Streamed(NamedTuple):
    """Tokens that are loaded along with the weight."""

    x: Ref  # [terms, T, n]
    tile: Array


class Prepared(NamedTuple):
    """Up to 8 tokens that the program computes itself, while its first weights are loaded."""

    terms: int
    fill: Callable[[Ref], None]  # Fills the tile, [terms, 8, the span's inputs], using `put`.


class Span(NamedTuple):
    """The inputs that a program sums over: one `split` of them, out of `splits`.

    With `folds`, that many runs of them are each summed from zero and then added up in order, as
    separate splits would be.
    """

    step: int  # The inputs in one step of the pipeline.
    split: Array | int = 0
    splits: int = 1
    folds: int = 1


class Target(NamedTuple):
    """Where the results go. With fewer `tops` than slabs, the first slab gates the second."""

    out: Ref  # [planes, T, m]
    plane: Array | int
    tops: Sequence[Array]


def terms_of(numerics: Numerics) -> int:
    """The number of bfloat16 terms that stand for an activation."""
    return 3 if numerics.exact else 1


def fitted(tiling: Tiling, weights: Any, numerics: Numerics, interpret: bool) -> Tiling:
    """The terms of float32 leave room only for small tiles, and rows' own scales take registers."""
    if numerics.exact:
        return Tiling(min(tiling.tokens, 64), ROWS, min(tiling.stages, 2))
    if tiling.warpgroups > 1:
        tiling = tiling._replace(
            tokens=max(round(tiling.tokens * tile_share(weights)) // 16, 1) * 16
        )
    return tiling if pipeline.can_specialise(interpret) else tiling._replace(warpgroups=1)


def put(tile: Ref, start: int, x: Float32[Array, "tokens n"]) -> None:
    """Write some inputs of a `Prepared` tile. `x` is in the layout `BY_CHANNEL`."""
    if len(x) < MIN_TOKENS:
        padding = mosaic.filled((MIN_TOKENS - len(x), x.shape[1]), 0, mosaic.BY_CHANNEL)
        x = jnp.concatenate([x, padding])
    for index, term in enumerate(tensor_cores.split(no_fma(x), tile.shape[0])):
        tile[index, :, pl.ds(start, x.shape[1])] = term


def multiply(
    tokens: Streamed | Prepared,
    slabs: Sequence[Slab],
    span: Span,
    target: Target,
    tiling: Tiling,
    interpret: bool,
) -> None:
    """Multiply a tile of tokens by the slabs, and store the results.

    Several warpgroups divide the tile's tokens among themselves.
    """
    inputs = slabs[0].stack.inputs // span.splits
    steps = inputs // span.step
    height = max(tiling.tokens, MIN_TOKENS) // tiling.warpgroups
    tile = tokens.tile if isinstance(tokens, Streamed) else 0

    def stream_slab(slab: Slab) -> pipeline.Stream:
        return pipeline.Stream(
            slab.stack.values,
            (None, pl.Element(ROWS), span.step // slab.stack.inputs_per_value),
            lambda step: (slab.matrix, slab.top, span.split * steps + step),
        )

    def zeros() -> _Sums:
        return [mosaic.filled((ROWS, height), 0) for _ in slabs]

    def fold(sums: _Sums, totals: _Sums) -> tuple[_Sums, _Sums]:
        return zeros(), [total + no_fma(run) for total, run in zip(totals, sums, strict=True)]

    def one_step(
        cores: TensorCores, prepared: Ref, index: tuple[Array], *refs: Any
    ) -> tuple[_Sums, _Sums]:
        (step,) = index
        *weights, (sums, totals) = refs
        if isinstance(tokens, Prepared):
            pl.when(step == 0)(partial(_prepare, tokens, prepared))
            x = prepared.at[:, :, pl.ds(step * span.step, span.step)]
        else:
            x = weights.pop().at[:, pl.ds(pipeline.warpgroup(tiling) * height, height)]
        first_input = (span.split * steps + step) * span.step
        sums = [
            add_step(total, slab, weight, x, first_input, cores)
            for total, slab, weight in zip(sums, slabs, weights, strict=True)
        ]
        if span.folds == 1:
            return sums, totals
        ends_a_run = lax.rem(step + 1, steps // span.folds) == 0
        return lax.cond(ends_a_run, fold, lambda *both: both, sums, totals)

    def compute(staging: Ref, run: Callable[..., tuple[_Sums, _Sums]]) -> None:
        sums, totals = run((zeros(), zeros() if span.folds > 1 else []))
        results = totals or sums
        if len(target.tops) < len(results):
            results = [mosaic.silu(results[0]) * results[1]]
        own = pipeline.warpgroup(tiling)
        for result, top in zip(results, target.tops, strict=True):
            _store(result, staging.at[own], target, tile * tiling.tokens + own * height, top)

    def run(staging: Ref, prepared: Ref, spares: Ref) -> None:
        cores = TensorCores.of(pipeline.warpgroup(tiling), spares, interpret)
        body = partial(one_step, cores, prepared)
        pipeline.run(body, steps, streams, tiling, scratch, partial(compute, staging))

    streams = [stream_slab(slab) for slab in slabs]
    prepared = None
    if isinstance(tokens, Prepared):
        prepared = mosaic.shared((tokens.terms, MIN_TOKENS, inputs), jnp.bfloat16)
    else:
        block = tokens.x.shape[0], tiling.tokens, span.step
        streams.append(
            pipeline.Stream(tokens.x, block, lambda i: (0, tile, span.split * steps + i))
        )
    staging = _staging(target.out, tiling.warpgroups, height)
    scratch = staging, prepared, tensor_cores.spare_tiles(tiling, interpret)
    pipeline.allocate(run, scratch, tiling)


def _prepare(tokens: Prepared, tile: Ref) -> None:
    tokens.fill(tile)
    plgpu.commit_smem()  # This shows the writes to the tensor cores.


def _staging(out: Ref, warpgroups: int, height: int) -> Any:
    """Describe the shared memory in which each warpgroup transposes its results."""
    tokens = next(count for count in range(_MAX_STAGED, 0, -MIN_TOKENS) if height % count == 0)
    shape = warpgroups, tokens, ROWS
    if out.shape[2] < MIN_TOKENS:
        return plgpu.SMEM(shape, out.dtype)
    return mosaic.shared(shape, out.dtype, math.gcd(out.shape[2], ROWS))


def _store(
    result: Float32[Array, "64 height"], staged: Ref, target: Target, first: Array | int, top: Array
) -> None:
    """Write a slab's results for the tokens from `first` onwards."""
    out = target.out.at[target.plane]
    tokens, width = out.shape
    count = staged.shape[0]

    def store_some(some: Array, first: Array | int) -> None:
        def copy(row: Array, _: None) -> None:
            for column in range(width):
                out[first + row, column] = staged[row, column]

        transposed = plgpu.layout_cast(some.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        staged.transpose((1, 0))[...] = transposed
        if width < MIN_TOKENS:
            lax.fori_loop(0, jnp.minimum(tokens - first, count), copy, None)
            plgpu.commit_smem()  # A later pipeline may load into the same shared memory.
        else:
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged, out.at[pl.ds(first, count), pl.ds(top, ROWS)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    for start in range(0, result.shape[1], count):
        is_inside = (first + start < tokens) & (top < width)
        pl.when(is_inside)(partial(store_some, result[:, start : start + count], first + start))
    plgpu.wait_smem_to_gmem(0)
