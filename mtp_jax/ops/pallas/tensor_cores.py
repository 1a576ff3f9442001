"""Matmuls on the tensor cores, whose instruction is called wgmma.

They take bfloat16. A float32 operand is therefore split into terms: a few bfloat16 arrays that add
up to it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.ops.pallas.mosaic import ROWS, Ref, load_tile, plgpu, shared
from mtp_jax.ops.pallas.tuning import Tiling

STRIP = 64  # The inputs that are widened at a time, while the tensor cores multiply those before.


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


def spare_tiles(tiling: Tiling, interpret: bool) -> Any:
    """Describe the memory for `TensorCores.spare`, if any is needed."""
    if interpret and tiling.warpgroups > 1:
        return shared((tiling.warpgroups, ROWS, STRIP), jnp.bfloat16)
    return None


class TensorCores(NamedTuple):
    """The tensor cores, as one warpgroup uses them.

    jax 0.11's interpreter cannot multiply from registers, so there the left operand goes through
    shared memory. One of several warpgroups cannot allocate that by itself, and uses a `spare`.
    """

    interpret: bool
    spare: Ref | None

    @staticmethod
    def of(warpgroup: Array | int, spares: Ref | None, interpret: bool) -> "TensorCores":
        return TensorCores(interpret, None if spares is None else spares.at[warpgroup])

    def product(
        self, left: Sequence[Any], right: Sequence[Any], *, transposed: bool
    ) -> Float32[Array, "64 n"]:
        """Compute `left @ right`, or `left @ right.T`.

        Each operand is a list of terms, in registers or in shared memory. Products of two terms
        that are too small to matter are left out, and the rest are added from the smallest up.
        """

        def accumulate(rights: list[Ref], acc: Ref) -> Array:
            for depth in reversed(range(max(len(left), len(rights)))):
                for i, a in enumerate(left):
                    if 0 <= depth - i < len(rights):
                        b = rights[depth - i]
                        self._start(acc, a, b.transpose((1, 0)) if transposed else b)
            return acc[...]

        def multiply(rights: list[Ref]) -> Array:
            # This fence shows our writes to the tensor cores, and orders our reads before any TMA.
            plgpu.commit_smem()
            shape = ROWS, right[0].shape[0 if transposed else 1]
            return pl.run_scoped(partial(accumulate, rights), plgpu.ACC(shape))

        def through_memory(*buffers: Ref) -> Array:
            for buffer, term in zip(buffers, right, strict=True):
                buffer[...] = term
            return multiply(list(buffers))

        if isinstance(right[0], Array):  # Only the left operand may be in registers.
            return pl.run_scoped(through_memory, *(shared(x.shape, x.dtype) for x in right))
        return multiply(list(right))

    def widening_product(
        self, widen: Callable[[int], Array], starts: Sequence[int], right: Sequence[Ref]
    ) -> Float32[Array, "64 n"]:
        """Compute `left @ right.T` over the strips that begin at `starts`.

        `widen` makes a strip of `left` as floats. Nothing waits until the last strip.
        """

        def accumulate(acc: Ref) -> Array:
            for start in starts:
                widened = widen(start).astype(jnp.bfloat16)
                for term in reversed(right):
                    self._start(acc, widened, term.at[:, start : start + STRIP].transpose((1, 0)))
            plgpu.commit_smem()  # This orders our reads before any TMA.
            return acc[...]

        return pl.run_scoped(accumulate, plgpu.ACC((ROWS, right[0].shape[0])))

    def _start(self, acc: Ref, left: Any, right: Ref) -> None:
        """Start to add `left @ right` to `acc`."""

        def through_memory(buffer: Ref) -> None:
            buffer[...] = left
            plgpu.commit_smem()
            plgpu.wgmma(acc, buffer, right)

        if not (self.interpret and isinstance(left, Array)):
            plgpu.wgmma(acc, left, right)
        elif self.spare is None:
            pl.run_scoped(through_memory, shared(left.shape, left.dtype))
        else:
            through_memory(self.spare)
