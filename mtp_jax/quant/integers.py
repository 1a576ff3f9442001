"""Integers of 4 or 8 bits with a scale for each group of inputs, as three libraries pack them.

All three fill 32-bit words with codes, and differ in the axis and the order.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32, Int32, UInt8

from mtp_jax.errors import CheckpointError
from mtp_jax.quant.base import FLOAT_TENSORS, Shape, Tensors, TensorSpec, beside
from mtp_jax.quant.grouped import INT4, INT8, GroupedFormat, packed, symmetric_zero, unpacked

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The outputs that a word holds, from its lowest bits up.
_Part = tuple[str, int, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class IntegerFormat(GroupedFormat):
    code: str = INT4

    @property
    def label(self) -> str:
        return self.code

    @property
    def name(self) -> str:
        kind = "asymmetric" if self.has_zeros else "symmetric"
        groups = f"groups of {self.group}" if self.group else "whole rows"
        return f"{self.code} ({type(self).__name__}, {kind}, {groups}, {self.scale_dtype} scales)"

    def words(self, codes: int) -> int:
        """The number of words that hold so many codes."""
        return -(-codes * self.bits // 32)

    def as_words(self, codes: UInt8[np.ndarray, "rows n"]) -> Int32[np.ndarray, "rows words"]:
        whole = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // self.bits))), "edge")
        return packed(whole, self.bits).view(np.int32)

    def transposed_specs(self, name: str, words: Shape, shape: Shape) -> dict[str, TensorSpec]:
        rows, groups = shape[0], self.groups(shape[1])
        return {
            beside(name, "qweight"): TensorSpec(words, ("I32",)),
            beside(name, "scales"): TensorSpec((groups, rows), tuple(FLOAT_TENSORS)),
            beside(name, "qzeros"): TensorSpec((groups, self.words(rows)), ("I32",)),
        }

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        """Round to the nearest code. A config may say symmetric even where zeros are stored."""
        groups = self.scaled_together(values)
        zero = symmetric_zero(self.bits)
        scales = np.maximum(np.abs(groups).max(2) / (zero - 1), 1e-7)
        scales = scales.astype(jnp.dtype(self.scale_dtype))
        codes = np.round(groups / scales.astype(np.float32)[..., None]) + zero
        codes = codes.clip(0, 2 * zero - 1).astype(np.uint8).reshape(values.shape)
        return self.pack(name, codes, scales, np.full(scales.shape, zero, np.uint8))

    def scaled_together(self, values: Float32[np.ndarray, "m n"]) -> Float32[np.ndarray, "_ _ _"]:
        """The values, with those that share a scale along the last axis."""
        return values.reshape(len(values), self.groups(values.shape[1]), -1)

    @abstractmethod
    def pack(
        self,
        name: str,
        codes: UInt8[np.ndarray, "m n"],
        scales: np.ndarray,
        zeros: UInt8[np.ndarray, "m groups"],
    ) -> dict[str, np.ndarray]:
        """The tensors that hold these arrays."""


@dataclass(frozen=True, kw_only=True)
class CompressedTensors(IntegerFormat):
    """`pack-quantized`: the codes are packed along the inputs, and the zeros along the outputs."""

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        rows, inputs = shape
        groups = self.groups(inputs)
        specs = {
            f"{name}_packed": TensorSpec((rows, self.words(inputs)), ("I32",)),
            f"{name}_scale": TensorSpec((rows, groups), tuple(FLOAT_TENSORS)),
            f"{name}_shape": TensorSpec((2,), ("I64", "I32")),
        }
        if self.has_zeros:
            specs[f"{name}_zero_point"] = TensorSpec((self.words(rows), groups), ("I32",))
        return specs

    def read(self, name: str, tensors: Tensors) -> Iterator[_Part]:
        for start, words in tensors[f"{name}_packed"].slices():
            yield "codes", start, np.ascontiguousarray(words).view(np.uint8)
        scales = tensors[f"{name}_scale"].whole()
        yield "scales", 0, scales
        if self.has_zeros:
            zeros = unpacked(tensors[f"{name}_zero_point"].whole().T, self.bits)
            yield "zeros", 0, zeros.T[: len(scales)]

    def pack(
        self, name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        tensors = {
            f"{name}_packed": self.as_words(codes),
            f"{name}_scale": scales,
            f"{name}_shape": np.array(codes.shape, np.int64),
        }
        if self.has_zeros:
            tensors[f"{name}_zero_point"] = self.as_words(zeros.T).T.copy()
        return tensors


@dataclass(frozen=True, kw_only=True)
class PlainInt8(IntegerFormat):
    """compressed-tensors' `int-quantized`: signed bytes, under the matrix's usual name."""

    code: str = INT8
    has_one_scale: bool = False

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        grid = () if self.has_one_scale else (shape[0], self.groups(shape[1]))
        specs = {
            name: TensorSpec(shape, ("I8",)),
            f"{name}_scale": TensorSpec(grid, tuple(FLOAT_TENSORS)),
        }
        if self.has_zeros:
            specs[f"{name}_zero_point"] = TensorSpec(grid, ("I8",))
        return specs

    def read(self, name: str, tensors: Tensors) -> Iterator[_Part]:
        rows, inputs = tensors[name].shape

        def by_group(tensor: str) -> np.ndarray:
            grid = tensors[tensor].whole().reshape(-1, self.groups(inputs))
            return np.broadcast_to(grid, (rows, grid.shape[1]))

        for start, values in tensors[name].slices():
            yield "codes", start, values.view(np.uint8) ^ 128
        yield "scales", 0, by_group(f"{name}_scale")
        if self.has_zeros:
            yield "zeros", 0, by_group(f"{name}_zero_point").view(np.uint8) ^ 128

    def scaled_together(self, values: Float32[np.ndarray, "m n"]) -> Float32[np.ndarray, "_ _ _"]:
        return values.reshape(1, 1, -1) if self.has_one_scale else super().scaled_together(values)

    def pack(
        self, name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        grid = (1,) if self.has_one_scale else scales.shape
        tensors = {name: (codes ^ 128).view(np.int8), f"{name}_scale": scales.reshape(grid)}
        if self.has_zeros:
            tensors[f"{name}_zero_point"] = (zeros ^ 128).view(np.int8).reshape(grid)
        return tensors


@dataclass(frozen=True, kw_only=True)
class Gptq(IntegerFormat):
    """Transposed, with the codes packed along the inputs.

    Libraries subtract 1 from the zeros a whole word at a time, so a 0 borrows from the next.
    Qwen's own checkpoints are symmetric, and store every zero as it is without declaring that.
    """

    has_zeros: bool = True
    has_group_index: bool = True  # AutoRound's own format leaves it out.
    declared_symmetric: bool = field(default=False, compare=False)

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        rows, inputs = shape
        specs = self.transposed_specs(name, (self.words(inputs), rows), shape)
        if self.has_group_index:
            specs[beside(name, "g_idx")] = TensorSpec((inputs,), ("I32", "I64"))
        return specs

    def read(self, name: str, tensors: Tensors) -> Iterator[_Part]:
        words = tensors[beside(name, "qweight")].whole()
        if self.has_group_index:
            listed = tensors[beside(name, "g_idx")].whole()
            if not np.array_equal(listed, self._group_index(len(listed))):
                raise CheckpointError(
                    f"tensor {beside(name, 'g_idx')} reorders the inputs, and activation order by "
                    "group is not supported"
                )
        yield "codes", 0, np.ascontiguousarray(words.T).view(np.uint8)
        yield "scales", 0, tensors[beside(name, "scales")].whole().T
        yield "zeros", 0, self._zeros(beside(name, "qzeros"), tensors, words.shape[1])

    def _zeros(self, tensor: str, tensors: Tensors, rows: int) -> UInt8[np.ndarray, "m groups"]:
        words = tensors[tensor].whole().view(np.uint32)
        words = words if self._holds_zeros_as_they_are(words) else words + self._ones
        zeros = unpacked(words, self.bits).T[:rows]
        if self.declared_symmetric and (zeros != symmetric_zero(self.bits)).any():
            raise CheckpointError(
                f"the config declares symmetric weights, but tensor {tensor} holds other zero "
                "points than theirs; if it is asymmetric, set sym to false in quantization_config"
            )
        return zeros

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        """The zeros are stored as the checkpoint's others are."""
        tensors = super().encode(name, values, existing)
        other = next((existing[key] for key in existing if key.endswith(".qzeros")), None)
        widths = replace(self, code=INT4), replace(self, code=INT8)
        if other and any(Gptq._holds_zeros_as_they_are(x, other.whole()) for x in widths):
            tensors[beside(name, "qzeros")].view(np.uint32)[...] += self._ones
        return tensors

    def pack(
        self, name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        tensors = {
            beside(name, "qweight"): self.as_words(codes).T.copy(),
            beside(name, "scales"): scales.T.copy(),
            beside(name, "qzeros"): self.as_words(zeros.T) - self._ones.view(np.int32),
        }
        if self.has_group_index:
            tensors[beside(name, "g_idx")] = self._group_index(codes.shape[1])
        return tensors

    @property
    def _ones(self) -> np.uint32:
        """A word with a 1 in each field."""
        return np.uint32((2**32 - 1) // (2**self.bits - 1))

    def _holds_zeros_as_they_are(self, words: np.ndarray) -> bool:
        """Read in the usual way, such words would put every zero of a matrix 1 above the middle."""
        return bool((words.view(np.uint32) == symmetric_zero(self.bits) * self._ones).all())

    def _group_index(self, inputs: int) -> Int32[np.ndarray, " n"]:
        return np.arange(inputs, dtype=np.int32) // (self.group or inputs)


@dataclass(frozen=True, kw_only=True)
class Awq(IntegerFormat):
    """Transposed, with the codes and the zeros packed along the outputs, in `_AWQ_ORDER`."""

    has_zeros: bool = True

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        rows, inputs = shape
        return self.transposed_specs(name, (inputs, self.words(rows)), shape)

    def read(self, name: str, tensors: Tensors) -> Iterator[_Part]:
        def by_output(tensor: str) -> np.ndarray:
            words = tensors[beside(name, tensor)].whole()
            fields = unpacked(words).reshape(len(words), -1, len(_AWQ_ORDER))
            return fields[..., np.argsort(_AWQ_ORDER)].reshape(len(words), -1).T

        yield "codes", 0, packed(by_output("qweight"))
        yield "scales", 0, tensors[beside(name, "scales")].whole().T
        yield "zeros", 0, by_output("qzeros")

    def pack(
        self, name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        def in_words(array: np.ndarray) -> np.ndarray:
            fields = array.T.reshape(array.shape[1], -1, len(_AWQ_ORDER))
            return self.as_words(fields[..., _AWQ_ORDER].reshape(array.shape[::-1]))

        return {
            beside(name, "qweight"): in_words(codes),
            beside(name, "scales"): scales.T.copy(),
            beside(name, "qzeros"): in_words(zeros),
        }


def stored_integers(name: str, inputs: int, tensors: Tensors) -> IntegerFormat | None:
    """The format of the matrix `name`, if its tensors are those of one of the three libraries."""
    if f"{name}_g_idx" in tensors:
        raise CheckpointError(
            f"tensor {name}_g_idx is for activation order by group, which is not supported"
        )
    has_zeros = f"{name}_zero_point" in tensors
    if (words := tensors.get(f"{name}_packed")) and words.dtype != "U8":
        (_, groups), dtype = _grid_of(f"{name}_scale", tensors)
        code = INT8 if 4 * _matrix_shape(f"{name}_packed", tensors)[1] == inputs else INT4
        return CompressedTensors(
            code=code, group=_group(inputs, groups), scale_dtype=dtype, has_zeros=has_zeros
        )
    if (scales := tensors.get(f"{name}_scale")) and name in tensors and tensors[name].dtype == "I8":
        return PlainInt8(
            group=_group(inputs, max(math.prod(scales.shape[1:]), 1)),
            scale_dtype=_float_dtype(scales.dtype),
            has_zeros=has_zeros,
            has_one_scale=math.prod(scales.shape) == 1,
        )
    if beside(name, "qweight") not in tensors:
        return None
    down, across = _matrix_shape(beside(name, "qweight"), tensors)
    (groups, rows), dtype = _grid_of(beside(name, "scales"), tensors)
    _matrix_shape(beside(name, "qzeros"), tensors)
    is_awq = down == inputs
    bits = 32 * across / rows if is_awq else 32 * down / inputs
    if bits != 4 and (is_awq or bits != 8):
        raise CheckpointError(
            f"tensor {beside(name, 'qweight')} has {bits:g} bits for each weight, but GPTQ is "
            "supported with 4 or 8, and AWQ with 4"
        )
    if is_awq:
        return Awq(group=_group(inputs, groups), scale_dtype=dtype)
    return Gptq(
        code=f"int{bits:g}",
        group=_group(inputs, groups),
        scale_dtype=dtype,
        has_group_index=beside(name, "g_idx") in tensors,
    )


def _group(inputs: int, groups: int) -> int:
    """A matrix whose rows are single groups gets the same format whatever its width."""
    return 0 if groups == 1 else max(inputs // groups, 1)


def _matrix_shape(name: str, tensors: Tensors) -> Shape:
    if name not in tensors:
        raise CheckpointError(f"missing tensors: {name}")
    shape = tensors[name].shape
    if len(shape) != 2 or 0 in shape:
        raise CheckpointError(f"tensor {name} is {list(shape)}, which is not a matrix")
    return shape


def _grid_of(scales: str, tensors: Tensors) -> tuple[Shape, str]:
    """The shape and the dtype of a matrix's scales."""
    return _matrix_shape(scales, tensors), _float_dtype(tensors[scales].dtype)


def _float_dtype(stored: str) -> str:
    return np.dtype(FLOAT_TENSORS.get(stored, np.float32)).name
