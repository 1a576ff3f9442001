"""A DeltaNet's gated norm and its output projection.

With few tokens this is one launch, in which each program of the matmul normalises the heads that
its split covers. Otherwise `delta_norm` runs first. Its grid is (tile of tokens, value head).
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.delta_gates import GatedNorm
from mtp_jax.ops.pallas import delta_rule as rule
from mtp_jax.ops.pallas import matmul, mosaic, multiply
from mtp_jax.ops.pallas.delta_rule import HEAD_DIM
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import BY_CHANNEL, Ref, load
from mtp_jax.ops.pallas.weights import kernel_weight
from mtp_jax.quant import Layered, Matrix

_MAX_FUSED_ROWS = 32  # A program of the matmul normalises at most so many heads of tokens.


@jit("numerics", "interpret")
def delta_output(
    norm: GatedNorm, weight: Matrix, numerics: Numerics, *, interpret: bool
) -> Float32[Array, "_splits T H"]:
    tokens, heads, _ = norm.read.shape
    norm = norm.replace(gain=Layered.of(norm.gain))
    outputs, inputs = weight.shape
    splits = matmul.split_count(inputs // kernel_weight(weight).step, [outputs])
    is_small = tokens <= mosaic.MIN_TOKENS and tokens * heads <= _MAX_FUSED_ROWS * splits
    x: Array | matmul.Computed
    if is_small and heads % splits == 0 and multiply.can_prepare(inputs // splits, numerics):
        x = matmul.Computed((tokens, inputs), norm, partial(_fill_tile, interpret=interpret))
    else:
        x = _normalise(norm, numerics, interpret).reshape(tokens, inputs)
    return matmul.project(x, (weight,), numerics, interpret=interpret)[0]


def _fill_tile(norm: GatedNorm, tile: Ref, start: Array, _: Array, *, interpret: bool) -> None:
    heads = [lax.div(start, HEAD_DIM) + index for index in range(tile.shape[2] // HEAD_DIM)]
    normed = _gated_norm(norm, slice(None), heads, interpret)
    for index, one in enumerate(normed):
        multiply.put(tile, index * HEAD_DIM, one)


def _normalise(norm: GatedNorm, numerics: Numerics, interpret: bool) -> Float32[Array, "T Hv V"]:
    tokens, heads, _ = norm.read.shape
    height = max(count for count in range(1, BLOCK + 1) if tokens % count == 0)
    grid = {"tile": tokens // height, "head": heads}

    def delta_norm(norm: GatedNorm, out: Ref) -> None:
        tile, head = map(lax.axis_index, grid)
        rows = pl.ds(tile * height, height)
        (normed,) = _gated_norm(norm, rows, [head], interpret)
        out[rows, head] = normed.astype(out.dtype)

    output = mosaic.floats(*norm.read.shape, narrow=not numerics.exact)
    return mosaic.launch(delta_norm, output, grid, interpret=interpret)(norm).astype(jnp.float32)


def _gated_norm(
    norm: GatedNorm, tokens: slice | pl.Slice, heads: list[Array], interpret: bool
) -> list[Float32[Array, "tokens V"]]:
    """In a kernel, apply `norm`, which holds references, to some heads of some tokens."""
    reads = [load(norm.read.at[tokens, head], BY_CHANNEL) for head in heads]
    gates = [mosaic.silu(load(norm.z.at[tokens, head], BY_CHANNEL)) for head in heads]
    gain = mosaic.for_each_token(mosaic.layer_of(norm.gain), len(reads[0]))
    normalise = partial(rule.normalised, reads, HEAD_DIM, norm.eps, interpret)
    normed = pl.run_scoped(normalise, rule.norm_scratch(tokens=sum(map(len, reads))))
    return [one * gain * gate for one, gate in zip(normed, gates, strict=True)]
