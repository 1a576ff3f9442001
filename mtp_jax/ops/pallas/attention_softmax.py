"""The online softmax that the attention kernels share.

Prefill and decode run this arithmetic in separately compiled kernels, and must get the same bits.
Every product is therefore rounded before it is added to anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32

from mtp_jax.ops.attention import MASKED
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import architecture, mosaic
from mtp_jax.ops.pallas.mosaic import PER_ROW, ROWS, Ref, by_row, plgpu

VALUE_STRIP = 64
"""The number of the values' columns in one matmul."""

NO_SCORE = MASKED / 2
"""The maximum before any key is seen. It is far above `MASKED`, so a masked key's weight is 0."""


class Softmax(NamedTuple):
    """A softmax over some of the keys, before the division, for one query or for a tile of them.

    It is `NO_SCORE` and zeros until a query sees a key, and then it adds nothing to another.
    """

    maximum: Float32[Array, "*queries"]
    denominator: Float32[Array, "*queries"]
    numerator: Sequence[Float32[Array, "*queries columns"]]  # In strips of the values' columns.

    def load(self) -> "Softmax":
        return self

    def copy_numerator(self, targets: Sequence[Ref]) -> None:
        """Copy each strip to global memory."""
        for strip, target in zip(self.numerator, targets, strict=True):
            target[...] = strip


class SharedSoftmax(NamedTuple):
    """A tile's `Softmax` in shared memory."""

    per_query: Ref  # The maxima, and then the denominators.
    numerator: list[Ref]

    @classmethod
    def described(cls, warpgroups: int, strips: int) -> "SharedSoftmax":
        """Describe the memory of one for each warpgroup, for `pl.run_scoped` to allocate."""
        per_query = plgpu.SMEM((warpgroups, 2, ROWS), jnp.float32)
        strip = mosaic.shared((warpgroups, ROWS, VALUE_STRIP), jnp.float32)
        return cls(per_query, [strip] * strips)

    def at(self, warpgroup: Array | int) -> "SharedSoftmax":
        numerator = [strip.at[warpgroup] for strip in self.numerator]
        return SharedSoftmax(self.per_query.at[warpgroup], numerator)

    def load(self) -> Softmax:
        return Softmax(
            mosaic.load(self.per_query.at[0], PER_ROW),
            mosaic.load(self.per_query.at[1], PER_ROW),
            [mosaic.load_tile(strip) for strip in self.numerator],
        )

    def store(self, softmax: Softmax) -> None:
        self.per_query[0] = softmax.maximum
        self.per_query[1] = softmax.denominator
        for strip, values in zip(self.numerator, softmax.numerator, strict=True):
            strip[...] = values

    def copy_numerator(self, targets: Sequence[Ref]) -> None:
        """Copy each strip to global memory."""
        if not architecture.target().has_tma:
            self.load().copy_numerator(targets)
            return
        mosaic.fence()
        for strip, target in zip(self.numerator, targets, strict=True):
            plgpu.copy_smem_to_gmem(strip, target)
        plgpu.wait_smem_to_gmem(0)


def empty_tile(strips: int) -> Softmax:
    """Return the softmax of a tile of queries that have seen no key."""
    return Softmax(
        mosaic.filled((ROWS,), NO_SCORE, PER_ROW),
        mosaic.filled((ROWS,), 0, PER_ROW),
        [mosaic.filled((ROWS, VALUE_STRIP), 0) for _ in range(strips)],
    )


def scaled(
    x: Float32[Array, "*shape"], factor: Float32[Array, "*queries"]
) -> Float32[Array, "*shape"]:
    """Multiply by each query's factor, and round the product."""
    return no_fma(x * (by_row(factor, x.shape) if x.ndim == 2 else factor))


def fold(total: Softmax, split: Softmax) -> Softmax:
    """Add the next KV split to the total of the splits before it."""
    maximum = jnp.maximum(total.maximum, split.maximum)
    total_factor = jnp.exp(total.maximum - maximum)
    split_factor = jnp.exp(split.maximum - maximum)

    def add(so_far: Array, added: Array) -> Array:
        return scaled(so_far, total_factor) + scaled(added, split_factor)

    denominator = add(total.denominator, split.denominator)
    return Softmax(maximum, denominator, list(map(add, total.numerator, split.numerator)))


def normalised(
    numerator: Float32[Array, "*rows D"], denominator: Float32[Array, "*_broadcast"]
) -> Float32[Array, "*rows D"]:
    """Divide. The largest weight is 1, so the bound only gives zeros to a query that saw no key."""
    return numerator / jnp.maximum(denominator, 1.0)
