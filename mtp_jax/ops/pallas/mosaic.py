"""What the kernels share. Tensor cores take bfloat16, so wider values go as a few terms of it."""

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

plgpu: Any = mosaic_gpu  # Its interface differs in the older JAX that the source is checked with.
Ref = Any

ROWS = 64
"""Rows of a tensor core's left operand."""

THREADS = 128
"""Of a warpgroup. A vector that is spread over them needs a multiple of this many values."""

TILE = plgpu.Layout.WGMMA
DOWN = TILE.reduce(1)
ACROSS = TILE.reduce(0)  # Of a value for each row; of one for each column.


def launch(
    body: Callable[..., None],
    outputs: Any,
    grid: Mapping[str, int],
    *,
    interpret: bool,
    threads: int = 1,
) -> Callable[..., Any]:
    """`body` as a function. Several warpgroups in a program lie along the axis "thread"."""
    several = {"num_threads": threads, "thread_name": "thread"} if threads > 1 else {}
    mesh = plgpu.Mesh(grid=tuple(grid.values()), grid_names=tuple(grid), **several)
    return pl.kernel(
        body,
        out_type=outputs,
        mesh=mesh,
        name=body.__name__,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret and plgpu.InterpretGPUParams(detect_races=True),
    )


def floats(*shape: int, narrow: bool = False) -> jax.ShapeDtypeStruct:
    """A `narrow` result that is widened, only for a matmul to round it again, costs no launch."""
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16 if narrow else jnp.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _swizzled(width: int, dtype: DTypeLike) -> tuple[Any, ...]:
    size = jnp.dtype(dtype).itemsize
    span = min(128, width * size)
    return plgpu.TilingTransform((8, span // size)), plgpu.SwizzleTransform(span)


def shared(shape: tuple[int, ...], dtype: DTypeLike, strip: int = 0) -> Any:
    """Shared memory, laid out for the tensor cores; or in strips no wider than `strip`."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzled(strip or shape[-1], dtype))


def streamed(ref: Ref, block: tuple[Any, ...], index: Callable[[Array], tuple[Any, ...]]) -> Any:
    """The block of `ref` that a pipeline's step loads by TMA."""
    return plgpu.BlockSpec(block, index, transforms=_swizzled(block[-1], ref.dtype))


def fetch(source: Ref, target: Ref) -> None:
    """Copy to shared memory by TMA, and wait."""

    def copy(arrived: Ref) -> None:
        plgpu.copy_gmem_to_smem(source, target, arrived)
        plgpu.barrier_wait(arrived)

    pl.run_scoped(copy, plgpu.Barrier())


def load(ref: Ref, layout: Any = TILE) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def strided(*shape: int) -> Any:
    """The layout in which each value is in one thread alone."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1)


def spread(ref: Ref) -> Shaped[Array, "*shape"]:
    """Load with each value in one thread alone, so that nothing is computed twice."""
    return load(ref, strided(*ref.shape))


def numbered(size: int) -> Int32[Array, " size"]:
    """The indices of a vector that is spread."""
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=strided(size))


def read(ref: Ref) -> Array:
    """A tile of swizzled shared memory."""
    return plgpu.layout_cast(ref[...], TILE)


def filled(shape: tuple[int, ...], value: float, layout: Any = TILE) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def indices(shape: tuple[int, int], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE)


def by_row(x: Float32[Array, " m"], shape: tuple[int, ...]) -> Float32[Array, "m n"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), TILE)


def by_column(x: Float32[Array, " n"], shape: tuple[int, ...]) -> Float32[Array, "m n"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [1]), TILE)


def either(first: Array, x: Float32[Array, " n"], y: Float32[Array, " n"]) -> Float32[Array, " n"]:
    """`where`, by one condition for all values."""
    return jnp.where(jnp.full(x.shape, first.astype(jnp.int32)) > 0, x, y)


def sum_in_each_warp(scratch: Ref, x: Float32[Array, " n"]) -> Float32[Array, ""]:
    """The sum of a spread vector, for a kernel with several warpgroups.

    `x.sum()` would race there: Mosaic passes the warps' sums through one place in shared memory,
    which every warpgroup uses. Here each warp reads all of `x` from its warpgroup's own `scratch`.
    """
    scratch[...] = x
    return load(scratch, ACROSS).sum()


def rms_norm(
    x: Float32[Array, " n"],
    gain: Float32[Array, " n"],
    eps: float,
    total: Callable[[Array], Array] = jnp.sum,
) -> Float32[Array, " n"]:
    return x * lax.rsqrt(no_fma(total(no_fma(x * x)) / len(x)) + eps) * gain


def sigmoid(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return 1 / (1 + jnp.exp(-x))


def silu(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return x / (1 + jnp.exp(-x))


def split(x: Float32[Array, "*shape"], count: int) -> list[Array]:
    """bfloat16 terms that add up to `x`, largest first. Three hold all of its bits."""
    terms = [x.astype(jnp.bfloat16)]
    for _ in range(count - 1):
        x -= terms[-1].astype(jnp.float32)
        terms.append(x.astype(jnp.bfloat16))
    return terms


def operand(ref: Ref, count: int) -> list[Any]:
    """A tile of shared memory as terms: itself, if it is bfloat16."""
    if ref.dtype == jnp.bfloat16:
        return [ref]
    return split(read(ref).astype(jnp.float32), count if ref.dtype == jnp.float32 else 1)


def planes(ref: Ref) -> list[Ref]:
    """The terms that a leading axis holds."""
    return [ref.at[term] for term in range(ref.shape[0])]


def product(
    left: Sequence[Any],
    right: Sequence[Any],
    *,
    transposed: bool,
    interpret: bool,
    staged: bool = False,
) -> Float32[Array, "64 n"]:
    """`left @ right`, or `left @ right.T`, for terms in registers or in shared memory.

    Pairs of terms too small to matter are left out, and the rest are added from the smallest up.
    `staged` frees the registers of `left` by passing it through shared memory.
    """

    def multiply(acc: Ref, buffers: list[Ref | None]) -> Array:
        terms = [*left, *right]
        for at, ref in enumerate(buffers):
            if ref is not None:
                ref[...], terms[at] = terms[at], ref
        # Shows those writes to the tensor cores, and orders our reads before the next TMA.
        plgpu.commit_smem()
        lefts = terms[: len(left)]
        rights = terms[len(left) :]
        for depth in reversed(range(max(len(left), len(right)))):
            for i, a in enumerate(lefts):
                if 0 <= depth - i < len(rights):
                    b = rights[depth - i]
                    plgpu.wgmma(acc, a, b.transpose((1, 0)) if transposed else b)
        return acc[...]

    def stage(term: Any, needed: bool) -> Any:
        return shared(term.shape, term.dtype) if needed and isinstance(term, Array) else None

    # Only the left operand may be in registers, and not even that in jax 0.11's interpreter.
    staging = [*(stage(a, staged or interpret) for a in left), *(stage(b, True) for b in right)]
    shape = ROWS, right[0].shape[0 if transposed else 1]
    return pl.run_scoped(
        lambda refs: pl.run_scoped(lambda acc: multiply(acc, refs), plgpu.ACC(shape)), staging
    )
