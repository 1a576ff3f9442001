"""4-bit integers with a scale for each group of inputs, as three libraries pack them.

All three put eight codes in a 32-bit word, and differ in the axis and the order.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32, Int32, UInt8

from mtp_jax.errors import CheckpointError
from mtp_jax.quant.base import FLOAT_TENSORS, Shape, Tensors, TensorSpec, beside
from mtp_jax.quant.four_bit import INT4, SYMMETRIC_ZERO, FourBitFormat, nibbles, paired

_WORD = 8
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The outputs that a word holds, from its lowest bits up.
_ONES = np.uint32(0x11111111)  # A word with a 1 in each field.
_Part = tuple[str, int, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Int4Format(FourBitFormat):
    code = INT4
    label = "int4"

    @property
    def name(self) -> str:
        kind = "asymmetric" if self.has_zeros else "symmetric"
        groups = f"groups of {self.group}" if self.group else "whole rows"
        return f"int4 ({type(self).__name__}, {kind}, {groups}, {self.scale_dtype} scales)"

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        """Round to the nearest code. A config may say symmetric even where zeros are stored."""
        groups = values.reshape(len(values), self.groups(values.shape[1]), -1)
        scales = np.maximum(np.abs(groups).max(2) / 7, 1e-7).astype(jnp.dtype(self.scale_dtype))
        codes = np.round(groups / scales.astype(np.float32)[..., None]) + SYMMETRIC_ZERO
        codes = codes.clip(0, 15).astype(np.uint8).reshape(values.shape)
        return self.pack(name, codes, scales, np.full(scales.shape, SYMMETRIC_ZERO, np.uint8))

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
class CompressedTensors(Int4Format):
    """`pack-quantized`: the codes are packed along the inputs, and the zeros along the outputs."""

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        rows, inputs = shape
        groups = self.groups(inputs)
        specs = {
            f"{name}_packed": TensorSpec((rows, inputs // _WORD), ("I32",)),
            f"{name}_scale": TensorSpec((rows, groups), tuple(FLOAT_TENSORS)),
            f"{name}_shape": TensorSpec((2,), ("I64", "I32")),
        }
        if self.has_zeros:
            specs[f"{name}_zero_point"] = TensorSpec((-(-rows // _WORD), groups), ("I32",))
        return specs

    def read(self, name: str, tensors: Tensors) -> Iterator[_Part]:
        for start, words in tensors[f"{name}_packed"].slices():
            yield "codes", start, np.ascontiguousarray(words).view(np.uint8)
        scales = tensors[f"{name}_scale"].whole()
        yield "scales", 0, scales
        if self.has_zeros:
            yield "zeros", 0, nibbles(tensors[f"{name}_zero_point"].whole().T).T[: len(scales)]

    def pack(
        self, name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        tensors = {
            f"{name}_packed": _words(codes),
            f"{name}_scale": scales,
            f"{name}_shape": np.array(codes.shape, np.int64),
        }
        if self.has_zeros:
            tensors[f"{name}_zero_point"] = _words(zeros.T).T.copy()
        return tensors


@dataclass(frozen=True, kw_only=True)
class Gptq(Int4Format):
    """Transposed, with the codes packed along the inputs.

    Libraries subtract `_ONES` from each whole word of zeros, so a zero of 0 borrows from the next.
    Qwen's own checkpoints are symmetric, and store every zero as it is without declaring that.
    """

    has_zeros: bool = True
    has_group_index: bool = True  # AutoRound's own format leaves it out.
    declared_symmetric: bool = field(default=False, compare=False)

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        rows, inputs = shape
        specs = _transposed_specs(name, (inputs // _WORD, rows), self.groups(inputs), rows)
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
        zeros = nibbles(words if _holds_zeros_as_they_are(words) else words + _ONES).T[:rows]
        if self.declared_symmetric and (zeros != SYMMETRIC_ZERO).any():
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
        if other and _holds_zeros_as_they_are(other.whole()):
            tensors[beside(name, "qzeros")].view(np.uint32)[...] += _ONES
        return tensors

    def pack(
        self, name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        tensors = {
            beside(name, "qweight"): _words(codes).T.copy(),
            beside(name, "scales"): scales.T.copy(),
            beside(name, "qzeros"): (_words(zeros.T).view(np.uint32) - _ONES).view(np.int32),
        }
        if self.has_group_index:
            tensors[beside(name, "g_idx")] = self._group_index(codes.shape[1])
        return tensors

    def _group_index(self, inputs: int) -> Int32[np.ndarray, " n"]:
        return np.arange(inputs, dtype=np.int32) // (self.group or inputs)


@dataclass(frozen=True, kw_only=True)
class Awq(Int4Format):
    """Transposed, with the codes and the zeros packed along the outputs, in `_AWQ_ORDER`."""

    has_zeros: bool = True

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        rows, inputs = shape
        return _transposed_specs(name, (inputs, rows // _WORD), self.groups(inputs), rows)

    def read(self, name: str, tensors: Tensors) -> Iterator[_Part]:
        def by_output(tensor: str) -> np.ndarray:
            words = tensors[beside(name, tensor)].whole()
            fields = nibbles(words).reshape(len(words), -1, _WORD)
            return fields[..., np.argsort(_AWQ_ORDER)].reshape(len(words), -1).T

        yield "codes", 0, paired(by_output("qweight"))
        yield "scales", 0, tensors[beside(name, "scales")].whole().T
        yield "zeros", 0, by_output("qzeros")

    def pack(
        self, name: str, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
    ) -> dict[str, np.ndarray]:
        def packed(array: np.ndarray) -> np.ndarray:
            fields = array.T.reshape(array.shape[1], -1, _WORD)
            return _words(fields[..., _AWQ_ORDER].reshape(array.shape[::-1]))

        return {
            beside(name, "qweight"): packed(codes),
            beside(name, "scales"): scales.T.copy(),
            beside(name, "qzeros"): packed(zeros),
        }


def stored_int4(name: str, tensors: Tensors) -> Int4Format | None:
    """The format of the matrix `name`, if its tensors are those of one of the three libraries."""
    if f"{name}_g_idx" in tensors:
        raise CheckpointError(
            f"tensor {name}_g_idx is for activation order by group, which is not supported"
        )
    if (words := tensors.get(f"{name}_packed")) and words.dtype != "U8":
        (_, groups), dtype = _grid_of(f"{name}_scale", tensors)
        return CompressedTensors(
            group=_group(_WORD * _matrix_shape(f"{name}_packed", tensors)[1], groups),
            scale_dtype=dtype,
            has_zeros=f"{name}_zero_point" in tensors,
        )
    if beside(name, "qweight") not in tensors:
        return None
    down, across = _matrix_shape(beside(name, "qweight"), tensors)
    (groups, rows), dtype = _grid_of(beside(name, "scales"), tensors)
    _, zero_words = _matrix_shape(beside(name, "qzeros"), tensors)
    if zero_words != -(-rows // _WORD):
        bits = 32 * zero_words / rows
        raise CheckpointError(f"{name} is quantised to {bits:g} bits, and only 4 are supported")
    if across == rows:
        has_index = beside(name, "g_idx") in tensors
        return Gptq(
            group=_group(_WORD * down, groups), scale_dtype=dtype, has_group_index=has_index
        )
    return Awq(group=_group(down, groups), scale_dtype=dtype)


def _holds_zeros_as_they_are(words: np.ndarray) -> bool:
    """Read in the usual way, such words would give a zero of 9 to every group of a matrix."""
    return bool((words.view(np.uint32) == SYMMETRIC_ZERO * _ONES).all())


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
    shape = _matrix_shape(scales, tensors)
    return shape, np.dtype(FLOAT_TENSORS.get(tensors[scales].dtype, np.float32)).name


def _transposed_specs(name: str, words: Shape, groups: int, rows: int) -> dict[str, TensorSpec]:
    return {
        beside(name, "qweight"): TensorSpec(words, ("I32",)),
        beside(name, "scales"): TensorSpec((groups, rows), tuple(FLOAT_TENSORS)),
        beside(name, "qzeros"): TensorSpec((groups, -(-rows // _WORD)), ("I32",)),
    }


def _words(codes: UInt8[np.ndarray, "rows n"]) -> Int32[np.ndarray, "rows words"]:
    return paired(np.pad(codes, ((0, 0), (0, -codes.shape[1] % _WORD)), "edge")).view(np.int32)
