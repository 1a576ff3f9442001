"""FP8: E4M3 values, with a scale for each block of 128 x 128, for each row, or for the matrix.

A checkpoint stores the values under the matrix's usual name, and the scales under that name plus
`_scale_inv` (Qwen) or `_scale` (others). Under either name, a value is multiplied by its scale.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Int32, UInt8

from mtp_jax.errors import CheckpointError
from mtp_jax.quant.base import (
    FLOAT_TENSORS,
    Noise,
    QuantizedFormat,
    QuantizedWeight,
    RowArrays,
    Shape,
    ShardIndices,
    Tensors,
    TensorSpec,
    take,
)

FP8 = "float8_e4m3fn"
"""The name of Qwen's own format."""

_BLOCK = 128
BLOCK_SHAPE = [_BLOCK, _BLOCK]
LARGEST_E4M3 = 448.0
_TENSOR_DTYPE = "F8_E4M3"


def as_floats(bits: UInt8[Array | np.ndarray, "*shape"]) -> Float[Array, "*shape"]:
    """View the `values` of an `Fp8Weight`, or a slice of them, as E4M3 floats."""
    return lax.bitcast_convert_type(bits, jnp.float8_e4m3fn)


class Fp8Weight(QuantizedWeight):
    """E4M3 values and the scales of their blocks, which tile the values exactly.

    A block here may be smaller than a published one; see `Fp8Format.abstract`. The values are held
    as bit patterns, because XLA's CPU backend would convert a whole FP8 array in order to index it.
    """

    values: UInt8[Array, "*E m n"]
    scales: Float32[Array, "*E down across"]

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return self.shape[-2] // self.scales.shape[-2], self.shape[-1] // self.scales.shape[-1]

    def dequantize(self) -> Float32[Array, "*E m n"]:
        *stack, down, across = self.scales.shape
        height, width = self.block
        values = as_floats(self.values).astype(jnp.float32)
        blocks = values.reshape(*stack, down, height, across, width)
        return (blocks * self.scales[..., None, :, None]).reshape(self.shape)

    def randomized(
        self,
        normal: Float32[Array, " period"],
        spread: Float32[Array, ""],
        tile: Callable[[Array], Array],
    ) -> Self:
        bits = lax.bitcast_convert_type(normal.astype(jnp.float8_e4m3fn), jnp.uint8)
        return self.replace(values=tile(bits), scales=jnp.full(self.scales.shape, spread))

    def leading_rows(self, count: int) -> Self:
        height, _ = self.block
        blocks = math.ceil(count / height)
        return self.replace(values=self.values[: blocks * height], scales=self.scales[:blocks])

    def gather_rows(self, rows: Int32[Array, "*T"]) -> Float32[Array, "*T n"]:
        height, width = self.block
        scales = jnp.repeat(self.scales[rows // height], width, axis=-1)
        return as_floats(self.values[rows]).astype(jnp.float32) * scales


@dataclass(frozen=True)
class Fp8Format(QuantizedFormat):
    """In host memory, each row has its own copy of the scales of the blocks that it crosses."""

    scaling: str = "block"  # Or "channel" for a scale in each row, or "tensor" for a single one.
    suffix: str = "_scale_inv"
    label = "FP8"

    @property
    def name(self) -> str:
        return FP8 if self == Fp8Format() else f"{FP8} (weight{self.suffix} by {self.scaling})"

    def _block(self, shape: Shape) -> tuple[int, int]:
        """The rows and columns of a published matrix that share a scale."""
        rows, columns = shape[-2:]
        blocks = {"block": (_BLOCK, _BLOCK), "channel": (1, columns), "tensor": (rows, columns)}
        return blocks[self.scaling]

    def _grid(self, shape: Shape) -> Shape:
        blocks = zip(shape[-2:], self._block(shape), strict=True)
        return (*shape[:-2], *(math.ceil(size / block) for size, block in blocks))

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        grid = shape[:-2] if self.scaling == "tensor" else self._grid(shape)
        return {
            name: TensorSpec(shape, (_TENSOR_DTYPE,)),
            name + self.suffix: TensorSpec(grid, tuple(FLOAT_TENSORS)),
        }

    def row_arrays(self, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "values": jax.ShapeDtypeStruct(shape, jnp.float8_e4m3fn),
            "scales": jax.ShapeDtypeStruct((*shape[:-1], self._grid(shape)[-1]), jnp.float32),
        }

    def read(self, name: str, tensors: Tensors) -> Iterator[tuple[str, int, np.ndarray]]:
        for start, values in tensors[name].slices():
            yield "values", start, finite_e4m3(name, values)
        shape = tensors[name].shape
        scales = tensors[name + self.suffix].whole().reshape(self._grid(shape))
        yield "scales", 0, scales[..., np.arange(shape[-2]) // self._block(shape)[0], :]

    def abstract(
        self, shape: Shape, *, row_run: int | None = None, experts: bool = False
    ) -> Fp8Weight:
        # A published block is cut into smaller ones, each with a copy of its scale, wherever the
        # edge of a matrix, of a shard or of a run of rows falls inside it.
        *stack, rows, columns = shape
        height, width = 1, columns
        if self.scaling == "block":
            height = math.gcd(_BLOCK, rows, row_run or rows)
            width = math.gcd(_BLOCK, columns)
        values: Any = jax.ShapeDtypeStruct(shape, jnp.uint8)
        scales: Any = jax.ShapeDtypeStruct((*stack, rows // height, columns // width), jnp.float32)
        return Fp8Weight(values, scales)

    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> Fp8Weight:
        *stack, rows, columns = indices
        height, width = like.block
        values = take(arrays["values"], indices).view(np.uint8)
        across = columns[::width] // self._block(arrays["values"].shape)[1]
        scales = arrays["scales"][np.ix_(*stack, rows[::height], across)]
        return like.replace(values=values, scales=scales)

    def decode(self, arrays: RowArrays) -> Float32[np.ndarray, "..."]:
        values = arrays["values"].astype(np.float32)
        _, width = self._block(values.shape)
        for block, start in enumerate(range(0, values.shape[-1], width)):
            values[..., start : start + width] *= arrays["scales"][..., block, None]
        return values

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        height, width = self._block(values.shape)
        largest = np.abs(values)
        for axis, size in (-1, width), (-2, height):
            largest = np.maximum.reduceat(largest, range(0, values.shape[axis], size), axis)
        scales = np.where(largest > 1e-30, largest / LARGEST_E4M3, 1)
        scales = scales.astype(FLOAT_TENSORS[_scales_dtype(name, self.suffix, existing)])
        each = scales.astype(np.float32).repeat(height, -2).repeat(width, -1)
        scaled = values / each[..., : values.shape[-2], : values.shape[-1]]
        quantized = scaled.clip(-LARGEST_E4M3, LARGEST_E4M3).astype(jnp.float8_e4m3fn)
        scales_name = name + self.suffix
        like = existing.get(scales_name) or self.tensor_specs(name, values.shape)[scales_name]
        return {name: quantized, scales_name: scales.reshape(like.shape)}

    def example(self, shape: Shape, noise: Noise) -> Fp8Weight:
        """Every block has a different scale, so a kernel that reads the wrong one is caught."""
        like = self.abstract(shape)
        values = noise(shape, jnp.float8_e4m3fn, 32).view(np.uint8)
        scales = np.exp(noise(like.scales.shape, spread=0.5)) / 32 / shape[-1] ** 0.5
        return like.replace(values=values, scales=scales)


def stored_fp8(name: str, inputs: int, tensors: Tensors) -> Fp8Format | None:
    if name not in tensors or tensors[name].dtype != _TENSOR_DTYPE:
        return None
    suffix = "_scale" if f"{name}_scale" in tensors else "_scale_inv"
    shape = tensors[name].shape
    if len(shape) > 1 and (scales := tensors.get(name + suffix)):
        # A small matrix's one scale fits several descriptions, so the exact shape goes first.
        found = [Fp8Format(scaling, suffix) for scaling in ("block", "channel", "tensor")]
        specs = {one: one.tensor_specs(name, shape)[name + suffix] for one in found}
        grid = scales.shape[::2] if scales.shape[1::2] == (1, 1) else scales.shape  # ModelOpt's.
        exact = [one for one in found if specs[one].shape == grid]
        return next(iter(exact + [x for x in found[::-1] if specs[x].fits(scales.shape)]), found[0])
    return Fp8Format(suffix=suffix)


def finite_e4m3(name: str, values: np.ndarray) -> np.ndarray:
    """Refuse NaN, which the C++ kernels would read as a number."""
    bits = values.view(np.uint8)
    if bits.max() == 0xFF or bits.view(np.int8).max() == 0x7F:
        raise CheckpointError(f"tensor {name} holds NaN")
    return values


def _scales_dtype(name: str, suffix: str, existing: Tensors) -> str:
    """The dtype of the matrix's old scales, or else that of the checkpoint's other scales."""
    if name + suffix in existing:
        return existing[name + suffix].dtype
    others = (tensor.dtype for other, tensor in existing.items() if other.endswith(suffix))
    return next((dtype for dtype in others if dtype in FLOAT_TENSORS), "F32")
