"""Codes of 4 or 8 bits with a scale for each group of inputs, and the layout that a GPU reads.

In host memory the row arrays are `codes` and `scales`, with `zeros` or `factors` if the format has
them. Of two 4-bit codes, that of the even input is in the low bits of their byte.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32, Integer, UInt, UInt8

from mtp_jax.quant.base import Noise, QuantizedWeight, RowArrays, Shape, ShardIndices, take
from mtp_jax.quant.panels import Coding, Field, PanelFormat, PanelLayout, PanelWeight, Parts

INT4 = "int4"
INT8 = "int8"
E2M1 = "e2m1"
E2M1_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_E2M1_BIAS = 12  # In panels, an E2M1 value is doubled and raised by this, to be a natural number.
_LONGEST_RUN = 128


def symmetric_zero(bits: int) -> int:
    return 2 ** (bits - 1)


class GroupedWeight(QuantizedWeight):
    """A weight is its code's value times its group's scale, and times its row's factor if any.

    An integer code stands for itself less its group's zero, and an `E2M1` code for a small float.
    `INT8` codes are held as signed bytes, less 128. With 4 bits, a row's inputs are cut into runs.
    The first half of a run is in the low four bits of its bytes and the second half in the high
    four, so a kernel unpacks consecutive inputs without a shuffle.
    """

    codes: Integer[Array, "*E m bytes"]
    scale_bits: UInt[Array, "*E m groups"]  # Integers, for the reason that `storage` gives.
    zeros: UInt8[Array, "*E m groups"] | None  # None stands for the `symmetric_zero`.
    factors: Float32[Array, "*E m 1"] | None
    code: str = struct.field(pytree_node=False)
    scale_dtype: str = struct.field(pytree_node=False)

    @property
    def bits(self) -> int:
        return 8 if self.code == INT8 else 4

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits)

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
        if self.code == INT8:
            codes = self.codes.astype(jnp.int32) + 128
        else:
            runs = self.codes.reshape(*rows, -1, 1, self.run // 2)
            codes = runs >> np.array([[0], [4]], np.uint8) & 15
        codes = codes.reshape(*rows, -1, self.group)
        if self.code == E2M1:
            values = jnp.asarray(E2M1_VALUES)[codes]
        else:
            zeros = symmetric_zero(self.bits) if self.zeros is None else self.zeros[..., None]
            values = codes.astype(jnp.float32) - zeros
        values = (values * self.scales.astype(jnp.float32)[..., None]).reshape(self.shape)
        return values if self.factors is None else values * self.factors

    def randomized(
        self,
        normal: Float32[Array, " period"],
        spread: Float32[Array, ""],
        tile: Callable[[Array], Array],
    ) -> Self:
        zero = symmetric_zero(self.bits)
        gain = zero / 4
        if self.code == INT8:
            codes = tile(jnp.round(gain * normal).clip(-zero, zero - 1).astype(jnp.int8))
        else:
            values = E2M1_VALUES if self.code == E2M1 else np.arange(16) - zero
            nearest = jnp.abs(gain * normal[:, None] - values).argmin(1).astype(jnp.uint8)
            runs = tile(nearest).reshape(*self.shape[:-1], -1, 2, self.run // 2)
            codes = (runs[..., 0, :] | runs[..., 1, :] << 4).reshape(self.codes.shape)
        scale = jnp.asarray(spread / gain if self.factors is None else 1, self.scale_dtype)

        def full(like: Any, value: Any) -> Any:
            return None if like is None else jnp.full(like.shape, value, like.dtype)

        return self.replace(
            codes=codes,
            scale_bits=full(
                self.scale_bits, lax.bitcast_convert_type(scale, self.scale_bits.dtype)
            ),
            zeros=full(self.zeros, zero),
            factors=full(self.factors, spread / gain),
        )


@dataclass(frozen=True, kw_only=True)
class GroupedFormat(PanelFormat):
    """What these formats share once their tensors have been read."""

    code: str
    group: int  # 0 stands for a whole row.
    scale_dtype: str
    has_zeros: bool = False
    in_panels: bool = False  # Otherwise, or if its sizes allow none, it is a `GroupedWeight`.

    @property
    def bits(self) -> int:
        return 8 if self.code == INT8 else 4

    def for_native(self) -> Self:
        return replace(self, in_panels=True)

    def groups(self, inputs: int) -> int:
        return inputs // self.group if self.group else 1

    def row_arrays(self, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        *rows, inputs = shape
        by_group = (*rows, self.groups(inputs))
        arrays = {
            "codes": jax.ShapeDtypeStruct((*rows, inputs * self.bits // 8), np.uint8),
            "scales": jax.ShapeDtypeStruct(by_group, jnp.dtype(self.scale_dtype)),
        }
        if self.has_zeros:
            arrays["zeros"] = jax.ShapeDtypeStruct(by_group, np.uint8)
        if self.code == E2M1:
            arrays["factors"] = jax.ShapeDtypeStruct((*rows, 1), np.float32)
        return arrays

    @property
    def coding(self) -> Coding:
        if self.code == E2M1:
            fields = Field("scale", "float32", 0), Field("subscale", self.scale_dtype, self.group)
            table = tuple(int(2 * value) + _E2M1_BIAS for value in E2M1_VALUES)
            return Coding(4, _E2M1_BIAS, fields, table)
        fields = Field("scale", self.scale_dtype, self.group), Field("zero", "int8", self.group)
        return Coding(self.bits, symmetric_zero(self.bits), fields[: 1 + self.has_zeros])

    def parts(self, arrays: RowArrays) -> Parts:
        quads: np.ndarray
        if self.code == INT8:
            quads = arrays["codes"].view(np.uint32).T
        else:
            quads = arrays["codes"].view(np.uint16).T.astype(np.uint32, order="C")
            quads = (quads | quads << 8) & 0x00FF00FF
            quads = (quads | quads << 4) & 0x0F0F0F0F
        parts = {"quads": quads, "scale": arrays["scales"].T}
        if self.code == E2M1:
            parts |= {"scale": arrays["factors"].T / 2, "subscale": arrays["scales"].T}
        if self.has_zeros:
            parts["zero"] = (arrays["zeros"].T - symmetric_zero(self.bits)).view(np.int8)
        return parts

    def abstract(self, shape: Shape, *, row_run: int | None = None, experts: bool = False) -> Any:
        *rows, inputs = shape
        if self.in_panels and PanelLayout.of(self.coding, inputs):
            return super().abstract(shape)
        # If the edge of a shard falls inside a group, every group is cut into smaller ones.
        by_group = (*rows, inputs // math.gcd(self.group, inputs))
        bits = np.dtype(f"u{jnp.dtype(self.scale_dtype).itemsize}")
        arrays: dict[str, Any] = self.row_arrays(shape)
        codes = arrays["codes"].update(dtype=np.int8 if self.code == INT8 else np.uint8)
        scales: Any = jax.ShapeDtypeStruct(by_group, bits)
        zeros: Any = jax.ShapeDtypeStruct(by_group, np.uint8) if self.has_zeros else None
        return GroupedWeight(
            codes, scales, zeros, arrays.get("factors"), self.code, self.scale_dtype
        )

    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> Any:
        if isinstance(like, PanelWeight):
            return super().shard(arrays, indices, like)
        *rows, columns = indices
        in_a_byte = 8 // self.bits
        whole_group = in_a_byte * arrays["codes"].shape[-1] // arrays["scales"].shape[-1]
        by_group = (*rows, columns[:: like.group] // whole_group)
        codes = take(arrays["codes"], (*rows, columns[::in_a_byte] // in_a_byte))
        return like.replace(
            codes=(codes ^ 128).view(np.int8) if self.code == INT8 else _in_runs(codes, like.run),
            scale_bits=arrays["scales"][np.ix_(*by_group)].view(like.scale_bits.dtype),
            zeros=arrays["zeros"][np.ix_(*by_group)] if self.has_zeros else None,
            factors=take(arrays["factors"], rows) if self.code == E2M1 else None,
        )

    def decode(self, arrays: RowArrays) -> Float32[np.ndarray, "..."]:
        scales = arrays["scales"].astype(np.float32)
        codes = unpacked(arrays["codes"], self.bits).reshape(*scales.shape, -1)
        if self.code == E2M1:
            values = E2M1_VALUES[codes] * scales[..., None] * arrays["factors"][..., None]
        else:
            zeros = arrays["zeros"][..., None] if self.has_zeros else symmetric_zero(self.bits)
            values = (codes.astype(np.float32) - zeros) * scales[..., None]
        return values.reshape(*scales.shape[:-1], -1)

    def example(self, shape: Shape, noise: Noise) -> Any:
        """The scales, zeros and factors vary, so a kernel that reads the wrong one is caught."""
        like = self.abstract(shape)
        if isinstance(like, PanelWeight):
            return super().example(shape, noise)

        def integers(size: Shape, count: int) -> np.ndarray:
            return (noise(size, spread=1000).astype(np.int32) % count).astype(np.uint8)

        zero = symmetric_zero(self.bits)
        spread = 2 * shape[-1] ** -0.5 / zero
        scales = np.exp(noise(like.scale_bits.shape, spread=0.5))
        factors = None
        if like.factors is None:
            scales *= spread
        else:
            factors = np.exp(noise(like.factors.shape, spread=0.2)) * spread
        return like.replace(
            codes=integers(like.codes.shape, 256).view(like.codes.dtype),
            scale_bits=scales.astype(jnp.dtype(self.scale_dtype)).view(like.scale_bits.dtype),
            zeros=None if like.zeros is None else zero - 3 + integers(like.zeros.shape, 6),
            factors=factors,
        )


def unpacked(words: np.ndarray, bits: int = 4) -> UInt8[np.ndarray, "*rows n"]:
    """The fields of 4 or 8 bits along the last axis of an array of integers, lowest first."""
    each = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return each
    return np.stack([each & 15, each >> 4], axis=-1).reshape(*each.shape[:-1], -1)


def packed(codes: UInt8[np.ndarray, "*rows n"], bits: int = 4) -> UInt8[np.ndarray, "*rows bytes"]:
    """The inverse of `unpacked`, as bytes."""
    return np.ascontiguousarray(codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4)


def _in_runs(pairs: UInt8[np.ndarray, "*rows half"], run: int) -> UInt8[np.ndarray, "*rows half"]:
    """Repack from consecutive pairs to the halves of runs, with no temporary array of full size."""
    repacked = np.empty_like(pairs, order="C")
    rows = pairs.reshape(-1, pairs.shape[-1])
    for start in range(0, len(rows), 256):
        runs = unpacked(rows[start : start + 256]).reshape(-1, 2, run // 2)
        target = repacked.reshape(rows.shape)[start : start + 256]
        target[...] = (runs[:, 0] | runs[:, 1] << 4).reshape(target.shape)
    return repacked
