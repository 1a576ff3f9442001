"""The matmul kernel for dense layers. `multiply` describes what each of its programs does.

A long sum is cut into splits. With few tokens each split has its own program, so that the card is
full, and the caller adds them up. With many, one program adds them up, in the same order.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32, Shaped

from mtp_jax.ops import SMS, Numerics
from mtp_jax.ops.dense import Gated, bfloat16_terms
from mtp_jax.ops.pallas import architecture, mosaic, pipeline, tuning
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import MIN_TOKENS, ROWS, Ref
from mtp_jax.ops.pallas.multiply import (
    Prepared,
    Span,
    Streamed,
    fitted,
    multiply,
)
from mtp_jax.ops.pallas.results import Target
from mtp_jax.ops.pallas.slabs import Slab
from mtp_jax.ops.pallas.tensor_cores import terms_of
from mtp_jax.ops.pallas.tuning import Tiling
from mtp_jax.ops.pallas.weights import KernelWeight, kernel_weight
from mtp_jax.quant import Matrix
from mtp_jax.quant.layered import one_layer

# A sum of this many steps takes about as long as the extra launch that would add up its splits.
_MAX_UNSPLIT_STEPS = 16
# More tokens than this fill the card by themselves, and writing every split would only cost time.
_MAX_SPLIT_TOKENS = 256
# This many tiles of tokens stay in the L2 cache while the whole weight goes past them.
_TILES_PER_BAND = 12


class Computed(NamedTuple):
    """An input of at most 8 tokens, of which each program computes the slice that it needs."""

    shape: tuple[int, int]
    operands: Any
    # This takes references to the operands, the tile to fill, the index of the slice's first input,
    # and whether the program is the first of those with that slice.
    fill: Callable[[Any, Ref, Array, Array], None]


def linear(
    x: Float32[Array, "T n"],
    weight: Matrix,
    numerics: Numerics,
    outputs: int | None = None,
    *,
    interpret: bool,
) -> Float32[Array, "T m"]:
    (partial_sums,) = linears(x, (weight,), numerics, outputs, interpret=interpret)
    return reduce(jnp.add, partial_sums)


def shortlist_linear(
    x: Float32[Array, "T n"],
    weight: Matrix,
    whole: Bool[Array, ""],
    numerics: Numerics,
    outputs: int,
    *,
    interpret: bool,
) -> Float32[Array, "T m"]:
    """The grid covers the whole weight, and the programs that are not needed return at once."""
    needed = jnp.where(whole, weight.shape[0], outputs)[None]
    (partial_sums,) = linears(x, (weight,), numerics, needed=needed, interpret=interpret)
    return reduce(jnp.add, partial_sums)


@jit("numerics", "outputs", "interpret")
def linears(
    x: Float32[Array, "T n"],
    weights: Sequence[Matrix | Gated],
    numerics: Numerics,
    outputs: int | None = None,
    *,
    needed: Int32[Array, " 1"] | None = None,
    interpret: bool,
) -> list[Float32[Array, "_splits T _m"]]:
    return project(x, weights, numerics, outputs, needed=needed, interpret=interpret)


def project(
    x: Float32[Array, "T n"] | Computed,
    weights: Sequence[Matrix | Gated],
    numerics: Numerics,
    outputs: int | None = None,
    *,
    needed: Int32[Array, " 1"] | None = None,
    splits: int | None = None,
    interpret: bool,
) -> list[Float32[Array, "_splits T _m"]]:
    """Several projections of `x` in one launch, each as split-K partial sums.

    With `needed`, only that many of each weight's outputs are sure to be written. `splits` replaces
    the number that `split_count` gives.
    """
    tokens, inputs = x.shape
    # A projection is one matrix, or a gate and the matrix that it gates.
    projections = [tuple(weight) if isinstance(weight, Gated) else (weight,) for weight in weights]
    widths = [outputs or matrices[0].shape[0] for matrices in projections]
    stacks = [[_padded_weight(matrix) for matrix in matrices] for matrices in projections]
    step = min(stack.step for own in stacks for stack in own)
    gated = any(isinstance(weight, Gated) for weight in weights)
    count = 1 if gated else splits or split_count(inputs // step, widths)
    planes, folds = (count, 1) if tokens <= _MAX_SPLIT_TOKENS else (1, count)
    name = "gated_linear" if gated else "folded_linear" if folds > 1 else "linear"
    tiling = tuning.required_tiling(name, tokens, (inputs, sum(widths)))
    tiling = fitted(tiling, weights, numerics, interpret)
    if isinstance(x, Computed):
        tiling = Tiling(MIN_TOKENS, tiling.width, tiling.stages)
    # Each projection is cut into parts, which are numbered through all of them.
    part_widths = [ROWS if len(own) > 1 else tiling.width for own in stacks]
    ends = list(accumulate(map(pl.cdiv, widths, part_widths)))
    tiles = pl.cdiv(tokens, tiling.tokens)
    bands = pl.cdiv(tiles, _TILES_PER_BAND)
    # Tiles that share a weight run side by side, so that it comes from memory once for each band.
    grid = {"band": bands, "split": planes, "part": ends[-1], "tile": pl.cdiv(tiles, bands)}

    def linear(
        operands: Any, stacks: Sequence[Sequence[KernelWeight]], needed: Ref | None, *outs: Ref
    ) -> None:
        band, split, part, tile = map(lax.axis_index, grid)
        tile += band * grid["tile"]
        source: Streamed | Prepared = Streamed(operands, tile)
        if isinstance(x, Computed):
            place = split * (inputs // planes), part == 0
            source = Prepared(terms_of(numerics), lambda ref: x.fill(operands, ref, *place))

        def one_part(own: Sequence[KernelWeight], out: Ref, tops: list[Array]) -> None:
            slabs = [Slab(stack, stack.layer.value, top) for stack in own for top in tops]
            span = Span(step, split, planes, folds)
            multiply(source, slabs, span, Target(out, split, tops), tiling, interpret)

        for own, out, size, start, end in zip(
            stacks, outs, part_widths, [0, *ends[:-1]], ends, strict=True
        ):
            tops = [(part - start) * size + row for row in range(0, min(size, out.shape[2]), ROWS)]
            is_mine = (start <= part) & (part < end) & (tile < tiles)
            if needed is not None:
                is_mine &= tops[0] < needed[0]
            pl.when(is_mine)(partial(one_part, own, out, tops))

    shapes = []
    for matrices, width in zip(projections, widths, strict=True):
        narrow = len(matrices) > 1 and not numerics.exact
        shapes.append(mosaic.floats(planes, _tma_size(tokens), _output_width(width), narrow=narrow))
    if isinstance(x, Computed):
        operands = x.operands
    else:
        operands = bfloat16_terms(pad_tokens(x, tiling), terms_of(numerics))
    threads = pipeline.threads_for(tiling)
    kernel = mosaic.launch(linear, shapes, grid, interpret=interpret, threads=threads)
    return [
        out[:, :tokens, :width].astype(jnp.float32)
        for out, width in zip(kernel(operands, stacks, needed), widths, strict=True)
    ]


def split_count(steps: int, widths: Sequence[int]) -> int:
    """Into how many splits a sum of so many steps is cut, for projections of these widths."""
    slabs = sum(pl.cdiv(width, ROWS) for width in widths)
    is_large_and_narrow = steps * slabs >= SMS and slabs < SMS // 4
    return splits_to_fill(steps, widths) if steps > _MAX_UNSPLIT_STEPS or is_large_and_narrow else 1


def splits_to_fill(steps: int, widths: Sequence[int]) -> int:
    """The fewest splits with which even one tile gives every multiprocessor work."""
    slabs = sum(pl.cdiv(width, ROWS) for width in widths)
    enough = (count for count in range(1, steps) if steps % count == 0 and count * slabs >= SMS)
    return next(enough, steps)


def _tma_size(size: int) -> int:
    """The smallest size, from `size` up, that TMA accepts."""
    return size if size < MIN_TOKENS else size + -size % MIN_TOKENS


def _output_width(width: int) -> int:
    if width < MIN_TOKENS or architecture.target().has_tma:
        return _tma_size(width)
    return width + -width % ROWS


def pad_tokens(x: Shaped[Array, "rows n"], tiling: Tiling) -> Shaped[Array, "padded n"]:
    """Pad tokens so that they can be loaded in these tiles."""
    has_tma = architecture.target().has_tma
    padding = _tma_size(len(x)) - len(x) if has_tma else -len(x) % tiling.tokens
    return jnp.pad(x, ((0, padding), (0, 0)))


def _padded_weight(weight: Matrix) -> KernelWeight:
    """Copy and pad a matrix whose rows cannot be loaded, or whose rows' scales end in a slab."""
    stack = kernel_weight(weight)
    rows = weight.shape[0]
    if not architecture.target().has_tma:
        padding = -rows % ROWS
    elif stack.scales is None:
        padding = _tma_size(rows) - rows
    else:
        padding = -rows % ROWS if stack.block[0] == 1 else 0
    if not padding:
        return stack
    return kernel_weight(
        jax.tree.map(lambda x: jnp.pad(x, ((0, padding), (0, 0))), one_layer(weight))
    )
