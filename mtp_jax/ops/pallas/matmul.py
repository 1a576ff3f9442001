"""Matmuls by dense weights, and the parts that those by experts share.

A program streams 64 rows of a weight past a tile of tokens. The weight is the tensor core's left
operand, so a tile can be as low as 8 tokens. A token's sum runs along the inputs in steps that
depend on the weights' shapes alone. TMA reads zeros beyond an array's edge and writes nothing
there, so as a rule nothing is padded.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import SMS, Numerics
from mtp_jax.ops.dense import Gated, bfloat16_terms
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, plgpu
from mtp_jax.ops.storage import Fp8Weight, Matrix, unpack

_BUFFER_BYTES = 100 << 10  # For a program's pipeline, so that two programs fit a multiprocessor.
_MOST_STAGES = 6
_WORTH_SPLITTING = 16  # Steps. Fewer take about as long as a launch to add up their parts.
_TILING = 8  # TMA takes an array of fewer rows, or of a multiple; and so for the result's width.


def linear(
    x: Float32[Array, "T n"],
    weight: Matrix,
    numerics: Numerics,
    outputs: int | None = None,
    *,
    interpret: bool,
) -> Float32[Array, "T m"]:
    return reduce(jnp.add, linears(x, (weight,), numerics, outputs, interpret=interpret)[0])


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
    return reduce(jnp.add, linears(x, (weight,), numerics, needed=needed, interpret=interpret)[0])


@partial(jax.jit, static_argnames=("numerics", "outputs", "interpret"))
def linears(
    x: Float32[Array, "T n"],
    weights: Sequence[Matrix | Gated],
    numerics: Numerics,
    outputs: int | None = None,
    *,
    needed: Int32[Array, " 1"] | None = None,
    interpret: bool,
) -> list[Float32[Array, "parts T m"]]:
    """With `needed`, only that many of a weight's outputs are sure to be written."""
    halves = [tuple(weight) if isinstance(weight, Gated) else (weight,) for weight in weights]
    widths = [outputs or one[0].shape[0] for one in halves]
    ends = list(accumulate(pl.cdiv(width, ROWS) for width in widths))
    gated = any(len(one) > 1 for one in halves)
    tallest = 64 if numerics.exact or gated else 128  # More would not fit the registers.
    height = min(max(1 << (len(x) - 1).bit_length(), 8), tallest)

    # In decoding, few outputs would leave most of the card idle; so the inputs are split too.
    step = min(step_of(half) for one in halves for half in one)
    steps = x.shape[1] // step
    splits = 1
    if not numerics.prefill and steps > _WORTH_SPLITTING and not gated:
        divisors = (count for count in range(1, steps) if steps % count == 0)
        splits = next((count for count in divisors if count * ends[-1] >= SMS), steps)
    # Tiles that share a weight run side by side, so that it comes from memory once.
    grid = {"split": splits, "part": ends[-1], "tile": pl.cdiv(len(x), height)}

    def linear(x: Ref, stacks: Sequence[Sequence[Matrix]], needed: Ref | None, *outs: Ref) -> None:
        split, part, tile = map(lax.axis_index, grid)
        run = partial(multiply, x, tile, (height, step), interpret, split=split, splits=splits)

        def one_part(stacks: Sequence[Matrix], out: Ref, top: Array) -> None:
            store(run([(stack, 0, top) for stack in stacks]), out, split, tile, top)

        for own, out, start, end in zip(stacks, outs, [0, *ends], ends, strict=False):
            top = (part - start) * ROWS
            mine = (start <= part) & (part < end)
            if needed is not None:
                mine &= top < needed[0]
            pl.when(mine)(partial(one_part, own, out, top))

    stacks = [[_as_stack(half) for half in one] for one in halves]
    shapes = [
        mosaic.floats(
            splits, _whole(len(x)), _whole(width), narrow=len(one) > 1 and not numerics.exact
        )
        for one, width in zip(halves, widths, strict=True)
    ]
    terms = bfloat16_terms(_padded(x), 3 if numerics.exact else 1)
    outs = mosaic.launch(linear, shapes, grid, interpret=interpret)(terms, stacks, needed)
    pairs = zip(outs, widths, strict=True)
    return [out[:, : len(x), :width].astype(jnp.float32) for out, width in pairs]


def step_of(weight: Matrix) -> int:
    """Inputs in a step of the pipeline. They share a scale."""
    width = weight.block[1] if isinstance(weight, Fp8Weight) else weight.shape[-1]
    return 64 if width % 128 else 128


def typed(stack: Matrix) -> Matrix:
    """With its values as floats, which a kernel must be given."""
    return (
        stack.replace(values=unpack(stack.values))
        if isinstance(stack, Fp8Weight)
        else unpack(stack)
    )


def multiply(
    x: Ref,
    tile: Array,
    block: tuple[int, int],
    interpret: bool,
    halves: Sequence[tuple[Matrix, Array | int, Array]],
    split: Array | int = 0,
    splits: int = 1,
) -> Float32[Array, "64 height"]:
    """A tile of `x`, which is [terms, T, n], times 64 rows. If of two weights, the first gates.

    `block` is the tile's height and the step. Each half is a stack, its matrix, and the top row.
    """
    terms, _, inputs = x.shape
    height, step = block
    steps = inputs // step // splits
    values = [stack.values if isinstance(stack, Fp8Weight) else stack for stack, _, _ in halves]
    stage_bytes = step * (ROWS * sum(one.dtype.itemsize for one in values) + terms * height * 2)

    def one_step(index: tuple[Array], tokens: Ref, *rest: Any) -> list[Array]:
        *weights, sums = rest
        for half, (stack, matrix, top) in enumerate(halves):
            left = mosaic.operand(weights[half], terms)
            right = mosaic.planes(tokens)
            term = mosaic.product(left, right, transposed=True, interpret=interpret)
            if isinstance(stack, Fp8Weight):
                across = lax.div((split * steps + index[0]) * step, stack.block[1])
                term *= stack.scales[matrix, lax.div(top, stack.block[0]), across]
            sums[half] += term
        return sums

    def rows(ref: Ref, matrix: Array | int, top: Array) -> Any:
        shape = None, pl.Element(ROWS), step
        return mosaic.streamed(ref, shape, lambda i: (matrix, top, split * steps + i))

    sums = plgpu.emit_pipeline(
        one_step,
        grid=(steps,),
        in_specs=[
            mosaic.streamed(x, (terms, height, step), lambda i: (0, tile, split * steps + i)),
            *(rows(ref, *half[1:]) for ref, half in zip(values, halves, strict=True)),
        ],
        max_concurrent_steps=min(max(_BUFFER_BYTES // stage_bytes, 2), _MOST_STAGES),
        init_carry=[mosaic.filled((ROWS, height), 0) for _ in halves],
    )(x, *values)
    return mosaic.silu(sums[0]) * sums[1] if len(sums) > 1 else sums[0]


def store(
    result: Float32[Array, "64 height"], out: Ref, split: Array | int, tile: Array, top: Array
) -> None:
    """Into `out`, which is [splits, T, m], by way of shared memory, where it is transposed."""
    height = result.shape[1]
    _, tokens, width = out.shape

    def stage(staged: Ref) -> None:
        turned = plgpu.layout_cast(result.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        staged.transpose((1, 0))[...] = turned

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


def _whole(size: int) -> int:
    return size if size < _TILING else size + -size % _TILING


def _padded(x: Array) -> Array:
    return jnp.pad(x, ((0, _whole(len(x)) - len(x)), (0, 0)))


def _as_stack(weight: Matrix) -> Matrix:
    weight = weight if isinstance(weight, Fp8Weight) else _padded(weight)
    return typed(jax.tree.map(lambda array: array[None], weight))
