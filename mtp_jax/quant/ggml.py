"""The block types of llama.cpp, in which a GGUF file stores quantised matrices.

In host memory the one row array is `blocks`, which has the file's own bytes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, Int, UInt8, UInt32

from mtp_jax.quant.base import RowArrays, Shape, ShardIndices, Tensors, TensorSpec
from mtp_jax.quant.panels import EACH_BYTE, Coding, Field, Halves, PanelFormat, Parts

_IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_IQ4_TABLE = tuple(value + 128 for value in _IQ4_VALUES)

_Words = UInt32[np.ndarray, "blocks _words rows"]
_Block = dict[str, np.ndarray]
"""The members of some rows' blocks, each as [blocks, elements, rows]."""


def _quads(words: _Words, bits: int, run: int) -> _Words:
    """Unpack runs of words. A run's first quads are in the lowest bits of all its words' bytes."""
    blocks, _, rows = words.shape
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    quads = words.reshape(blocks, -1, 1, run, rows) >> shifts
    quads &= (2**bits - 1) * EACH_BYTE
    return quads.reshape(blocks, -1, rows)


def _fields(integers: np.ndarray, bits: int) -> np.ndarray:
    """Unpack each of [blocks, elements, rows] into consecutive fields, from its lowest bits up."""
    shifts = np.arange(0, 8 * integers.itemsize, bits, dtype=integers.dtype)[:, None]
    fields = integers[:, :, None] >> shifts & 2**bits - 1
    return fields.reshape(len(integers), -1, integers.shape[2])


def _simple(block: _Block) -> _Block:
    parts = {"scale": block["d"], "quads": _quads(block["low"], 4, 4)}
    if "high" in block:  # The product spreads four bits over four bytes.
        parts["quads"] |= (_fields(block["high"], 4) * 0x00204081 & EACH_BYTE) << 4
    if "m" in block:
        parts["minimum"] = -block["m"]
    return parts


def _q8_0(block: _Block) -> _Block:
    return {"scale": block["d"], "quads": block["codes"] ^ 128 * EACH_BYTE}


def _q4_k_or_q5_k(block: _Block) -> _Block:
    """Of the eight pairs of 6-bit numbers, the last four have their upper bits with the first."""
    scales, minimums, later = np.split(block["six"], 3, axis=1)
    quads = _quads(block["low"], 4, 8)
    if "high" in block:
        quads |= _quads(block["high"], 1, 8) << 4
    return {
        "scale": block["d"],
        "minimum": block["m"],
        "subscale": np.hstack([scales & 63, later & 15 | scales >> 6 << 4]),
        "subminimum": np.hstack([minimums & 63, later >> 4 | minimums >> 6 << 4]),
        "quads": quads,
    }


def _q6_k(block: _Block) -> _Block:
    quads = _quads(block["low"], 4, 16) | _quads(block["high"], 2, 8) << 4
    return {"scale": block["d"], "subscale": block["scales"], "quads": quads}


def _iq4_xs(block: _Block) -> _Block:
    six = _fields(block["scales_low"], 4) | _fields(block["scales_high"], 2) << 4
    return _simple(block) | {"subscale": six.astype(np.int8) - 32}


class _Type(NamedTuple):
    inputs: int  # In a block.
    members: str  # Those of a block, as names and NumPy's dtypes.
    split: Callable[[_Block], _Block]
    coding: Coding

    @property
    def dtype(self) -> np.dtype:
        pairs = (member.split(":") for member in self.members.split())
        return np.dtype([(name, dtype) for name, dtype in pairs])


_D = Field("scale", "float16", 32)
_M = Field("minimum", "float16", 32)
_SUPER = Field("scale", "float16", 256)
_SUB = Field("subscale", "int8", 32)
_AFFINE = _SUPER, Field("minimum", "float16", 256), _SUB, Field("subminimum", "int8", 32)
_SIXTEENS = _SUPER, Field("subscale", "int8", 16)
TYPES = {
    "Q4_0": _Type(32, "d:f2 low:4u4", _simple, Coding(4, 8, (_D,))),
    "Q4_1": _Type(32, "d:f2 m:f2 low:4u4", _simple, Coding(4, 0, (_D, _M))),
    "Q5_0": _Type(32, "d:f2 high:u4 low:4u4", _simple, Coding(5, 16, (_D,))),
    "Q5_1": _Type(32, "d:f2 m:f2 high:u4 low:4u4", _simple, Coding(5, 0, (_D, _M))),
    "Q8_0": _Type(32, "d:f2 codes:8u4", _q8_0, Coding(8, 128, (_D,))),
    "Q4_K": _Type(256, "d:f2 m:f2 six:12u1 low:32u4", _q4_k_or_q5_k, Coding(4, 0, _AFFINE)),
    "Q5_K": _Type(
        256, "d:f2 m:f2 six:12u1 high:8u4 low:32u4", _q4_k_or_q5_k, Coding(5, 0, _AFFINE)
    ),
    "Q6_K": _Type(256, "low:32u4 high:16u4 scales:16i1 d:f2", _q6_k, Coding(6, 32, _SIXTEENS)),
    "IQ4_NL": _Type(32, "d:f2 low:4u4", _simple, Coding(4, 128, (_D,), _IQ4_TABLE)),
    "IQ4_XS": _Type(
        256,
        "d:f2 scales_high:u2 scales_low:4u1 low:32u4",
        _iq4_xs,
        Coding(4, 128, (_SUPER, _SUB), _IQ4_TABLE),
    ),
}


class HeadOrder(NamedTuple):
    """llama.cpp puts the first value head of every key head first, then every second one."""

    key_heads: int
    value_heads: int
    width: int

    def places(self) -> Int[np.ndarray, " n"]:
        """Where it keeps each of a checkpoint's rows or columns."""
        stored = np.arange(self.value_heads * self.width).reshape(-1, self.key_heads, self.width)
        return stored.swapaxes(0, 1).ravel()


@dataclass(frozen=True)
class GgmlFormat(PanelFormat):
    """`upper` is the type of the second half of each matrix's rows, if that has another."""

    type: str
    upper: str | None = None
    columns: HeadOrder | None = None

    @property
    def label(self) -> str:
        return f"{self.type}+{self.upper}" if self.upper else self.type

    @property
    def name(self) -> str:
        return self.label

    @property
    def halves(self) -> "tuple[GgmlFormat, GgmlFormat]":
        return replace(self, upper=None), replace(self, type=self.upper or self.type, upper=None)

    @property
    def coding(self) -> Coding:
        """When heads change places, a scale that two of them share is given to each."""
        coding = TYPES[self.type].coding
        run = self.columns.width if self.columns else 0
        fields = (field._replace(width=math.gcd(field.width, run)) for field in coding.fields)
        return coding._replace(fields=tuple(fields))

    def row_bytes(self, inputs: int) -> int:
        kinds = (TYPES[half.type] for half in self.halves)
        return max(inputs // kind.inputs * kind.dtype.itemsize for kind in kinds)

    def tensor_specs(self, name: str, shape: Shape) -> dict[str, TensorSpec]:
        return {name: TensorSpec(shape, (self.label,))}

    def row_arrays(self, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
        return {"blocks": jax.ShapeDtypeStruct((*shape[:-1], self.row_bytes(shape[-1])), np.uint8)}

    def read(self, name: str, tensors: Tensors) -> Iterator[tuple[str, int, np.ndarray]]:
        for start, blocks in tensors[name].slices():
            yield "blocks", start, blocks

    def parts(self, arrays: RowArrays) -> Parts:
        kind = TYPES[self.type]
        blocks = arrays["blocks"].view(kind.dtype)
        members = {
            name: blocks[name].reshape(*blocks.shape, -1).transpose(1, 2, 0).copy()
            for name in blocks.dtype.names or ()
        }
        return {name: x.reshape(-1, len(blocks)) for name, x in kind.split(members).items()}

    def stored_columns(self, columns: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        return self.columns.places()[columns] if self.columns else columns

    def abstract(self, shape: Shape, *, row_run: int | None = None, experts: bool = False) -> Any:
        if not self.upper:
            return super().abstract(shape)
        half_shape = (*shape[:-2], shape[-2] // 2, shape[-1])
        return Halves(*(half.abstract(half_shape) for half in self.halves))

    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> Any:
        if not self.upper:
            return super().shard(arrays, indices, like)
        *stack, rows, columns = indices
        own = [*stack, rows[: len(rows) // 2], columns]
        halves = zip(self._by_half(arrays["blocks"]), (like.first, like.second), strict=True)
        return Halves(*(half.shard(blocks, own, shape) for (half, blocks), shape in halves))

    def decode(self, arrays: RowArrays) -> Float32[np.ndarray, "..."]:
        import gguf  # Importing it takes a tenth of a second.

        if self.upper:
            halves = self._by_half(arrays["blocks"])
            return np.concatenate([half.decode(blocks) for half, blocks in halves], -2)
        values = gguf.dequantize(arrays["blocks"], gguf.GGMLQuantizationType[self.type])
        return values[..., self.columns.places()] if self.columns else values

    def encode(
        self, name: str, values: Float32[np.ndarray, "..."], existing: Tensors
    ) -> dict[str, np.ndarray]:
        """The `gguf` package can write only the types with blocks of 32, other than IQ4_NL."""
        import gguf

        return {name: gguf.quantize(values, gguf.GGMLQuantizationType[self.type])}

    def _by_half(
        self, blocks: UInt8[np.ndarray, "*E m bytes"]
    ) -> Iterator[tuple["GgmlFormat", RowArrays]]:
        """The rows of the narrower type are padded at their ends."""
        inputs = 256 * blocks.shape[-1] // self.row_bytes(256)
        for half, own in zip(self.halves, np.split(blocks, 2, -2), strict=True):
            yield half, {"blocks": own[..., : half.row_bytes(inputs)]}


def format_labelled(label: str, columns: HeadOrder | None = None) -> GgmlFormat | None:
    first, _, upper = label.partition("+")
    is_known = first in TYPES and (not upper or upper in TYPES)
    return GgmlFormat(first, upper or None, columns) if is_known else None


def stored_ggml(name: str, inputs: int, tensors: Tensors) -> GgmlFormat | None:
    tensor = tensors.get(name)
    return format_labelled(tensor.dtype, getattr(tensor, "columns", None)) if tensor else None
