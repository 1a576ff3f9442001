"""The one layout in which a device holds every format of 4-bit weights.

In host memory the row arrays are `codes`, with the even input in the low four bits of a byte, and
`scales`, with `zeros` or `factors` if the format has them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32, UInt, UInt8

from mtp_jax.quant.base import (
    Noise,
    QuantizedFormat,
    QuantizedWeight,
    RowArrays,
    Shape,
    ShardIndices,
    take,
)

INT4 = "int4"
E2M1 = "e2m1"
E2M1_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
SYMMETRIC_ZERO = 8
_LONGEST_RUN = 128


class FourBitWeight(QuantizedWeight):
    """A weight is its code's value times its group's scale, and times its row's factor if any.

    An `INT4` code stands for itself less its group's zero, and an `E2M1` code for a small float.
    A row's inputs are cut into runs. The first half of a run is in the low four bits of its bytes
    and the second half in the high four, so a kernel unpacks consecutive inputs without a shuffle.
    """

    codes: UInt8[Array, "*E m half"]
    scale_bits: UInt[Array, "*E m groups"]  # Integers, for the reason that `storage` gives.
    zeros: UInt8[Array, "*E m groups"] | None  # None stands for `SYMMETRIC_ZERO`.
    factors: Float32[Array, "*E m 1"] | None
    code: str = struct.field(pytree_node=False)
    scale_dtype: str = struct.field(pytree_node=False)

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scale_bits.shape[-1]

    @property
    def run(self) -> int:
        return math.gcd(self.shape[-1], _LONGEST_RUN)

    @property
    def scales(self) -> Float[Array, "*E m groups"]:
        return lax.bitcast_convert_type(self.scale_bits, jnp.dtype(self.scale_dtype))

    def dequantize(self) -> Float32[Array, "*E m n"]:
        rows = self.shape[:-1]
        runs = self.codes.reshape(*rows, -1, 1, self.run // 2)
        codes = (runs >> np.array([[0], [4]], np.uint8) & 15).reshape(*rows, -1, self.group)
        if self.code == E2M1:
            values = jnp.asarray(E2M1_VALUES)[codes]
        else:
            zeros = SYMMETRIC_ZERO if self.zeros is None else self.zeros[..., None]
            values = codes.astype(jnp.float32) - zeros
        values = (values * self.scales.astype(jnp.float32)[..., None]).reshape(self.shape)
        return values if self.factors is None else values * self.factors

    def randomized(
        self,
        normal: Float32[Array, " period"],
        spread: Float32[Array, ""],
        tile: Callable[[Array], Array],
    ) -> Self:
        values = E2M1_VALUES if self.code == E2M1 else np.arange(16) - SYMMETRIC_ZERO
        codes = jnp.abs(2 * normal[:, None] - values).argmin(1).astype(jnp.uint8)
        runs = tile(codes).reshape(*self.shape[:-1], -1, 2, self.run // 2)
        scale = jnp.asarray(spread / 2 if self.factors is None else 1, jnp.dtype(self.scale_dtype))

        def full(like: Any, value: Any) -> Any:
            return None if like is None else jnp.full(like.shape, value, like.dtype)

        return self.replace(
            codes=(runs[..., 0, :] | runs[..., 1, :] << 4).reshape(self.codes.shape),
            scale_bits=full(
                self.scale_bits, lax.bitcast_convert_type(scale, self.scale_bits.dtype)
            ),
            zeros=full(self.zeros, SYMMETRIC_ZERO),
            factors=full(self.factors, spread / 2),
        )


@dataclass(frozen=True, kw_only=True)
class FourBitFormat(QuantizedFormat):
    """What the 4-bit formats share once their tensors have been read."""

    code: ClassVar[str]
    group: int  # 0 stands for a whole row.
    scale_dtype: str
    has_zeros: bool = False

    def groups(self, inputs: int) -> int:
        return inputs // self.group if self.group else 1

    def row_arrays(self, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        *rows, inputs = shape
        by_group = (*rows, self.groups(inputs))
        arrays = {
            "codes": jax.ShapeDtypeStruct((*rows, inputs // 2), np.uint8),
            "scales": jax.ShapeDtypeStruct(by_group, jnp.dtype(self.scale_dtype)),
        }
        if self.has_zeros:
            arrays["zeros"] = jax.ShapeDtypeStruct(by_group, np.uint8)
        if self.code == E2M1:
            arrays["factors"] = jax.ShapeDtypeStruct((*rows, 1), np.float32)
        return arrays

    def abstract(
        self, shape: Shape, *, row_run: int | None = None, experts: bool = False
    ) -> FourBitWeight:
        # If the edge of a shard falls inside a group, every group is cut into smaller ones.
        *rows, inputs = shape
        by_group = (*rows, inputs // math.gcd(self.group, inputs))
        bits = np.dtype(f"u{jnp.dtype(self.scale_dtype).itemsize}")
        arrays: dict[str, Any] = self.row_arrays(shape)
        scales: Any = jax.ShapeDtypeStruct(by_group, bits)
        zeros: Any = jax.ShapeDtypeStruct(by_group, np.uint8) if self.has_zeros else None
        return FourBitWeight(
            arrays["codes"], scales, zeros, arrays.get("factors"), self.code, self.scale_dtype
        )

    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> FourBitWeight:
        *rows, columns = indices
        whole_group = 2 * arrays["codes"].shape[-1] // arrays["scales"].shape[-1]
        by_group = (*rows, columns[:: like.group] // whole_group)
        return like.replace(
            codes=_in_runs(take(arrays["codes"], (*rows, columns[::2] // 2)), like.run),
            scale_bits=arrays["scales"][np.ix_(*by_group)].view(like.scale_bits.dtype),
            zeros=arrays["zeros"][np.ix_(*by_group)] if self.has_zeros else None,
            factors=take(arrays["factors"], rows) if self.code == E2M1 else None,
        )

    def decode(self, arrays: RowArrays) -> Float32[np.ndarray, "..."]:
        scales = arrays["scales"].astype(np.float32)
        codes = nibbles(arrays["codes"]).reshape(*scales.shape, -1)
        if self.code == E2M1:
            values = E2M1_VALUES[codes] * scales[..., None] * arrays["factors"][..., None]
        else:
            zeros = arrays["zeros"][..., None] if self.has_zeros else SYMMETRIC_ZERO
            values = (codes.astype(np.float32) - zeros) * scales[..., None]
        return values.reshape(*scales.shape[:-1], -1)

    def example(self, shape: Shape, noise: Noise) -> FourBitWeight:
        """The scales, zeros and factors vary, so a kernel that reads the wrong one is caught."""
        like = self.abstract(shape)

        def integers(size: Shape, count: int) -> np.ndarray:
            return (noise(size, spread=1000).astype(np.int32) % count).astype(np.uint8)

        spread = shape[-1] ** -0.5 / 4
        scales = np.exp(noise(like.scale_bits.shape, spread=0.5))
        factors = None
        if like.factors is None:
            scales *= spread
        else:
            factors = np.exp(noise(like.factors.shape, spread=0.2)) * spread
        return like.replace(
            codes=integers(like.codes.shape, 256),
            scale_bits=scales.astype(jnp.dtype(self.scale_dtype)).view(like.scale_bits.dtype),
            zeros=None if like.zeros is None else 5 + integers(like.zeros.shape, 6),
            factors=factors,
        )


def nibbles(packed: np.ndarray) -> UInt8[np.ndarray, "*rows n"]:
    """The 4-bit fields along the last axis of an array of integers, lowest first."""
    pairs = np.ascontiguousarray(packed).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


def paired(codes: UInt8[np.ndarray, "*rows n"]) -> UInt8[np.ndarray, "*rows half"]:
    """The inverse of `nibbles`, as bytes."""
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)


def _in_runs(pairs: UInt8[np.ndarray, "*rows half"], run: int) -> UInt8[np.ndarray, "*rows half"]:
    """Repack from consecutive pairs to the halves of runs, with no temporary array of full size."""
    repacked = np.empty_like(pairs, order="C")
    rows = pairs.reshape(-1, pairs.shape[-1])
    for start in range(0, len(rows), 256):
        runs = nibbles(rows[start : start + 256]).reshape(-1, 2, run // 2)
        target = repacked.reshape(rows.shape)[start : start + 256]
        target[...] = (runs[:, 0] | runs[:, 1] << 4).reshape(target.shape)
    return repacked
