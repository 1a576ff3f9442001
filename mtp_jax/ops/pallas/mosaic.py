"""Helpers that the kernels share, over the interface of Pallas Mosaic GPU.

A kernel runs one program (a CUDA thread block) for each point of its grid. A program has one or
more warpgroups of 128 threads. Every value in its registers has a layout, which says which threads
hold each element. TMA is the hardware that copies between global and shared memory asynchronously.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import math as mlir_math
from jaxtyping import Float32, Int32, Shaped

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import architecture
from mtp_jax.quant.storage import unpack

plgpu: Any = mosaic_gpu  # Untyped, because mypy sees an older JAX with another interface.
Ref = Any

ROWS = 64
"""The number of rows in the left operand of a tensor-core matmul (wgmma)."""

MIN_TOKENS = 8
"""The fewest tokens that the tensor cores take. TMA needs an array's rows, and a result's width, to
be fewer than this or a multiple of it."""

THREADS = 128
"""The threads of a warpgroup. The length of a strided vector must be a multiple of this."""

_REDUCTION_BYTES = 512  # No kernel reduces more than a vector across warps, so this is plenty.

TILE = plgpu.Layout.WGMMA  # The layout of a matmul's result.
PER_ROW = TILE.reduce(1)  # The layout of a vector with a value for each row of a tile.
PER_COLUMN = TILE.reduce(0)  # The layout of a vector with a value for each column of a tile.


def tiled(*tiles: tuple[int, ...], warps: tuple[Any, ...], lanes: tuple[Any, ...]) -> Any:
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), warps, lanes, -1)


BY_CHANNEL = tiled((1, THREADS), (32,), (1,), warps=(-3,), lanes=(-2,))
"""The layout in which a thread holds the same columns of every row, and any number of rows fit."""

IN_EVERY_WARP = tiled((32,), (1,), warps=(plgpu.Replicated(4),), lanes=(-2,))
"""The layout in which each warp holds all of a vector."""


def launch(
    body: Callable[..., None],
    outputs: Any,
    grid: Mapping[str, int],
    *,
    interpret: bool,
    threads: int = 1,
) -> Callable[..., Any]:
    """Return a function that runs `body` on `grid`, as a kernel named after `body`.

    `body` receives references to the function's arguments, and then to its `outputs`. Each program
    has `threads` warpgroups, which Pallas calls threads and indexes by the axis "thread".
    """
    warpgroups = {"num_threads": threads, "thread_name": "thread"} if threads > 1 else {}
    mesh = plgpu.Mesh(grid=tuple(grid.values()), grid_names=tuple(grid), **warpgroups)
    return pl.kernel(
        body,
        out_type=outputs,
        mesh=mesh,
        name=body.__name__,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup,
            reduction_scratch_bytes=_REDUCTION_BYTES,
        ),
        interpret=interpret and plgpu.InterpretGPUParams(detect_races=True),
    )


def floats(*shape: int, narrow: bool = False) -> jax.ShapeDtypeStruct:
    """Describe a float32 output, or a bfloat16 one if it is `narrow`.

    If a narrow output is cast to float32 and then rounded again for a matmul, XLA removes both
    casts, which saves a launch.
    """
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16 if narrow else jnp.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def swizzled(width: int, dtype: DTypeLike) -> tuple[Any, ...]:
    size = jnp.dtype(dtype).itemsize
    span = min(128, width * size)
    return plgpu.TilingTransform((8, span // size)), plgpu.SwizzleTransform(span)


def shared(shape: tuple[int, ...], dtype: DTypeLike, strip: int = 0) -> Any:
    """Describe shared memory swizzled for the tensor cores, or in strips no wider than `strip`."""
    return plgpu.SMEM(shape, dtype, transforms=swizzled(strip or shape[-1], dtype))


def fence() -> None:
    """Order our accesses to shared memory before those of TMA and wgmma, on a card that has TMA."""
    if architecture.target().has_tma:
        plgpu.commit_smem()


def layer_of(weight: Any) -> Ref:
    """Return a reference to the layer that a `Layered` of references stands for."""
    return weight.stack.at[weight.index.value]


def load(ref: Ref, layout: Any = TILE) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def strided(*shape: int) -> Any:
    """Return the layout in which each element is held by exactly one thread."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1)


def load_strided(ref: Ref) -> Shaped[Array, "*shape"]:
    """Load in the strided layout, in which no two threads compute the same element."""
    return load(ref, strided(*ref.shape))


def strided_iota(size: int) -> Int32[Array, " size"]:
    """Return `arange(size)` in the strided layout."""
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=strided(size))


def load_tile(ref: Ref) -> Array:
    """Load a tile from swizzled shared memory."""
    return plgpu.layout_cast(ref[...], TILE)


def filled(shape: tuple[int, ...], value: Array | float, layout: Any = TILE) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def indices(shape: tuple[int, int], axis: int) -> Array:
    """Return a tile in which each element is its own index along `axis`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE)


def repeated(
    x: Float32[Array, " _n"], shape: tuple[int, ...], axis: int, layout: Any
) -> Float32[Array, "rows n"]:
    """Broadcast `x`, which runs along `axis`, to a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), layout)


def by_row(x: Float32[Array, " m"], shape: tuple[int, ...]) -> Float32[Array, "m n"]:
    """Broadcast a value for each row to a tile."""
    return repeated(x, shape, 0, TILE)


def for_each_token(weights: Ref, tokens: int) -> Float32[Array, "tokens n"]:
    """Load a weight for each channel, and repeat it for each token, in the layout `BY_CHANNEL`."""
    row = unpack(load(weights, BY_CHANNEL.reduce(0))).astype(jnp.float32)
    return repeated(row, (tokens, len(row)), 1, BY_CHANNEL)


def fma(
    x: Float32[Array, "rows n"],
    y: Float32[Array, "rows n"],
    z: Float32[Array, "rows n"],
    layout: Any,
    interpret: bool,
) -> Float32[Array, "rows n"]:
    """Compute `x y + z` with one rounding. The interpreter cannot, and always rounds twice."""
    if interpret:
        return no_fma(x * y) + no_fma(z)
    result = plgpu.ShapeDtypeStruct(z.shape, z.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * 3, return_type=result)
    def fused(_: Any, first: Any, *others: Any) -> Any:
        return first._pointwise(mlir_math.fma, *others)  # noqa: SLF001

    return fused(x, y, z)


def select(
    condition: Array, x: Float32[Array, " n"], y: Float32[Array, " n"]
) -> Float32[Array, " n"]:
    """Return `x` if the scalar `condition` holds, and otherwise `y`."""
    return jnp.where(jnp.full(x.shape, condition.astype(jnp.int32)) > 0, x, y)


def rms_scale(x: Float32[Array, " n"], eps: float) -> Float32[Array, ""]:
    """Only for a kernel with one warpgroup, since several would race for the scratch of the sum."""
    return lax.rsqrt(no_fma(no_fma(x * x).sum() / len(x)) + eps)


def rms_norm(
    x: Float32[Array, " n"], gain: Float32[Array, " n"], eps: float
) -> Float32[Array, " n"]:
    return x * rms_scale(x, eps) * gain


def sigmoid(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return 1 / (1 + no_fma(jnp.exp(-x)))


def silu(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return x / (1 + no_fma(jnp.exp(-x)))


def planes(ref: Ref) -> list[Ref]:
    """Return a reference to each slice along the leading axis."""
    return [ref.at[term] for term in range(ref.shape[0])]
