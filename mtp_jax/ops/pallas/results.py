"""Stores a matmul's results, which the tensor cores leave transposed, through shared memory."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.ops.pallas import architecture, mosaic
from mtp_jax.ops.pallas.mosaic import MIN_TOKENS, PER_COLUMN, ROWS, Ref, plgpu

_MAX_STAGED = 48  # The most tokens whose results a warpgroup holds in shared memory at once.


class Target(NamedTuple):
    """Where the results go. With fewer `tops` than slabs, the first slab gates the second."""

    out: Ref  # [planes, T, m]
    plane: Array | int
    tops: Sequence[Array]


def staging(out: Ref, warpgroups: int, height: int) -> Any:
    """Describe the shared memory in which each warpgroup transposes its results."""
    tokens = next(count for count in range(_MAX_STAGED, 0, -MIN_TOKENS) if height % count == 0)
    shape = warpgroups, tokens, ROWS
    if out.shape[2] < MIN_TOKENS or not architecture.target().has_tma:
        return plgpu.SMEM(shape, out.dtype)
    return mosaic.shared(shape, out.dtype, math.gcd(out.shape[2], ROWS))


def store(
    result: Float32[Array, "64 height"], staged: Ref, target: Target, first: Array | int, top: Array
) -> None:
    """Write a slab's results for the tokens from `first` onwards.

    Without TMA, the output's width must be less than 8 or a multiple of 64.
    """
    out = target.out.at[target.plane]
    tokens, width = out.shape
    count = staged.shape[0]
    has_tma = architecture.target().has_tma

    def store_some(some: Array, first: Array | int) -> None:
        def copy_token(row: Array, _: None) -> None:
            if width >= ROWS:
                out[first + row, pl.ds(top, ROWS)] = mosaic.load(staged.at[row], PER_COLUMN)
                return
            for column in range(width):
                out[first + row, column] = staged[row, column]

        def copy_by_token() -> None:
            lax.fori_loop(0, jnp.minimum(tokens - first, count), copy_token, None)

        def copy_all() -> None:
            out[pl.ds(first, count), pl.ds(top, ROWS)] = mosaic.load_strided(staged)

        transposed = plgpu.layout_cast(some.astype(out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        staged.transpose((1, 0))[...] = transposed
        if width >= MIN_TOKENS and has_tma:
            mosaic.fence()
            plgpu.copy_smem_to_gmem(staged, out.at[pl.ds(first, count), pl.ds(top, ROWS)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return
        if width >= MIN_TOKENS and tokens >= count:
            lax.cond(first + count <= tokens, copy_all, copy_by_token)
        else:
            copy_by_token()
        mosaic.fence()  # A later pipeline may load into the same shared memory.

    for start in range(0, result.shape[1], count):
        is_inside = (first + start < tokens) & (top < width)
        pl.when(is_inside)(partial(store_some, result[:, start : start + count], first + start))
    if has_tma:
        plgpu.wait_smem_to_gmem(0)
