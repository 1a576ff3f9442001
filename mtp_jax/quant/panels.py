"""Integer weights in panels, the layout that the CPU's kernel reads.

A row is cut into *blocks* of up to 256 inputs. A block is a run of 32-bit words: first a header
with its scales, and then its codes. A *panel* is 16 rows with their words interleaved, so that a
vector holds the same word of each row.

A *quad* is a word with a byte for each of four consecutive inputs. Codes of 8 bits are stored as
quads. Narrower ones are in a plane of their low four bits and a plane of the rest, which take turns
for every 32 inputs. In a plane each word holds several quads, from the lowest bits of its bytes up.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int, Int32, UInt32

from mtp_jax.errors import InputError
from mtp_jax.quant.base import (
    Noise,
    QuantizedFormat,
    QuantizedWeight,
    RowArrays,
    Shape,
    ShardIndices,
)
from mtp_jax.quant.storage import aligned_empty

PANEL = 16
EACH_BYTE = 0x01010101
_BLOCKS = range(256, 0, -32)
_SMALLEST_GROUP = 16
_WEIGHTS_AT_ONCE = 1 << 19  # Each thread's heap keeps the memory that this takes.
_THREADS = 4

Parts = Mapping[str, Any]
"""Some rows' `quads` and fields, each as an array of [entries, rows]."""


class Field(NamedTuple):
    """Numbers of which a row has one for every `width` inputs, or just one if that is 0."""

    name: str
    dtype: str
    width: int


class Coding(NamedTuple):
    """A weight is `(value - bias - zero) * subscale * scale - subminimum * minimum`.

    Its value is its code, or the code's entry in `table`. The other terms are `fields`, of which
    only `scale` is required. They are listed with the widest dtypes first.
    """

    bits: int
    bias: int
    fields: tuple[Field, ...]
    table: tuple[int, ...] = ()

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The lowest bit and the number of bits of each plane."""
        return [(0, self.bits)] if self.bits in (4, 8) else [(0, 4), (4, self.bits - 4)]


class Place(NamedTuple):
    """Where a field is in a block's header."""

    dtype: str
    offset: int  # In bytes.
    entries: int

    def bytes_at(self) -> range:
        size = jnp.dtype(self.dtype).itemsize
        return range(self.offset, self.offset + size * self.entries, size)


@dataclass(frozen=True)
class PanelLayout:
    """A coding in blocks of `block` inputs. Each field's width divides that."""

    coding: Coding
    block: int

    @staticmethod
    def of(coding: Coding, inputs: int) -> "PanelLayout | None":
        """The layout with the longest blocks, if there is any.

        A field's entry is repeated if the edge of a block or of a shard falls among its inputs.
        """
        widths = [math.gcd(field.width, inputs) for field in coding.fields]
        for block in _BLOCKS:
            nested = all(max(width, block) % min(width, block) == 0 for width in widths)
            if nested and inputs % block == 0 and min(widths) % _SMALLEST_GROUP == 0:
                pairs = zip(coding.fields, widths, strict=True)
                fields = tuple(field._replace(width=min(width, block)) for field, width in pairs)
                return PanelLayout(coding._replace(fields=fields), block)
        return None

    @property
    def group(self) -> int:
        """The number of inputs that share all their fields."""
        return min(field.width for field in self.coding.fields)

    @cached_property
    def places(self) -> dict[str, Place]:
        places = {}
        offset = 0
        for name, dtype, width in self.coding.fields:
            places[name] = Place(dtype, offset, self.block // width)
            offset = places[name].bytes_at().stop
        return places

    @property
    def header_words(self) -> int:
        return math.ceil(max(place.bytes_at().stop for place in self.places.values()) / 4)

    @property
    def block_words(self) -> int:
        return self.header_words + self.block * self.coding.bits // 32

    def pack(self, parts: Parts) -> UInt32[Any, "panels words"]:
        """Whole panels, from arrays of NumPy or of JAX."""
        quads = parts["quads"]
        xp = quads.__array_namespace__()
        blocks, rows = 4 * len(quads) // self.block, quads.shape[1]
        header: list[list[Any]] = [[] for _ in range(self.header_words)]
        for name, place in self.places.items():
            bits = parts[name].view(f"u{place.bytes_at().step}").astype(np.uint32)
            for entry, byte in enumerate(place.bytes_at()):
                header[byte // 4].append(bits[entry :: place.entries] << 8 * (byte % 4))
        planes = []
        for lowest, count in self.coding.planes:
            plane = quads >> lowest & np.uint32((2**count - 1) * EACH_BYTE)
            shifted = (plane[at :: 8 // count] << at * count for at in range(8 // count))
            planes.append(reduce(or_, shifted).reshape(-1, count, rows))
        words = [reduce(or_, entries)[:, None] for entries in header]
        words.append(xp.concatenate(planes, axis=1).reshape(blocks, -1, rows))
        by_panel = xp.concatenate(words, axis=1).reshape(-1, rows // PANEL, PANEL).swapaxes(0, 1)
        return by_panel.reshape(rows // PANEL, -1)

    def weights(self, rows: UInt32[Array, "*rows words"]) -> Float32[Array, "*rows n"]:
        """The values that rows of words stand for."""
        coding = self.coding
        blocks = rows.reshape(*rows.shape[:-1], -1, self.block_words)
        by_group = (*blocks.shape[:-1], self.block // self.group, -1)
        planes = []
        steps = blocks[..., self.header_words :].reshape(*rows.shape[:-1], -1, coding.bits)
        for lowest, count in coding.planes:
            words = steps[..., lowest : lowest + count, None, None]
            shifts = (np.arange(0, 8, count)[:, None] + np.arange(0, 32, 8)).astype(np.uint32)
            planes.append(((words >> shifts) % 2**count << lowest).reshape(by_group))
        codes = reduce(or_, planes)
        values = jnp.array(coding.table, jnp.float32)[codes] if coding.table else codes

        def field(name: str, default: float) -> Any:
            if not (place := self.places.get(name)):
                return default
            at = np.repeat(place.bytes_at(), self.block // self.group // place.entries)
            bits = blocks[..., at // 4] >> (at % 4 * 8).astype(np.uint32)
            own = bits.astype(f"u{place.bytes_at().step}")
            return lax.bitcast_convert_type(own, place.dtype).astype(jnp.float32)[..., None]

        centred = values.astype(jnp.float32) - coding.bias - field("zero", 0)
        weights = centred * field("subscale", 1) * field("scale", 1)
        weights -= field("subminimum", 1) * field("minimum", 0)
        return weights.reshape(*rows.shape[:-1], -1)


class PanelWeight(QuantizedWeight):
    words: UInt32[Array, "*E panels words"]
    layout: PanelLayout = struct.field(pytree_node=False)
    padding: int = struct.field(pytree_node=False)  # The last panel's unused rows.

    @property
    def shape(self) -> Shape:
        *stack, panels, words = self.words.shape
        blocks = words // PANEL // self.layout.block_words
        return (*stack, panels * PANEL - self.padding, blocks * self.layout.block)

    def dequantize(self) -> Float32[Array, "*E m n"]:
        *stack, panels, _ = self.words.shape
        rows = self.words.reshape(*stack, panels, -1, PANEL).swapaxes(-1, -2)
        rows = rows.reshape(*stack, panels * PANEL, -1)
        return self.layout.weights(rows[..., : self.shape[-2], :])

    def leading_rows(self, count: int) -> Self:
        panels = math.ceil(count / PANEL)
        if panels >= len(self.words):
            return self
        return self.replace(words=self.words[:panels], padding=0)

    def gather_rows(self, rows: Int32[Array, "*T"]) -> Float32[Array, "*T n"]:
        panels = self.words.reshape(len(self.words), -1, PANEL)
        return self.layout.weights(panels[rows // PANEL, :, rows % PANEL])

    def randomized(
        self,
        normal: Float32[Array, " period"],
        spread: Float32[Array, ""],
        tile: Callable[[Array], Array],
    ) -> Self:
        coding = self.layout.coding
        values = np.array(coding.table or range(2**coding.bits), np.float32) - coding.bias
        order = np.argsort(values)
        gain = np.ptp(values) / 7.5
        midpoints = (values[order][1:] + values[order][:-1]) / 2
        codes = jnp.asarray(order, jnp.uint8)[jnp.searchsorted(midpoints, gain * normal)]
        padded = jnp.pad(
            tile(codes), [(0, 0)] * (self.words.ndim - 2) + [(0, self.padding), (0, 0)]
        )
        parts = {"quads": padded.reshape(-1, self.shape[-1]).view(np.uint32).T}
        for name, dtype, width in coding.fields:
            value: Any = {"scale": spread / gain, "subscale": 1}.get(name, 0)
            shape = self.shape[-1] // width, parts["quads"].shape[1]
            parts[name] = jnp.full(shape, value, dtype)
        return self.replace(words=self.layout.pack(parts).reshape(self.words.shape))


class Halves(QuantizedWeight):
    """The rows of one weight and then those of another, which has another coding."""

    first: PanelWeight
    second: PanelWeight

    @property
    def shape(self) -> Shape:
        *stack, rows, inputs = self.first.shape
        return (*stack, 2 * rows, inputs)

    def dequantize(self) -> Float32[Array, "*E m n"]:
        return jnp.concatenate([self.first.dequantize(), self.second.dequantize()], -2)


class PanelFormat(QuantizedFormat):
    """A format whose weights a device holds in panels."""

    @property
    @abstractmethod
    def coding(self) -> Coding: ...

    @abstractmethod
    def parts(self, arrays: RowArrays) -> Parts:
        """Take apart the row arrays of some rows of one matrix."""

    def stored_columns(self, columns: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Where the row arrays hold these inputs."""
        return columns

    def abstract(self, shape: Shape, *, row_run: int | None = None, experts: bool = False) -> Any:
        *stack, rows, inputs = shape
        if not (layout := PanelLayout.of(self.coding, inputs)):
            raise InputError(
                f"a device's share of a {self.label} matrix has {inputs} inputs, which is not a "
                "multiple of 32; lower tensor_parallel_size"
            )
        size = (
            *stack,
            math.ceil(rows / PANEL),
            PANEL * inputs // layout.block * layout.block_words,
        )
        words: Any = jax.ShapeDtypeStruct(size, np.uint32)
        return PanelWeight(words, layout, -rows % PANEL)

    def shard(self, arrays: RowArrays, indices: ShardIndices, like: Any) -> Any:
        *stack, rows, columns = indices
        rows = np.pad(rows, (0, like.padding), "edge")
        columns = self.stored_columns(columns)
        widths = {"quads": 4} | {field.name: field.width for field in like.layout.coding.fields}
        words = aligned_empty(like.words)
        step = math.ceil(_WEIGHTS_AT_ONCE / len(columns) / PANEL)

        def fill(matrix: tuple[int, ...], first: int) -> None:
            own = tuple(along[at] for along, at in zip(stack, matrix, strict=True))
            some = rows[first * PANEL : (first + step) * PANEL]
            parts = self.parts({name: array[own][some] for name, array in arrays.items()})
            inputs = 4 * len(parts["quads"])
            kept = {
                name: parts[name][columns[::width] * len(parts[name]) // inputs]
                for name, width in widths.items()
            }
            words[matrix][first : first + step] = like.layout.pack(kept)

        *matrices, panels, _ = words.shape
        work = [(one, first) for one in np.ndindex(*matrices) for first in range(0, panels, step)]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fill, *zip(*work, strict=True)))
        return like.replace(words=words)

    def example(self, shape: Shape, noise: Noise) -> Any:
        """Every field varies, so a kernel that reads the wrong entry is caught."""
        like = self.abstract(shape)
        coding = like.layout.coding
        rows = math.prod(like.words.shape[:-1]) * PANEL
        codes = noise((rows, shape[-1]), spread=1000).astype(np.int32) % 2**coding.bits
        parts = {"quads": codes.astype(np.uint8).view(np.uint32).T}
        scale = shape[-1] ** -0.5 / max(coding.table or [2**coding.bits])
        for at, (name, dtype, width) in enumerate(coding.fields):
            draws = noise((shape[-1] // width, rows + at))[:, at:]
            is_large = name in ("scale", "minimum")
            parts[name] = (scale * np.exp(draws / 2) if is_large else 3 * draws).astype(dtype)
        return like.replace(words=like.layout.pack(parts).reshape(like.words.shape))
