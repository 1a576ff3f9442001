"""The dense linear and the routed experts, which are one kernel.

A program streams 64 rows of a weight past a tile of tokens. The weight is the tensor core's left
operand, so a tile can be as low as 8 tokens. A token's sum runs along the inputs in steps that
depend on the weight's shape alone.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops import SMS, Regime
from mtp_jax.ops.dense import bfloat16_terms
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.mosaic import ROWS, Ref, plgpu
from mtp_jax.ops.storage import Matrix, Scaled, unpack
from mtp_jax.ops.tiles import Tiles

_BUFFER_BYTES = 100 << 10  # For a program's pipeline, so that two programs fit a multiprocessor.
_MOST_STAGES = 6


@partial(jax.jit, static_argnames=("regime", "outputs", "interpret"))
def linear(
    x: Float32[Array, "T n"],
    weight: Matrix,
    regime: Regime,
    outputs: int | None = None,
    *,
    interpret: bool,
) -> Float32[Array, "T m"]:
    tokens, wanted = len(x), outputs or weight.shape[0]
    outputs = min(weight.shape[0], pl.cdiv(wanted, ROWS) * ROWS)
    height = min(max(1 << (tokens - 1).bit_length(), 8), 64 if regime.exact else 128)
    x = jnp.pad(x, ((0, -tokens % height), (0, 0))).reshape(-1, height, x.shape[1])
    if not isinstance(weight, Scaled) and outputs < ROWS:
        weight = jnp.pad(weight, ((0, ROWS - outputs), (0, 0)))

    # In decoding, few outputs would leave most of the card idle; so the inputs are split too.
    steps, programs = weight.shape[1] // _step(weight), pl.cdiv(outputs, ROWS)
    divisors = [count for count in range(1, steps + 1) if steps % count == 0]
    splits = 1 if regime.prefill else next((n for n in divisors if n * programs >= SMS), steps)
    stack = jax.tree.map(lambda array: array[None], weight)
    parts = _matmul(x, stack, None, regime.exact, interpret, splits=splits, rows=max(outputs, ROWS))
    out = reduce(jnp.add, parts).reshape(-1, programs * ROWS)[:tokens]
    if outputs > ROWS and (edge := outputs % ROWS):  # The last program overlaps the one before.
        out = jnp.concatenate([out[:, :-ROWS], out[:, -edge:]], axis=1)
    return out[:, :wanted]


@partial(jax.jit, static_argnames=("regime", "interpret"))
def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    shares: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    regime: Regime,
    *,
    interpret: bool,
) -> Float32[Array, "T H"]:
    tiles = Tiles.of(chosen, live, down.shape[0], 64 if regime.prefill else 8)
    (inner,) = _matmul(x[tiles.tokens], gate_up, tiles, regime.exact, interpret, gated=True)
    (results,) = _matmul(inner, down, tiles, regime.exact, interpret)
    return tiles.mix(results, shares, live)


def _step(weight: Matrix) -> int:
    """Inputs in a step of the pipeline. They share a scale."""
    width = weight.block[1] if isinstance(weight, Scaled) else weight.shape[-1]
    return 64 if width % 128 else 128


def _matmul(
    x: Float32[Array, "tiles height n"],
    stack: Matrix,
    tiles: Tiles | None,
    exact: bool,
    interpret: bool,
    *,
    splits: int = 1,
    rows: int | None = None,
    gated: bool = False,
) -> Float32[Array, "splits tiles height m"]:
    """Each tile times its expert. If `gated`, the first half of the rows gates the second."""
    (count, height, inputs), step, terms = x.shape, _step(stack), 3 if exact else 1
    values = unpack(stack.values if isinstance(stack, Scaled) else stack)
    halves, steps = 1 + gated, inputs // step // splits
    outputs = (rows or stack.shape[1]) // halves
    stage_bytes = step * (halves * ROWS * values.dtype.itemsize + terms * height * 2)

    def kernel(x: Ref, values: Ref, extras: dict[str, Ref], out: Ref) -> None:
        tile, part, split = map(lax.axis_index, ("tile", "part", "split"))
        expert = extras["experts"][tile] if tiles else 0
        tops = [jnp.minimum(part * ROWS, outputs - ROWS) + half * outputs for half in range(halves)]

        def one_step(index: tuple[Array], tokens: Ref, *rest: Any) -> list[Array]:
            *weights, sums = rest
            for half, weight in enumerate(weights):
                left, right = mosaic.operand(weight, terms), mosaic.planes(tokens)
                term = mosaic.product(left, right, transposed=True, interpret=interpret)
                if isinstance(stack, Scaled):
                    down = lax.div(tops[half], stack.block[0])
                    term *= extras["scales"][expert, down, split * steps + index[0]]
                sums[half] += term
            return sums

        def rows_from(top: Array) -> Any:
            block = None, pl.Element(ROWS), step
            return mosaic.streamed(values, block, lambda i: (expert, top, split * steps + i))

        def run() -> None:
            tokens = mosaic.streamed(
                x, (terms, height, step), lambda i: (0, tile, split * steps + i)
            )
            sums = plgpu.emit_pipeline(
                one_step,
                grid=(steps,),
                in_specs=[tokens, *map(rows_from, tops)],
                max_concurrent_steps=min(max(_BUFFER_BYTES // stage_bytes, 2), _MOST_STAGES),
                init_carry=[mosaic.filled((ROWS, height), 0) for _ in tops],
            )(x, *[values] * halves)
            result = mosaic.silu(sums[0]) * sums[1] if gated else sums[0]
            out[split, tile, pl.ds(part * ROWS, ROWS)] = result

        pl.when(tile < extras["count"][0] if tiles else True)(run)

    kernel.__name__ = "expert_matmul" if tiles else "linear"
    extras = {"scales": stack.scales} if isinstance(stack, Scaled) else {}
    if tiles:
        extras |= {"experts": tiles.experts, "count": tiles.count[None]}
    parts = pl.cdiv(outputs, ROWS)
    # Tiles that share a weight run side by side, so that it comes from memory once.
    grid = {"split": splits, "part": parts, "tile": count}
    return mosaic.launch(
        kernel, mosaic.floats(splits, count, parts * ROWS, height), grid, interpret=interpret
    )(bfloat16_terms(x.reshape(-1, inputs), terms), values, extras).swapaxes(2, 3)
