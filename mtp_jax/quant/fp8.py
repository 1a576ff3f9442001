"""Qwen's block-scaled FP8: E4M3 values, with one scale for each block of 128 x 128.

A checkpoint stores the values under the matrix's usual name, and the scales under that name plus
`_scale_inv`. Despite the name, a value is multiplied by its scale.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Int32, UInt8

from mtp_jax.errors import InputError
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
"""The format's name."""

_BLOCK = 128
_LARGEST = 448.0  # The largest E4M3 value.
_TENSOR_DTYPE = "F8_E4M3"
_SCALES = "_scale_inv"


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

    name = FP8
    label = "FP8"
    description = f"fp8 in blocks of {_BLOCK} x {_BLOCK}"

    def read_config(self, settings: Mapping[str, Any]) -> Callable[[str], bool] | None:
        if settings.get("quant_method") != "fp8":
            return None
        if settings.get("weight_block_size") != [_BLOCK, _BLOCK]:
            return None
        listed = settings.get("modules_to_not_convert", [])
        if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
            raise InputError(f"modules_to_not_convert must be a list of names, not {listed!r:.60}")
        exempt = {name.removeprefix("model.").removeprefix("language_model.") for name in listed}

        def is_quantized(module: str) -> bool:
            """An entry exempts the module that it names, and everything inside that module."""
            parts = [*module.split("."), "weight"]
            return exempt.isdisjoint(".".join(parts[:count]) for count in range(len(parts) + 1))

        return is_quantized

    def exempt(self, settings: dict[str, Any], modules: Sequence[str]) -> None:
        listed = settings.get("modules_to_not_convert") or []
        settings["modules_to_not_convert"] = listed + [x for x in modules if x not in listed]

    def stores(self, name: str, tensors: Tensors) -> bool:
        return name in tensors and tensors[name].dtype == _TENSOR_DTYPE

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        grid = (*shape[:-2], *(math.ceil(size / _BLOCK) for size in shape[-2:]))
        return {
            name: TensorSpec(shape, (_TENSOR_DTYPE,)),
            name + _SCALES: TensorSpec(grid, tuple(FLOAT_TENSORS)),
        }

    def row_arrays(self, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        across = math.ceil(shape[-1] / _BLOCK)
        return {
            "values": jax.ShapeDtypeStruct(shape, jnp.float8_e4m3fn),
            "scales": jax.ShapeDtypeStruct((*shape[:-1], across), jnp.float32),
        }

    def read(self, name: str, tensors: Tensors) -> Iterator[tuple[str, int, np.ndarray]]:
        for start, values in tensors[name].slices():
            yield "values", start, values
        rows = np.arange(tensors[name].shape[-2])
        yield "scales", 0, tensors[name + _SCALES].whole()[..., rows // _BLOCK, :]

    def abstract(
        self, shape: Shape, *, row_run: int | None = None, experts: bool = False
    ) -> Fp8Weight:
        # A published block is cut into smaller ones, each with a copy of its scale, wherever the
        # edge of a matrix, of a shard or of a run of rows falls inside it.
        *stack, rows, columns = shape
        height = math.gcd(_BLOCK, rows, row_run or rows)
        width = math.gcd(_BLOCK, columns)
        values: Any = jax.ShapeDtypeStruct(shape, jnp.uint8)
        scales: Any = jax.ShapeDtypeStruct((*stack, rows // height, columns // width), jnp.float32)
        return Fp8Weight(values, scales)

    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> Fp8Weight:
        *stack, rows, columns = indices
        height, width = like.block
        values = take(arrays["values"], indices).view(np.uint8)
        scales = arrays["scales"][np.ix_(*stack, rows[::height], columns[::width] // _BLOCK)]
        return like.replace(values=values, scales=scales)

    def decode(self, arrays: RowArrays) -> Float32[np.ndarray, "..."]:
        values = arrays["values"].astype(np.float32)
        for block, start in enumerate(range(0, values.shape[-1], _BLOCK)):
            values[..., start : start + _BLOCK] *= arrays["scales"][..., block, None]
        return values

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        largest = np.abs(values)
        for axis in (-1, -2):
            largest = np.maximum.reduceat(largest, range(0, values.shape[axis], _BLOCK), axis)
        scales = np.where(largest > 1e-30, largest / _LARGEST, 1)
        scales = scales.astype(FLOAT_TENSORS[_scales_dtype(name, existing)])
        each = scales.astype(np.float32).repeat(_BLOCK, -2).repeat(_BLOCK, -1)
        scaled = values / each[..., : values.shape[-2], : values.shape[-1]]
        quantized = scaled.clip(-_LARGEST, _LARGEST).astype(jnp.float8_e4m3fn)
        return {name: quantized, name + _SCALES: scales}

    def example(self, shape: Shape, noise: Noise) -> Fp8Weight:
        """Every block has a different scale, so a kernel that reads the wrong one is caught."""
        like = self.abstract(shape)
        values = noise(shape, jnp.float8_e4m3fn, 32).view(np.uint8)
        scales = np.exp(noise(like.scales.shape, spread=0.5)) / 32 / shape[-1] ** 0.5
        return like.replace(values=values, scales=scales)


def _scales_dtype(name: str, existing: Tensors) -> str:
    """The dtype of the matrix's old scales, or else that of the checkpoint's other scales."""
    if name + _SCALES in existing:
        return existing[name + _SCALES].dtype
    others = (tensor.dtype for other, tensor in existing.items() if other.endswith(_SCALES))
    return next(others, "F32")
