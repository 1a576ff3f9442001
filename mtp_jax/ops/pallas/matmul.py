"""The matmul kernel for dense layers, and the parts of it that the experts' kernel uses too.

Each program streams 64 rows of a weight past a tile of tokens. The weight is the tensor core's left
operand, so a tile can have as few as 8 tokens. A token's sum runs along the inputs in steps that
depend only on the weights' shapes, which makes it independent of the batch. TMA reads zeros beyond
an array's edge and writes nothing there, so most arrays need no padding.

A long sum is cut into splits. With few tokens each split has its own program, so that the card is
full, and the caller adds them up. With many, one program adds them up, in the same order.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32, Shaped

from mtp_jax.ops import SMS, Numerics
from mtp_jax.ops.dense import Gated, bfloat16_terms, no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, plgpu
from mtp_jax.ops.pallas.weights import KernelWeight, kernel_weight
from mtp_jax.quant import Matrix, QuantizedWeight
from mtp_jax.quant.layered import one_layer

_BUFFER_BYTES = 100 << 10  # For one program's pipeline, so that two programs fit a multiprocessor.
_MAX_STAGES = 6
# A sum of this many steps takes about as long as the extra launch that would add up its splits.
_MAX_UNSPLIT_STEPS = 16
# More tokens than this fill the card by themselves, and writing every split would only cost time.
_MAX_SPLIT_TOKENS = 256
# TMA needs an array's rows, and a result's width, to be fewer than this or a multiple of it.
_TILING = 8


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
) -> list[Float32[Array, "splits T _m"]]:
    """Several projections of `x` in one launch, each as split-K partial sums.

    With `needed`, only that many of each weight's outputs are sure to be written.
    """
    # A projection is one matrix, or a gate and the matrix that it gates.
    projections = [tuple(weight) if isinstance(weight, Gated) else (weight,) for weight in weights]
    widths = [outputs or matrices[0].shape[0] for matrices in projections]
    # Each projection is cut into parts of 64 outputs, which are numbered through all of them.
    ends = list(accumulate(pl.cdiv(width, ROWS) for width in widths))
    starts = [0, *ends[:-1]]
    gated = any(isinstance(weight, Gated) for weight in weights)
    max_height = 64 if numerics.exact or gated else 128  # More would not fit in the registers.
    height = min(max(1 << (len(x) - 1).bit_length(), 8), max_height)
    stacks = [[_padded_weight(matrix) for matrix in matrices] for matrices in projections]
    step = min(stack.step for own in stacks for stack in own)
    count = 1 if gated else _split_count(x.shape[1] // step, ends[-1])
    splits, folds = (count, 1) if len(x) <= _MAX_SPLIT_TOKENS else (1, count)
    # Tiles that share a weight run side by side, so that it comes from memory once.
    grid = {"split": splits, "part": ends[-1], "tile": pl.cdiv(len(x), height)}

    def linear(
        x: Ref, stacks: Sequence[Sequence[KernelWeight]], needed: Ref | None, *outs: Ref
    ) -> None:
        split, part, tile = map(lax.axis_index, grid)

        def one_part(own: Sequence[KernelWeight], out: Ref, top: Array) -> None:
            halves = [(stack, stack.layer.value, top) for stack in own]
            result = multiply(x, tile, (height, step), interpret, halves, split, splits, folds)
            store(result, out, split, tile, top)

        for own, out, start, end in zip(stacks, outs, starts, ends, strict=True):
            top = (part - start) * ROWS
            is_mine = (start <= part) & (part < end)
            if needed is not None:
                is_mine &= top < needed[0]
            pl.when(is_mine)(partial(one_part, own, out, top))

    shapes = []
    for matrices, width in zip(projections, widths, strict=True):
        narrow = len(matrices) > 1 and not numerics.exact
        shapes.append(mosaic.floats(splits, _tma_size(len(x)), _tma_size(width), narrow=narrow))
    terms = bfloat16_terms(_pad_for_tma(x), 3 if numerics.exact else 1)
    outs = mosaic.launch(linear, shapes, grid, interpret=interpret)(terms, stacks, needed)
    return [
        out[:, : len(x), :width].astype(jnp.float32)
        for out, width in zip(outs, widths, strict=True)
    ]


def _split_count(steps: int, parts: int) -> int:
    """Into how many splits a sum is cut, so that even one tile gives every multiprocessor work."""
    if steps <= _MAX_UNSPLIT_STEPS:
        return 1
    for count in range(1, steps):
        if steps % count == 0 and count * parts >= SMS:
            return count
    return steps


def multiply(
    x: Ref,
    tile: Array,
    block: tuple[int, int],
    interpret: bool,
    halves: Sequence[tuple[KernelWeight, Array, Array]],
    split: Array | int = 0,
    splits: int = 1,
    folds: int = 1,
) -> Float32[Array, "64 height"]:
    """Inside a kernel, multiply one tile of `x`, which is [terms, T, n], by 64 rows of a weight.

    `block` is the tile's height and the number of inputs in a step. Each of `halves` gives a stack,
    the index of a matrix in it, and the first row. If there are two, the first gates the second.

    The result covers one `split` of the inputs, out of `splits`. With `folds`, that many runs of
    them are each summed from zero and then added up in order, as separate splits would be.
    """
    terms, _, inputs = x.shape
    height, step = block
    steps = inputs // step // splits
    values = [stack.values for stack, _, _ in halves]
    stage_bytes = step * (ROWS * sum(ref.dtype.itemsize for ref in values) + terms * height * 2)

    def zeros() -> list[Array]:
        return [mosaic.filled((ROWS, height), 0) for _ in halves]

    def fold(sums: list[Array], totals: list[Array]) -> tuple[list[Array], list[Array]]:
        return zeros(), [total + no_fma(run) for total, run in zip(totals, sums, strict=True)]

    def one_step(index: tuple[Array], tokens: Ref, *rest: Any) -> tuple[list[Array], list[Array]]:
        *weights, (sums, totals) = rest
        for half, (stack, matrix, top) in enumerate(halves):
            left = mosaic.operand(weights[half], terms)
            right = mosaic.planes(tokens)
            term = mosaic.product(left, right, transposed=True, interpret=interpret)
            if stack.scales is not None:
                across = lax.div((split * steps + index[0]) * step, stack.block[1])
                term *= stack.scales[matrix, lax.div(top, stack.block[0]), across]
            sums[half] += term
        if folds == 1:
            return sums, totals
        ends_a_run = lax.rem(index[0] + 1, steps // folds) == 0
        return lax.cond(ends_a_run, fold, lambda *both: both, sums, totals)

    def stream_rows(stack: KernelWeight, matrix: Array, top: Array) -> Any:
        shape = (None, pl.Element(ROWS), step)
        return mosaic.streamed(stack.values, shape, lambda i: (matrix, top, split * steps + i))

    token_spec = mosaic.streamed(x, (terms, height, step), lambda i: (0, tile, split * steps + i))
    weight_specs = [stream_rows(stack, matrix, top) for stack, matrix, top in halves]
    sums, totals = plgpu.emit_pipeline(
        one_step,
        grid=(steps,),
        in_specs=[token_spec, *weight_specs],
        max_concurrent_steps=min(max(_BUFFER_BYTES // stage_bytes, 2), _MAX_STAGES),
        init_carry=(zeros(), zeros() if folds > 1 else []),
    )(x, *values)
    results = totals or sums
    return mosaic.silu(results[0]) * results[1] if len(results) > 1 else results[0]


def store(
    result: Float32[Array, "64 height"], out: Ref, split: Array | int, tile: Array, top: Array
) -> None:
    """Write a result of `multiply` to `out`, [splits, T, m], transposing it in shared memory."""
    height = result.shape[1]
    _, tokens, width = out.shape

    def stage(staged: Ref) -> None:
        transposed = plgpu.layout_cast(result.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        staged.transpose((1, 0))[...] = transposed

    def by_tma(staged: Ref) -> None:
        stage(staged)
        plgpu.commit_smem()
        target = out.at[split, pl.ds(tile * height, height), pl.ds(top, ROWS)]
        plgpu.copy_smem_to_gmem(staged, target)
        plgpu.wait_smem_to_gmem(0)

    def one_by_one(staged: Ref) -> None:
        def copy(row: Array, _: None) -> None:
            for column in range(width):
                out[split, tile * height + row, column] = staged[row, column]

        stage(staged)
        lax.fori_loop(0, jnp.minimum(tokens - tile * height, height), copy, None)
        plgpu.commit_smem()  # A later pipeline may load into the same shared memory.

    if width < _TILING:
        pl.run_scoped(one_by_one, plgpu.SMEM((height, ROWS), out.dtype))
    else:
        pl.run_scoped(by_tma, mosaic.shared((height, ROWS), out.dtype, math.gcd(width, ROWS)))


def _tma_size(size: int) -> int:
    """The smallest size, from `size` up, that TMA accepts."""
    return size if size < _TILING else size + -size % _TILING


def _pad_for_tma(x: Shaped[Array, "rows n"]) -> Shaped[Array, "padded n"]:
    return jnp.pad(x, ((0, _tma_size(len(x)) - len(x)), (0, 0)))


def _padded_weight(weight: Matrix) -> KernelWeight:
    """If TMA does not accept a matrix's number of rows, copy that one matrix and pad it."""
    rows = weight.shape[0]
    if _tma_size(rows) > rows:
        matrix = one_layer(weight)
        if not isinstance(matrix, QuantizedWeight):  # Which has whole blocks.
            weight = _pad_for_tma(matrix)
    return kernel_weight(weight)
