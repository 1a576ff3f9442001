"""Helpers that the kernels share, over the interface of Pallas Mosaic GPU.

A kernel runs one program (a CUDA thread block) for each point of its grid. A program has one or
more warpgroups of 128 threads. Every value in its registers has a layout, which says which threads
hold each element. TMA is the hardware that copies between global and shared memory asynchronously.

The tensor cores take bfloat16. A float32 operand is therefore split into terms: a few bfloat16
arrays that add up to it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike
from jaxtyping import Float32, Int32, Shaped

from mtp_jax.ops.dense import no_fma

plgpu: Any = mosaic_gpu  # Untyped, because mypy sees an older JAX with another interface.
Ref = Any

ROWS = 64
"""The number of rows in the left operand of a tensor-core matmul (wgmma)."""

THREADS = 128
"""The threads of a warpgroup. The length of a strided vector must be a multiple of this."""

TILE = plgpu.Layout.WGMMA  # The layout of a matmul's result.
PER_ROW = TILE.reduce(1)  # The layout of a vector with a value for each row of a tile.
PER_COLUMN = TILE.reduce(0)  # The layout of a vector with a value for each column of a tile.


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
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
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


def _swizzled(width: int, dtype: DTypeLike) -> tuple[Any, ...]:
    size = jnp.dtype(dtype).itemsize
    span = min(128, width * size)
    return plgpu.TilingTransform((8, span // size)), plgpu.SwizzleTransform(span)


def shared(shape: tuple[int, ...], dtype: DTypeLike, strip: int = 0) -> Any:
    """Describe shared memory swizzled for the tensor cores, or in strips no wider than `strip`."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzled(strip or shape[-1], dtype))


def streamed(ref: Ref, block: tuple[Any, ...], index: Callable[[Array], tuple[Any, ...]]) -> Any:
    """Describe the block of `ref` that each step of a pipeline loads by TMA."""
    return plgpu.BlockSpec(block, index, transforms=_swizzled(block[-1], ref.dtype))


def fetch(source: Ref, target: Ref) -> None:
    """Copy from global to shared memory by TMA, and wait for the copy."""

    def copy(arrived: Ref) -> None:
        plgpu.copy_gmem_to_smem(source, target, arrived)
        plgpu.barrier_wait(arrived)

    pl.run_scoped(copy, plgpu.Barrier())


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


def filled(shape: tuple[int, ...], value: float, layout: Any = TILE) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def indices(shape: tuple[int, int], axis: int) -> Array:
    """Return a tile in which each element is its own index along `axis`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE)


def by_row(x: Float32[Array, " m"], shape: tuple[int, ...]) -> Float32[Array, "m n"]:
    """Broadcast a value for each row to a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), TILE)


def select(
    condition: Array, x: Float32[Array, " n"], y: Float32[Array, " n"]
) -> Float32[Array, " n"]:
    """Return `x` if the scalar `condition` holds, and otherwise `y`."""
    return jnp.where(jnp.full(x.shape, condition.astype(jnp.int32)) > 0, x, y)


def rms_norm(
    x: Float32[Array, " n"], gain: Float32[Array, " n"], eps: float
) -> Float32[Array, " n"]:
    """Only for a kernel with one warpgroup, since several would race for the scratch of the sum."""
    return x * lax.rsqrt(no_fma(no_fma(x * x).sum() / len(x)) + eps) * gain


def sigmoid(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return 1 / (1 + jnp.exp(-x))


def silu(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return x / (1 + jnp.exp(-x))


def split(x: Float32[Array, "*shape"], count: int) -> list[Array]:
    """Split `x` into `count` bfloat16 terms, largest first. Three terms hold all of its bits."""
    terms = [x.astype(jnp.bfloat16)]
    for _ in range(count - 1):
        x -= terms[-1].astype(jnp.float32)
        terms.append(x.astype(jnp.bfloat16))
    return terms


def operand(ref: Ref, count: int) -> list[Any]:
    """Return a tile of shared memory as terms for `product`. Only float32 needs `count` of them."""
    if ref.dtype == jnp.bfloat16:
        return [ref]
    return split(load_tile(ref).astype(jnp.float32), count if ref.dtype == jnp.float32 else 1)


def planes(ref: Ref) -> list[Ref]:
    """Return a reference to each slice along the leading axis."""
    return [ref.at[term] for term in range(ref.shape[0])]


def product(
    left: Sequence[Any],
    right: Sequence[Any],
    *,
    transposed: bool,
    interpret: bool,
) -> Float32[Array, "64 n"]:
    """Compute `left @ right`, or `left @ right.T`, on the tensor cores.

    Each operand is a list of terms, in registers or in shared memory. Products of two terms that
    are too small to matter are left out, and the rest are added from the smallest up.
    """

    def multiply(acc: Ref, buffers: list[Ref | None]) -> Array:
        terms = [*left, *right]
        for at, ref in enumerate(buffers):
            if ref is not None:
                ref[...] = terms[at]
                terms[at] = ref
        # This fence shows those writes to the tensor cores, and orders our reads before any TMA.
        plgpu.commit_smem()
        lefts = terms[: len(left)]
        rights = terms[len(left) :]
        for depth in reversed(range(max(len(left), len(right)))):
            for i, a in enumerate(lefts):
                if 0 <= depth - i < len(rights):
                    b = rights[depth - i]
                    plgpu.wgmma(acc, a, b.transpose((1, 0)) if transposed else b)
        return acc[...]

    def buffer_for(term: Any, needed: bool) -> Any:
        return shared(term.shape, term.dtype) if needed and isinstance(term, Array) else None

    def with_buffers(buffers: list[Ref | None]) -> Array:
        shape = ROWS, right[0].shape[0 if transposed else 1]
        return pl.run_scoped(lambda acc: multiply(acc, buffers), plgpu.ACC(shape))

    # Only the left operand may be in registers, and not even that in jax 0.11's interpreter.
    left_buffers = [buffer_for(term, needed=interpret) for term in left]
    right_buffers = [buffer_for(term, needed=True) for term in right]
    return pl.run_scoped(with_buffers, left_buffers + right_buffers)
