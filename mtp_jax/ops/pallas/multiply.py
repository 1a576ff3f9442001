"""The inside of a matmul kernel, which the dense layers and the experts share.

A program streams slabs of 64 weight rows past a tile of tokens. The weight is the tensor core's
left operand, so a tile can have as few as 8 tokens. A token's sum runs along the inputs in steps
that depend only on the weights' shapes, which makes it independent of the batch and of the tiling.
TMA reads zeros beyond an array's edge and writes nothing there, so most arrays need no padding.
On a card without TMA, weights must have whole slabs and tokens whole tiles.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import architecture, mosaic, pipeline, results, tensor_cores
from mtp_jax.ops.pallas.mosaic import MIN_TOKENS, ROWS, Ref
from mtp_jax.ops.pallas.results import Target
from mtp_jax.ops.pallas.slabs import Slab, add_step
from mtp_jax.ops.pallas.tensor_cores import TensorCores
from mtp_jax.ops.pallas.tuning import Tiling
from mtp_jax.ops.pallas.weights import smallest_step, tile_share

# `cp.async` shares a tile out among four warps, in pieces of 8 tokens and 64 inputs.
_MIN_COPIED = 4 * MIN_TOKENS * 64
_WIDEST_STEP = 128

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


def fitted(tiling: Tiling, weights: Any, numerics: Numerics, interpret: bool) -> Tiling:
    """The terms of float32 leave room only for small tiles, and rows' own scales take registers."""
    card = architecture.target()
    fewest = _MIN_COPIED // smallest_step(weights)
    if not card.has_tma:
        tiling = tiling._replace(tokens=max(tiling.tokens, fewest))
    if numerics.exact:
        most = 64 if card.has_wgmma else fewest
        return Tiling(min(tiling.tokens, most), ROWS, min(tiling.stages, 2))
    if not card.has_tma and tile_share(weights) < 1:  # The copies' addresses take registers too.
        tiling = tiling._replace(tokens=min(tiling.tokens, 32))
    if tiling.warpgroups > 1:
        tiling = tiling._replace(
            tokens=max(round(tiling.tokens * tile_share(weights)) // 16, 1) * 16
        )
    return tiling if pipeline.can_specialise(interpret) else tiling._replace(warpgroups=1)


def can_prepare(inputs: int, numerics: Numerics) -> bool:
    """Whether a `Prepared` tile leaves shared memory for a step of two slabs, and their results."""
    tile = tensor_cores.terms_of(numerics) * MIN_TOKENS * inputs * 2
    slabs = 2 * ROWS * _WIDEST_STEP * (4 if numerics.exact else 2)
    return tile + slabs + MIN_TOKENS * ROWS * 4 <= pipeline.shared_bytes()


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
    is_streamed = isinstance(tokens, Streamed)
    height = tiling.tokens // tiling.warpgroups if is_streamed else MIN_TOKENS
    tile = tokens.tile if isinstance(tokens, Streamed) else 0

    def stream_slab(slab: Slab) -> pipeline.Stream:
        top = slab.top
        if not architecture.target().has_tma:  # A slab beyond the matrix is never stored.
            top = jnp.minimum(top, slab.stack.values.shape[1] - ROWS)
        return pipeline.Stream(
            slab.stack.values,
            (None, pl.Element(ROWS), span.step // slab.stack.inputs_per_value),
            lambda step: (slab.matrix, top, span.split * steps + step),
        )

    def stream_term(x: Ref, term: int) -> pipeline.Stream:
        block = None, tiling.tokens, span.step
        return pipeline.Stream(x, block, lambda step: (term, tile, span.split * steps + step))

    def zeros() -> _Sums:
        return [mosaic.filled((ROWS, height), 0) for _ in slabs]

    def fold(sums: _Sums, totals: _Sums) -> tuple[_Sums, _Sums]:
        return zeros(), [total + no_fma(run) for total, run in zip(totals, sums, strict=True)]

    def one_step(
        cores: TensorCores, prepared: Ref, index: tuple[Array], *refs: Any
    ) -> tuple[_Sums, _Sums]:
        (step,) = index
        *blocks, (sums, totals) = refs
        weights = blocks[: len(slabs)]
        if isinstance(tokens, Prepared):
            pl.when(step == 0)(partial(_prepare, tokens, prepared))
            x = mosaic.planes(prepared.at[:, :, pl.ds(step * span.step, span.step)])
        else:
            own = pl.ds(pipeline.warpgroup(tiling) * height, height)
            x = [term.at[own] for term in blocks[len(slabs) :]]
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
        outputs = totals or sums
        if len(target.tops) < len(outputs):
            outputs = [mosaic.silu(outputs[0]) * outputs[1]]
        own = pipeline.warpgroup(tiling)
        for output, top in zip(outputs, target.tops, strict=True):
            results.store(output, staging.at[own], target, tile * tiling.tokens + own * height, top)

    def run(staging: Ref, prepared: Ref, spares: Ref) -> None:
        cores = tensor_cores.of_warpgroup(pipeline.warpgroup(tiling), spares, interpret)
        body = partial(one_step, cores, prepared)
        pipeline.run(body, steps, streams, tiling, scratch, partial(compute, staging))

    streams = [stream_slab(slab) for slab in slabs]
    prepared = None
    if isinstance(tokens, Prepared):
        prepared = mosaic.shared((tokens.terms, MIN_TOKENS, inputs), jnp.bfloat16)
    else:
        streams += [stream_term(tokens.x, term) for term in range(tokens.x.shape[0])]
    staging = results.staging(target.out, tiling.warpgroups, height)
    scratch = staging, prepared, tensor_cores.spare_tiles(tiling, interpret)
    pipeline.allocate(run, scratch, tiling)


def _prepare(tokens: Prepared, tile: Ref) -> None:
    tokens.fill(tile)
    mosaic.fence()  # This shows the writes to the tensor cores.
